"""The driver. It alone applies rewrites, has them checked and recorded, and decides that a graph has settled."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Reversible, Sequence

import numpy as np
from onnx import NodeProto

from dbb_onnx.checks.regions import RegionCheck
from dbb_onnx.errors import Refusal
from dbb_onnx.explain.recorder import Recorder
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor, operators
from dbb_onnx.graph.disputes import would_reveal
from dbb_onnx.graph.ordering import would_loop
from dbb_onnx.linear.emit import emit
from dbb_onnx.linear.graph import LinearGraph
from dbb_onnx.linear.planner import Planner
from dbb_onnx.passes.base import ANY_NODE, INITIALIZER, Pass, Rewriter
from dbb_onnx.pipeline.measure import Effect, affordable, groups

MOST_USER_ROUNDS = 50  # users' rewrites need not lower the measure, so they could go on for ever
MOST_LOWERINGS = 16  # by one pass at one tensor, as they need not lower it either
LARGER = Refusal("folding it would make the file larger, and no faster")
Rewriters = dict[str, list[tuple[Pass, Rewriter]]]
log = logging.getLogger("dbb_onnx")


class Driver:
    """It simplifies under the measure until a graph settles, and then runs the `lowerings`, in turns."""

    def __init__(
        self,
        passes: Sequence[Pass] = (),
        check: RegionCheck | None = None,
        recorder: Recorder | None = None,
        *,
        lowerings: Sequence[Pass] = (),
        users: Sequence[Pass] = (),
    ) -> None:
        self.check, self.recorder, self._can_simplify = check, recorder, bool(passes or users)
        self._moves = {each.move: each.name for each in passes if each.move}
        self._rules = defaultdict(list)
        for each in passes:
            for op, rule in each.rules.items():
                self._rules[op].append((each.name, rule))
        self._folds = _by_operator(each for each in passes if not each.tidies)
        self._tidies = _by_operator(each for each in passes if each.tidies)
        self._lowerings, self._users = [_by_operator([each]) for each in lowerings], users
        self._wrong: dict[str, set[str]] = defaultdict(set)  # tensors whose rewrite failed its check, for each graph
        self._user_rounds: Counter[str] = Counter()
        self._steps: Counter[tuple[str, ...]] = Counter()
        self._refusals: dict[Node, Refusal] = {}
        self._declined: dict[tuple[Node, str], str] = {}  # by the measure: for a node and a pass, the reason
        self._applied = 0

    def run(self, read: Callable[[], Graph]) -> Graph:
        """Regions are checked in batches, after the fact. If one was wrong, the work starts again without it."""
        while True:
            self._user_rounds.clear()
            self._steps.clear()
            with np.errstate(all="ignore"):  # whatever is not finite is refused where it would be stored
                graph = read()
                if self.recorder:
                    self.recorder.start(graph)
                self._simplify(graph)
                while self._lower(graph) and self._can_simplify:  # so that a second run finds nothing left
                    self._simplify(graph)
                wrong = self.check.finish() if self.check else []
                for place, name in wrong:
                    self._wrong[place].add(name)
                if not wrong:
                    if self.recorder:
                        self.recorder.finish(graph)
                    return graph

    def _simplify(self, graph: Graph) -> bool:
        """Whether anything changed. A graph and its subgraphs take turns, as each can tell the other more."""
        before = self._applied
        if self._can_simplify:
            graph.rewrite_bodies(self._simplify)
            while self._rounds(graph) and graph.rewrite_bodies(self._simplify):
                pass
        return self._applied > before

    def _lower(self, graph: Graph) -> bool:
        before = self._applied
        graph.rewrite_bodies(self._lower)
        self._refusals = {}
        for rewriters in self._lowerings:
            graph.forget()
            for node in [*graph.nodes, *_initializers(graph, graph.tensors.values(), rewriters)]:
                for rewrite in self._proposals(graph, node, rewriters):
                    self._steps[step := (graph.place, rewrite.tensor.name, *rewrite.passes)] += 1
                    if self._steps[step] > MOST_LOWERINGS:
                        self._decline(node, rewrite, f"it has been made {MOST_LOWERINGS} times already")
                    elif self._apply(graph, [rewrite]):
                        break
        if self.recorder:
            self.recorder.lowered(graph, self._refusals)
        if self._applied > before:
            graph.infer_all()
        return self._applied > before

    def _rounds(self, graph: Graph) -> bool:
        """Ends only when a start with nothing frozen has changed nothing, so a second run changes nothing either."""
        frozen: dict[str, tuple[Node, Refusal]] = {}  # tensors whose planned merge was refused
        start, is_outdated, self._declined, planner = self._applied, False, {}, None
        while True:
            log.info("Rewriting %s nodes", f"{len(graph.nodes):,}")
            applied, frozen_before, self._refusals = self._applied, len(frozen), {}
            self._ask_users(graph)
            self._sweep(graph, self._folds)
            planner = self._merge(graph, frozen, planner)
            self._sweep(graph, self._tidies)
            if self._applied > applied:
                is_outdated = bool(frozen)
                graph.infer_all()  # sizes that looked unrelated may now be seen to be equal
            elif len(frozen) == frozen_before:
                if not is_outdated:
                    break
                frozen, is_outdated = {}, False
        if self.recorder:
            self.recorder.settled(graph, planner, dict(frozen.values()) | self._refusals, self._declined)
        return self._applied > start

    def _ask_users(self, graph: Graph) -> None:
        """Their rewrites see every node, and are not held to the measure."""
        if not self._users or self._user_rounds[graph.place] == MOST_USER_ROUNDS:
            return
        before = self._applied
        with graph.unmasked():
            for node in list(graph.nodes):
                offers = (self._ask(by, by.rewriters[ANY_NODE], node, graph) for by in self._users if node.is_attached)
                any(self._apply(graph, [rewrite]) for rewrite in offers if rewrite)
        self._user_rounds[graph.place] += self._applied > before
        if self._user_rounds[graph.place] == MOST_USER_ROUNDS:
            log.warning("Your rewrites still changed the graph after %d rounds, and were stopped.", MOST_USER_ROUNDS)

    def _sweep(self, graph: Graph, rewriters: Rewriters) -> None:
        """Offer each node to the passes. Rewrites that add bytes wait for a quiet sweep, and are judged together."""
        graph.forget()
        applied, growing = self._applied, []
        pending = [*reversed(graph.nodes), *_initializers(graph, graph.tensors.values(), rewriters)]
        while pending:
            node = pending.pop()
            for rewrite in self._proposals(graph, node, rewriters):
                effect = Effect(graph, [rewrite])
                if why := effect.drawback or self._repetition(graph, effect):
                    self._decline(node, rewrite, why)
                elif effect.grows_for_nothing:
                    growing.append(rewrite)
                    break
                elif self._apply(graph, [rewrite]):
                    pending += reversed(rewrite.nodes)
                    pending += _initializers(graph, rewrite.results, rewriters) if node.op != INITIALIZER else ()
                    break
        if self._applied == applied:
            for rewrite, refusal in self._admit(graph, list({each.tensor: each for each in growing}.values())):
                self._refusals.setdefault(rewrite.replaced[-1], refusal)
        if self._applied > applied:
            graph.forget()

    def _repetition(self, graph: Graph, effect: Effect) -> str:
        """The measure rests on what is known of sizes, which changes. So a step that frees no node is taken once."""
        if len(effect.added) < len(effect.removed) or not effect.added or effect.grows_for_nothing:
            return ""
        step = graph.place, effect.rewrites[0].tensor.name, *(node.op for node in (*effect.removed, *effect.added))
        self._steps[step] += 1
        return "it has been made once already" if self._steps[step] > 1 else ""

    def _decline(self, node: Node, rewrite: Rewrite, why: str) -> None:
        name = ", ".join(sorted(rewrite.passes))
        self._declined[node, name] = why
        log.debug("Turned down '%s' at '%s': %s", name, node.label, why)

    def _proposals(self, graph: Graph, node: Node, rewriters: Rewriters) -> Iterator[Rewrite]:
        is_there = node.is_attached or (node.op == INITIALIZER and node.outputs[0].name in graph.tensors)
        for by, rewriter in rewriters.get(node.op, rewriters[ANY_NODE]) if is_there and not node.obstacle else ():
            rewrite = None if by.tidies and node.in_call else self._ask(by, rewriter, node, graph)
            # A clean-up is not worth breaking up a function call for, nor the risk that the model would not load.
            if not rewrite or (
                by.tidies and (any(n.in_call for n in rewrite.replaced) or would_reveal(graph, rewrite))
            ):
                continue
            try:
                _check_operators(rewrite)
                yield rewrite
            except Refusal as refusal:
                self._refusals.setdefault(rewrite.replaced[-1], refusal)

    def _ask(self, by: Pass, rewriter: Rewriter, node: Node, graph: Graph) -> Rewrite | None:
        try:
            rewrite = rewriter(node, graph)
        except Refusal as refusal:
            self._refusals.setdefault(node, refusal)
            return None
        except Exception as error:
            error.add_note(f"Raised by the rewrite '{by.name}' at node '{node.label}'.")
            raise
        if not rewrite or rewrite.tensor.name in self._wrong[graph.place]:
            return None
        rewrite.passes, rewrite.tidies = frozenset([by.name]), by.tidies
        return rewrite

    def _merge(self, graph: Graph, frozen: dict[str, tuple[Node, Refusal]], earlier: Planner | None) -> Planner:
        planner = Planner(LinearGraph(graph, self._rules, {*frozen, *self._wrong[graph.place]}), self._moves, earlier)
        order = {node: index for index, node in enumerate(graph.nodes)}
        rewrites = []
        for tensor, option in planner.plan().items():
            build = Builder(graph, tensor, sorted(planner.nodes(option), key=order.__getitem__))
            try:
                rewrite = build.finish(emit(option.form, build), channel_axis=option.form.layout[1])
                _check_operators(rewrite)
            except Refusal as refusal:
                frozen[tensor.name] = build.replaced[-1], refusal
                continue
            rewrite.passes = option.passes.union(self._moves[move] for move in option.form.moves)
            rewrite.credit = option.form.credit
            if self.recorder:
                self.recorder.planned(rewrite, planner, option)
            rewrites.append(rewrite)
        frozen |= {rewrite.tensor.name: (rewrite.replaced[-1], why) for rewrite, why in self._admit(graph, rewrites)}
        return planner

    def _admit(self, graph: Graph, rewrites: Sequence[Rewrite]) -> list[tuple[Rewrite, Refusal]]:
        """Apply those that lower the measure without bloating the file. Returns the others."""
        effects = [Effect(graph, group) for group in groups(rewrites)]
        refused = {effect: Refusal("") for effect in effects if effect.drawback}
        for effect in refused:
            self._decline(effect.rewrites[0].replaced[-1], effect.rewrites[0], effect.drawback)
        growing = [effect for effect in effects if effect not in refused and effect.grows_for_nothing]
        refused |= dict.fromkeys(set(growing) - set(affordable(graph, growing)), LARGER)
        reasons = {rewrite: refused[effect] for effect in effects if effect in refused for rewrite in effect.rewrites}
        self._apply(graph, [rewrite for rewrite in rewrites if rewrite not in reasons])
        return list(reasons.items())

    def _apply(self, graph: Graph, rewrites: Sequence[Rewrite]) -> bool:
        """Unless they would make a tensor depend on itself. No pass has to guard against that."""
        if would_loop({old: new for rewrite in rewrites for old, new in rewrite.results.items()}):
            return False
        if self.check:
            self.check.add(graph, rewrites)
        for rewrite, removed in zip(rewrites, graph.apply(rewrites), strict=True):
            if self.recorder:
                self.recorder.applied(rewrite, removed)
        self._applied += len(rewrites)
        return True


def _by_operator(passes: Iterable[Pass]) -> Rewriters:
    entries = [(op, each, rewriter) for each in passes for op, rewriter in each.rewriters.items()]
    return {
        op: [
            (each, rewriter) for own, each, rewriter in entries if own == op or (own == ANY_NODE and op != INITIALIZER)
        ]
        for op in (ANY_NODE, *(entry[0] for entry in entries))
    }


def _initializers(graph: Graph, tensors: Reversible[Tensor], rewriters: Rewriters) -> list[Node]:
    """Stand-ins for the nodes that stored tensors do not have, if a pass asks for them."""
    stand_in = NodeProto(op_type=INITIALIZER, domain="dbb_onnx")
    stored = (tensor for tensor in reversed(tensors) if tensor.stored is not None and INITIALIZER in rewriters)
    nodes = [Node(stand_in, [], [tensor], graph.context) for tensor in stored]
    for node in nodes:
        node.op, node.domain = INITIALIZER, None
    return nodes


def _check_operators(rewrite: Rewrite) -> None:
    """Old and new nodes must be versions that the rules know, and new ones must be valid at the model's opset."""
    for node in (*rewrite.replaced, *rewrite.nodes):
        if node.obstacle:
            raise node.obstacle.with_traceback(None)
    for node in (node for node in rewrite.nodes if not node.is_custom):
        operators.check_types(node.op, node.context.opset, tuple(tensor.fact.dtype for tensor in node.operands))
