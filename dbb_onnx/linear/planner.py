"""Choose which tensors of the linear part of a graph are worth computing at all, and from what.

Each tensor gets a few options: its form in terms of different earlier tensors. An option is taken only if
the whole graph gets cheaper. Options that are too dear alone are still passed on, because a later sum may
make them free: 1x1 then average is nine times the work, until it is added into the 3x3 beside it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import product
from math import inf
from operator import attrgetter, itemgetter

from dbb_onnx.algebra import Axis, Form, Kind, Move, cost, volume
from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra.form import BorderRefusal
from dbb_onnx.algebra.lowering import check_weights, lower
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Node, Tensor
from dbb_onnx.linear.graph import LinearGraph
from dbb_onnx.linear.ledger import Ledger, Option, Price, Recipe
from dbb_onnx.linear.op import source_form

KEPT_OPTIONS = 5  # the cheapest, as many of those with the fewest sources, and the one that reaches furthest back
MANY_OPERANDS = 32  # past this, only one of each
MOST_SOURCES = 32  # that a sum or Concat takes over from one operand, so that a long chain takes linear time
MOST_TAPS = 1 << 14
SHORT_CHAIN = 12  # weights multiplied together, up to which an overflow is rare enough to be found by writing them
INERTIA = 1.0  # added for each term written anew, so that a tie leaves the graph as it is


class Planner:
    def __init__(
        self,
        linear: LinearGraph,
        moves: Collection[Move],
        earlier: "Planner | None" = None,
        unbias: Callable[[Form], Form] | None = None,
    ) -> None:
        """`unbias` gives another form to try when a form's bias is in the way of its padding.

        No rewrite changes a tensor's value, so the forms that an `earlier` planner of the graph worked out still hold.
        """
        self._known: dict[Hashable, Option | Refusal] = {}
        self._earlier = earlier._known if earlier and earlier.linear.lessons == linear.lessons else {}
        self.linear: LinearGraph = linear
        self.moves = frozenset(moves)
        self.unbias = unbias or (Form.unbiased if Move.BORDER_TERM in moves else None)
        self.options: dict[Tensor, list[Option]] = {}
        self.ledger = Ledger({tensor: self._as_it_is(tensor) for tensor in linear.ops}, linear.pinned)
        self.forks = _forks(linear)

    def plan(self) -> dict[Tensor, Option]:
        """The tensors to compute another way, producers first."""
        ops, pinned = self.linear.ops, self.linear.pinned
        for tensor, op in ops.items():
            if op.is_filter and tensor in pinned and (op.inputs[0] in pinned or op.inputs[0] not in ops):
                self.options[tensor] = []  # nothing linear is next to it
                continue
            options = self._options(tensor)
            for change, option in self._weighed(tensor, options):
                if change.is_saving and self._is_sound(tensor, option):
                    self.ledger.switch(tensor, option)
                    break
                if change.is_saving and option.form.depth > SHORT_CHAIN:  # a longer chain would fail too
                    options.remove(option)
            self.options[tensor] = [o for o in options if all(map(self._is_there, o.sources))]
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
            nodes |= dict.fromkeys(option.through)
            if option.tensor and option.tensor.producer:
                nodes |= dict.fromkeys(self.linear.ops[option.tensor].nodes or [option.tensor.producer])
            pending += [part for part in option.parts if part not in seen]
            seen.update(option.parts)
        return list(nodes)

    def _as_it_is(self, tensor: Tensor) -> Recipe:
        op = self.linear.ops[tensor]
        sources = tuple(operand for operand in dict.fromkeys(op.inputs) if operand not in self.linear.fills)
        if not op.is_filter:
            return Recipe(sources, Price(op.sweeps * cost.sweep(volume(tensor.fact.dims)), op.sweeps))
        try:
            (term,) = op.apply(source_form(sources[0], self.linear.input_layout(tensor), self.linear.costs)).terms
        except Refusal:
            return Recipe(sources, Price())
        return Recipe(
            sources,
            Price(cost.term(term), nodes=1, filters=1, weights=term.filter.size * (term.filter.kind > Kind.POOL)),
        )

    def _options(self, tensor: Tensor) -> list[Option]:
        operands = self.linear.ops[tensor].inputs
        if len(operands) == 1:
            return self._shortlist(tensor, [(option,) for option in self._seen_by(tensor, operands[0])], is_last=True)
        return self._joined(tensor, operands, is_last=True)

    def _joined(self, tensor: Tensor, operands: Sequence[Tensor], is_last: bool = False) -> list[Option]:
        """Half by half, so that a Concat of thousands does not copy its growing weight thousands of times."""
        if len(operands) == 1:
            return self._seen_by(tensor, operands[0])
        middle = (len(operands) + 1) // 2
        pairs = product(self._joined(tensor, operands[:middle]), self._joined(tensor, operands[middle:]))
        return self._shortlist(tensor, pairs, is_last)

    def _seen_by(self, reader: Tensor, tensor: Tensor) -> list[Option]:
        """A tensor itself, and the options through which its reader may look past it."""
        layout = self.linear.input_layout(reader)
        itself = self._recalled(key := (tensor, tensor.fact, layout))
        if not isinstance(itself, Option):
            itself = self._known[key] = Option((tensor,), Price(), form=source_form(tensor, layout, self.linear.costs))
        if tensor in self.linear.fills:
            return [Option((), Price(), form=itself.form.constant(self.linear.fills[tensor]))]
        options = [itself]
        for whole, amounts, nodes in self.linear.crops.get(tensor, ()) if Move.SHARE_PAD in self.moves else ():
            batch, channels, *sides = (amounts[axis] for axis in layout)
            if not any(batch + channels) and isinstance(whole.fact.dims[layout[1]], int):
                window = tuple(Axis.padded(-before, -after) for before, after in sides)
                crop = source_form(whole, layout, self.linear.costs).padded(window)
                options.append(
                    Option((whole,), Price(), form=replace(crop, moves=frozenset([Move.SHARE_PAD])), through=nodes)
                )
        if tensor not in self.linear.pinned:
            options += [
                option
                for option in self.options.get(tensor, ())
                if option.form.layout == layout and (tensor not in self.forks or _is_light(option.form))
            ]
        if len(self.linear.ops[reader].inputs) > 1 and any(len(each.sources) > MOST_SOURCES for each in options):
            why = f"it goes on from a sum or Concat of over {MOST_SOURCES} tensors, and no merge is sought across that"
            self.linear.refuse(reader, Refusal(why, "join them in one Sum or Concat"))
            return [each for each in options if len(each.sources) <= MOST_SOURCES]
        return options

    def _shortlist(self, tensor: Tensor, combinations: Iterable[tuple[Option, ...]], is_last: bool) -> list[Option]:
        """Apply the tensor's op to each combination. Unless `is_last`, more of its inputs are still to come."""
        by_sources: dict[frozenset[Tensor], Option] = {}
        for parts in combinations:
            if option := self._combine(tensor, parts, is_last):
                key = frozenset(option.sources)
                if key not in by_sources or option.price < by_sources[key].price:
                    by_sources[key] = option
        options = list(by_sources.values())
        kept = KEPT_OPTIONS if len(self.linear.ops[tensor].inputs) <= MANY_OPERANDS else 1
        if len(options) > 2 * kept:
            furthest = max(options, key=attrgetter("reach"))
            options.sort(key=self._rough_cost)
            options[kept:] = sorted(options[kept:], key=lambda option: len(option.sources))[:kept]
            options += [] if furthest in options else [furthest]
        return options

    def _rough_cost(self, option: Option) -> float:
        """With a share of each source's own cost."""
        recipes, uses = self.ledger.recipes, self.ledger.uses
        return option.price.cost + sum(recipes[s].price.cost / max(1, uses[s]) for s in option.sources if s in recipes)

    def _recalled(self, key: Hashable) -> Option | Refusal | None:
        if key in self._earlier:
            self._known[key] = self._earlier[key]
        return self._known.get(key)

    def _combine(self, tensor: Tensor, parts: tuple[Option, ...], is_last: bool) -> Option | None:
        op, node = self.linear.ops[tensor], tensor.producer
        facts = [each.fact for each in node.inputs] if node else []
        key = tensor, node, *facts, *op.nodes, *parts, is_last
        found = self._recalled(key)
        if not found or (self.unbias and isinstance(found, BorderRefusal)):
            try:
                found = self._known[key] = self._option(tensor, parts, is_last)
            except Refusal as refusal:
                found = self._known[key] = refusal.with_traceback(None)
        if isinstance(found, Option):
            return found
        self.linear.refuse(tensor, found)
        return None

    def _option(self, tensor: Tensor, parts: tuple[Option, ...], is_last: bool) -> Option:
        form = self.apply(tensor, [part.form for part in parts])
        for affine in self.linear.ops[tensor].afterwards if is_last else ():
            form = affine.on(form)
        if any(windows.taps(term.filter.window) > MOST_TAPS for term in form.terms):
            raise Refusal(f"the merged kernel would have more than {MOST_TAPS:,} taps")
        passes = self.linear.passes[tensor].union(*(part.passes for part in parts))
        sources = tuple(dict.fromkeys(term.source.tensor for term in form.terms))
        option = Option(sources, Price(inf), form=form, tensor=tensor, parts=parts, passes=passes)  # type: ignore[arg-type]
        option.reach = 1 + sum(part.reach for part in parts)
        if form.moves <= self.moves and (step := lower(form)):
            written = 1 + sum(term.filter.kind > Kind.UNIT for term in form.terms)
            option.price = Price(step.cost + INERTIA * written - form.credit, step.nodes, step.filters, step.weights)
        return option

    def apply(self, tensor: Tensor, forms: list[Form]) -> Form:
        apply = self.linear.ops[tensor].apply
        try:
            return apply(*forms)
        except BorderRefusal:
            if self.unbias is None:
                raise
            return apply(*map(self.unbias, forms))

    def _weighed(self, tensor: Tensor, options: list[Option]) -> list[tuple[Price, Option]]:
        """The options that can be written, each with the change that it would make, best first."""
        weighed = [(self.ledger.weigh(tensor, option), option) for option in options if option.price.cost < inf]
        return sorted(weighed, key=itemgetter(0))

    def _is_there(self, tensor: Tensor) -> bool:
        return bool(self.ledger.uses[tensor]) or tensor not in self.linear.ops

    def _is_sound(self, tensor: Tensor, option: Option) -> bool:
        """Most options are chosen from shapes alone. These two kinds depend on their weights."""
        try:
            if option.form.drops_channels or option.form.depth > SHORT_CHAIN:
                check_weights(option.form, tensor.fact.numpy_type)
        except Refusal as refusal:
            self.linear.refuse(tensor, refusal)
            return False
        return True

    def _absorb_shared(self) -> None:
        """A tensor with several readers goes only if all of them do without it, so they are weighed together."""
        ledger = self.ledger
        users: dict[Tensor, list[Tensor]] = defaultdict(list)
        for tensor in reversed(ledger.recipes):
            if ledger.uses[tensor] > 1 and tensor not in self.linear.pinned:
                before, total = {}, Price()
                for user in users[tensor]:
                    if not ledger.uses[user] or tensor not in ledger.recipes[user].sources:
                        continue
                    weighed = self._weighed(user, [o for o in self.options[user] if tensor not in o.sources])
                    if not (weighed and self._is_sound(user, weighed[0][1])):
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


def _forks(linear: LinearGraph) -> set[Tensor]:
    """The tensors whose readers do not all flow into one and the same result."""
    sinks: dict[Tensor, set[Tensor]] = defaultdict(set)
    for tensor, op in reversed(linear.ops.items()):
        own = sinks[tensor] if len(sinks[tensor]) == 1 and tensor not in linear.pinned else {tensor}
        for operand in op.inputs:
            sinks[operand] |= own
    return {tensor for tensor, reached in sinks.items() if len(reached) > 1}
