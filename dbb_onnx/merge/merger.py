"""One round of merging over one graph: plan it, write the replacements, and say what was left and why."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from dbb_onnx.algebra.form import SEQUENCE, BorderRefusal
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.view import Graph, Rewrite
from dbb_onnx.merge.emit import emit
from dbb_onnx.merge.links import Links
from dbb_onnx.merge.planner import Planner
from dbb_onnx.passes import border_term
from dbb_onnx.passes.base import Pass
from dbb_onnx.report.record import NearMiss

BORDER_REMEDY = "pad the input of the first Conv instead, or use --with border-term"


class Merger:
    def __init__(self, graph: Graph, passes: Sequence[Pass], frozen: Collection[str]) -> None:
        self.graph, self.enabled = graph, [each.name for each in passes]
        self.links = Links(graph, passes, frozen)
        self.refused: dict[str, NearMiss] = {}  # by tensor: planned, but the weights could not be stored

    def rewrites(self) -> list[Rewrite]:
        past_border = border_term.unbiased if border_term.PASS.name in self.enabled else None
        planner = Planner(self.links, self.enabled, past_border)
        order = {node: index for index, node in enumerate(self.graph.nodes)}
        rewrites = []
        for tensor, option in planner.plan().items():
            build = Builder(self.graph, tensor, sorted(planner.nodes(option), key=order.__getitem__))
            try:
                emit(option.form, build)
            except Refusal as refusal:
                self.refused[tensor.name] = NearMiss(build.replaced[-1].label, refusal.reason, refusal.remedy)
            else:
                rewrites.append(
                    build.finish(*option.passes, *option.form.transforms, channel_axis=option.form.layout[1])
                )
        return rewrites

    def near_misses(self) -> list[NearMiss]:
        """After a round that changed nothing. A border gets its remedy only where mending it would merge something."""
        refusals = dict(self.links.refusals)
        borders = {
            node for node, refusal in refusals.items() if isinstance(refusal, BorderRefusal) and refusal.with_zeros
        }
        mendable = set()
        if borders:
            planner = Planner(self.links, self.enabled, lambda form: replace(form, biased=0))
            merges = [option for option in planner.plan().values() if SEQUENCE in option.form.transforms]
            mendable = borders & {node for option in merges for node in planner.nodes(option)}
        return [
            NearMiss(node.label, why.reason, BORDER_REMEDY if node in mendable else why.remedy)
            for node, why in refusals.items()
        ]
