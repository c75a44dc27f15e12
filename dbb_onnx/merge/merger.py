"""One round of merging over one graph: plan it, and write the replacements."""

from collections.abc import Collection, Sequence

from dbb_onnx.errors import Refusal
from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.view import Graph, Rewrite
from dbb_onnx.merge.anatomy import anatomy
from dbb_onnx.merge.emit import emit
from dbb_onnx.merge.links import Links
from dbb_onnx.merge.planner import Planner
from dbb_onnx.passes import border_term
from dbb_onnx.passes.base import Pass
from dbb_onnx.report.record import NearMiss


class Merger:
    def __init__(
        self, graph: Graph, passes: Sequence[Pass], frozen: Collection[str], explain: bool, lean: float
    ) -> None:
        enabled = [each.name for each in passes]
        past_border = border_term.unbiased if border_term.PASS.name in enabled else None
        self.graph, self.explain = graph, explain
        self.planner = Planner(Links(graph, passes, frozen), enabled, past_border, lean)
        self.refused: dict[str, NearMiss] = {}  # by tensor: planned, but the weights could not be stored

    def rewrites(self) -> list[Rewrite]:
        order = {node: index for index, node in enumerate(self.graph.nodes)}
        rewrites = []
        for tensor, option in self.planner.plan().items():
            build = Builder(self.graph, tensor, sorted(self.planner.nodes(option), key=order.__getitem__))
            try:
                emit(option.form, build)
            except Refusal as refusal:
                self.refused[tensor.name] = NearMiss(build.replaced[-1].label, refusal.reason, refusal.remedy)
                continue
            rewrites.append(build.finish(*option.passes, *option.form.transforms, channel_axis=option.form.layout[1]))
            rewrites[-1].anatomy = anatomy(self.planner, option) if self.explain else None
        return rewrites
