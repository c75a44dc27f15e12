"""Choose which tensors of the linear part of a graph are worth computing at all, and from what.

Each tensor gets a few options: its form in terms of different earlier tensors. An option is taken only if
the whole graph gets cheaper. Options that are too dear alone are still passed on, because a later sum may
make them free: 1x1 then average is nine times the work, until it is added into the 3x3 beside it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import product
from math import inf
from operator import itemgetter

from dbb_onnx.algebra import cost
from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra.form import BorderRefusal, Form
from dbb_onnx.algebra.lowering import lower
from dbb_onnx.algebra.size import volume
from dbb_onnx.algebra.term import Kind
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.merge.ledger import Ledger, Option, Price, Recipe
from dbb_onnx.merge.links import Links
from dbb_onnx.passes.base import source_form

KEPT_OPTIONS = 5  # the cheapest, and as many again of those with the fewest sources
MOST_TERMS = 9
MOST_TAPS = 1 << 14
INERTIA = 1.0  # added for each term written anew, so that a tie leaves the graph as it is


class Planner:
    def __init__(
        self,
        links: Links,
        enabled: Collection[str],
        past_border: Callable[[Form], Form] | None = None,
        lean: float = 0.0,
    ) -> None:
        """`past_border` gives another form to try when a form's bias is in the way of its padding."""
        self.links, self.enabled, self.past_border = links, frozenset(enabled), past_border
        self.lean = lean
        self.options: dict[Tensor, list[Option]] = {}
        self.ledger = Ledger({tensor: self._as_it_is(tensor) for tensor in links.links}, links.pinned)
        self.forks = _forks(links)

    def plan(self) -> dict[Tensor, Option]:
        """The tensors to compute another way, producers first."""
        for tensor in self.links.links:
            options = self._options(tensor)
            if savings := [entry for entry in self._weighed(tensor, options) if entry[0].is_saving]:
                self.ledger.switch(tensor, savings[0][1])
            self.options[tensor] = [o for o in options if all(self.ledger.uses[source] for source in o.sources)]
        self._absorb_shared()
        return {
            t: recipe for t, recipe in self.ledger.recipes.items() if self.ledger.uses[t] and isinstance(recipe, Option)
        }

    def nodes(self, option: Option) -> list[Node]:
        """The nodes that an option stands for, in no order."""
        nodes: dict[Node, None] = {}
        seen, pending = {option}, [option]
        while pending:
            option = pending.pop()
            if option.tensor and option.tensor.producer:
                nodes |= dict.fromkeys(self.links.links[option.tensor].nodes or [option.tensor.producer])
            pending += [part for part in option.parts if part not in seen]
            seen.update(option.parts)
        return list(nodes)

    def _as_it_is(self, tensor: Tensor) -> Recipe:
        link = self.links.links[tensor]
        sources = tuple(dict.fromkeys(link.inputs))
        if link.sweeps is not None:
            return Recipe(sources, Price(link.sweeps * cost.sweep(volume(tensor.fact.dims)), link.sweeps))
        try:
            (term,) = link.apply(source_form(sources[0], self.links.input_layout(tensor), self.lean)).terms
        except Refusal:
            return Recipe(sources, Price())
        return Recipe(sources, Price(cost.term(term), nodes=1, filters=1))

    def _options(self, tensor: Tensor) -> list[Option]:
        first, *others = self.links.links[tensor].inputs
        options = self._seen_by(tensor, first)
        if not others:
            return self._shortlist(tensor, [(option,) for option in options], is_last=True)
        for done, operand in enumerate(others, 1):
            pairs = product(options, self._seen_by(tensor, operand))
            options = self._shortlist(tensor, pairs, is_last=done == len(others))
        return options

    def _seen_by(self, reader: Tensor, tensor: Tensor) -> list[Option]:
        """A tensor itself, and the options through which its reader may look past it."""
        layout = self.links.input_layout(reader)
        options = [Option((tensor,), Price(), form=source_form(tensor, layout, self.lean))]
        if tensor not in self.links.pinned:
            options += [
                option
                for option in self.options.get(tensor, ())
                if option.form.layout == layout and (tensor not in self.forks or _is_light(option.form))
            ]
        return options

    def _shortlist(self, tensor: Tensor, combinations: Iterable[tuple[Option, ...]], is_last: bool) -> list[Option]:
        """Apply the tensor's link to each combination. Unless `is_last`, more of its inputs are still to come."""
        by_sources: dict[frozenset[Tensor], Option] = {}
        for parts in combinations:
            if option := self._combine(tensor, parts, is_last):
                key = frozenset(option.sources)
                if key not in by_sources or option.price < by_sources[key].price:
                    by_sources[key] = option
        options = list(by_sources.values())
        if len(options) > 2 * KEPT_OPTIONS:
            options.sort(key=self._rough_cost)
            options[KEPT_OPTIONS:] = sorted(options[KEPT_OPTIONS:], key=lambda o: len(o.sources))[:KEPT_OPTIONS]
        return options

    def _rough_cost(self, option: Option) -> float:
        """With a share of each source's own cost."""
        recipes, uses = self.ledger.recipes, self.ledger.uses
        return option.price.cost + sum(recipes[s].price.cost / max(1, uses[s]) for s in option.sources if s in recipes)

    def _combine(self, tensor: Tensor, parts: tuple[Option, ...], is_last: bool) -> Option | None:
        try:
            form = self.apply(tensor, [part.form for part in parts])
            for affine in self.links.links[tensor].afterwards if is_last else ():
                form = affine.on(form)
        except Refusal as refusal:
            if tensor.producer:
                self.links.refusals.setdefault(tensor.producer, refusal)
            return None
        if len(form.terms) > MOST_TERMS or any(windows.taps(term.filter.window) > MOST_TAPS for term in form.terms):
            return None
        passes = self.links.passes[tensor].union(*(part.passes for part in parts))
        sources = tuple(dict.fromkeys(term.source.tensor for term in form.terms))
        option = Option(sources, Price(inf), form=form, tensor=tensor, parts=parts, passes=passes)  # type: ignore[arg-type]
        if form.transforms <= self.enabled and (step := lower(form)):
            written = 1 + sum(term.filter.kind > Kind.UNIT for term in form.terms)
            option.price = Price(step.cost + INERTIA * written, step.nodes, step.filters)
        return option

    def apply(self, tensor: Tensor, forms: list[Form]) -> Form:
        apply = self.links.links[tensor].apply
        try:
            return apply(*forms)
        except BorderRefusal:
            if self.past_border is None:
                raise
            return apply(*map(self.past_border, forms))

    def _weighed(self, tensor: Tensor, options: list[Option]) -> list[tuple[Price, Option]]:
        """The options that can be written, each with the change that it would make, best first."""
        weighed = [(self.ledger.weigh(tensor, option), option) for option in options if option.price.cost < inf]
        return sorted(weighed, key=itemgetter(0))

    def _absorb_shared(self) -> None:
        """A tensor with several readers goes only if all of them do without it, so they are weighed together."""
        ledger = self.ledger
        users: dict[Tensor, list[Tensor]] = defaultdict(list)
        for tensor in reversed(ledger.recipes):
            if ledger.uses[tensor] > 1 and tensor not in self.links.pinned:
                before, total = {}, Price()
                for user in users[tensor]:
                    if not ledger.uses[user] or tensor not in ledger.recipes[user].sources:
                        continue
                    weighed = self._weighed(user, [o for o in self.options[user] if tensor not in o.sources])
                    if not weighed:
                        break
                    before[user] = ledger.recipes[user]
                    total = total.plus(ledger.switch(user, weighed[0][1]))
                for user in reversed(before):
                    if not total.is_saving:
                        ledger.switch(user, before[user])
                    else:
                        for source in ledger.recipes[user].sources:
                            users[source].append(user)
            for source in ledger.recipes[tensor].sources:
                users[source].append(tensor)


def _is_light(form: Form) -> bool:
    """Whether several readers could each take this on at no cost."""
    return len(form.terms) == 1 and form.terms[0].filter.kind <= Kind.SCALE


def _forks(links: Links) -> set[Tensor]:
    """The tensors whose readers do not all flow into one and the same result."""
    sinks: dict[Tensor, set[Tensor]] = defaultdict(set)
    for tensor, link in reversed(links.links.items()):
        own = sinks[tensor] if len(sinks[tensor]) == 1 and tensor not in links.pinned else {tensor}
        for operand in link.inputs:
            sinks[operand] |= own
    return {tensor for tensor, reached in sinks.items() if len(reached) > 1}
