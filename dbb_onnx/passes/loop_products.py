"""`x[t] @ w = (x @ w)[t]`. One product before a Loop reads the weight once, and not at each step."""

import copy

from dbb_onnx.files import protos
from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.constants import has_effects
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.rewrite import Rewrite
from dbb_onnx.graph.view import Graph
from dbb_onnx.passes.base import Pass


def hoist(loop: Node, graph: Graph) -> Rewrite | None:
    body = _Body(loop, graph)
    if not body.is_well_formed or graph.context.inference.has_disputes:
        return None
    products = [node for node in body.view.nodes if node.op == "MatMul" and not (node.obstacle or node.in_call)]
    steered = body.steered_by_data() if products else set()
    # A Loop that may stop early, or pick rows by what it finds, may need only a few of them.
    if body.outputs[0] in steered or any(tensor.is_data for tensor in loop.operands[:2]):
        return None

    build = Builder(graph, loop.outputs[0], [loop])
    for product in products:
        pick, weight = product.inputs[0].producer, body.outside(product.inputs[1]) or product.inputs[1]
        if not (pick and pick.op == "Gather" and not pick.obstacle and pick.attributes.get("axis", 0) == 0):
            continue
        rows, step = body.outside(pick.inputs[0]), pick.inputs[1]
        is_matrix = weight.fact.constant and len(weight.fact.dims) == 2
        if (
            rows
            and rows.is_data
            and is_matrix
            and step.fact.shape == ()
            and step not in steered
            and _reads_most(loop, rows)
        ):
            stored = (
                weight.name if graph.tensors.get(weight.name) is weight else build.constant("weight", weight.value())
            )
            products_of_all = build[build.node("MatMul", rows.name, stored)]
            body.view.tensors[products_of_all.name] = Tensor(products_of_all.name, products_of_all.fact)
            inner = Builder(body.view, product.outputs[0], [pick, product])
            body.view.apply([inner.finish(inner.node("Gather", products_of_all.name, step.name))])
    if not build.nodes:
        return None
    proto = copy.deepcopy(loop.current_proto())
    (target := protos.bodies(proto)[0]).Clear()
    body.view.write(target)
    outputs = zip(loop.outputs, build.add(proto), strict=True)
    return build.finish({old: new for old, new in outputs if old.name}, channel_axis=None)


def _reads_most(loop: Node, rows: Tensor) -> bool:
    """A fixed count must fit a fixed length. A huge one only says that the condition decides."""
    count, length = loop.inputs[0].scalar, (rows.fact.shape or [None])[0]
    return count is None or 2 * count >= (length if isinstance(length, int) else 2**31)


class _Body:
    """Its inputs are the step, the condition and what is carried. Its outputs start with the condition."""

    def __init__(self, loop: Node, graph: Graph) -> None:
        (self.view,) = graph.bodies(loop)
        self.inputs = [self.view.tensors[value.name] for value in self.view.proto.input]
        self.outputs = [self.view.tensors[value.name] for value in self.view.proto.output]
        self.is_well_formed = len(self.inputs) == loop.arity > 1 and len(self.outputs) >= loop.arity - 1
        self._captured = {tensor.name: tensor for tensor in loop.inputs[loop.arity :]}
        self._carried = list(zip(loop.operands[1:], self.inputs[1:], self.outputs, strict=False))

    def outside(self, tensor: Tensor) -> Tensor | None:
        """The outer tensor that this one is at every step. TensorFlow's Loops carry even their weights."""
        unchanged = (start for start, now, then in self._carried if now is tensor is _origin(then))
        return next(unchanged, self._captured.get(tensor.name))

    def steered_by_data(self) -> set[Tensor]:
        """All but the counters, and whatever else follows from sizes and constants alone."""
        found = {self.view.tensors[name] for name, tensor in self._captured.items() if tensor.is_data}
        count = -1
        while count != (count := len(found)):
            found.update(now for start, now, then in self._carried if start.is_data or then in found)
            for node in self.view.nodes:
                if has_effects(node) or (node.op != "Shape" and not found.isdisjoint(node.inputs)):
                    found.update(node.outputs)
        return found


def _origin(tensor: Tensor) -> Tensor:
    while tensor.producer and tensor.producer.op == "Identity":
        tensor = tensor.producer.inputs[0]
    return tensor


PASS = Pass(
    "loop-products",
    "Multiply a whole sequence by a weight before the Loop that steps through it",
    rewriters={"Loop": hoist},
    tidies=True,
    beyond_blocks=True,
)
