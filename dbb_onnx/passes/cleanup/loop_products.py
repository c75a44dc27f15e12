"""`x[t] @ w = (x @ w)[t]`. One product before a Loop reads the weight once, and not at each step."""

import copy

from dbb_onnx.algebra import Size
from dbb_onnx.files import protos
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.constants import has_effects
from dbb_onnx.passes.base import Pass


def hoist(loop: Node, graph: Graph) -> Rewrite | None:
    if not any(node.op in ("MatMul", "Gemm") for view in graph.bodies(loop) for node in view.nodes):
        return None
    body = _Body(loop, graph)
    if not body.is_well_formed:
        return None
    products = [node for node in body.view.nodes if _is_product_of_a_row(node, body)]
    steered = body.steered_by_data() if products else set()
    # A Loop that may stop early, or pick rows by what it finds, may need only a few of them.
    if body.outputs[0] in steered or any(tensor.is_data for tensor in loop.operands[:2]):
        return None

    build = Builder(graph, loop.outputs[0], [loop])
    for product in products:
        pick = product.inputs[0].producer
        assert pick is not None
        rows, step = body.outside(pick.inputs[0]), pick.inputs[1]
        if rows and rows.is_data and step.fact.shape == () and step not in steered and _reads_most(loop, rows):
            of_all = build[_product(build, product, rows, body)]
            body.view.tensors[of_all.name] = Tensor(of_all.name, of_all.fact)
            inner = Builder(body.view, product.outputs[0], [pick, product])
            body.view.apply([inner.finish(inner.node("Gather", of_all.name, step.name))])
    if not build.nodes:
        return None
    proto = copy.deepcopy(loop.current_proto())
    (target := protos.bodies(proto)[0]).Clear()
    body.view.write(target)
    outputs = zip(loop.outputs, build.add(proto), strict=True)
    return build.finish({old: new for old, new in outputs if old.name})


def _is_product_of_a_row(node: Node, body: "_Body") -> bool:
    if node.op not in ("MatMul", "Gemm"):
        return False
    pick, settings = node.inputs[0].producer, node.attributes
    if not (pick and pick.op == "Gather" and pick.attributes.get("axis", 0) == 0):
        return False
    is_plain = (settings.get("alpha", 1), settings.get("beta", 1), settings.get("transA", 0)) == (1, 1, 0)
    weights = [body.movable(tensor) for tensor in node.operands[1:] if tensor.name]
    ranks = [len(each.fact.dims) if each else None for each in weights]
    return is_plain and ranks in ([2], [2, 1])


def _product(build: Builder, node: Node, rows: Tensor, body: "_Body") -> str:
    weight, *bias = (
        outer.name if (outer := body.outside(tensor)) else build.constant("weight", tensor.value())
        for tensor in node.operands[1:]
        if tensor.name
    )
    weight = build.node("Transpose", weight, perm=[1, 0]) if node.attributes.get("transB") else weight
    result = build.node("MatMul", rows.name, weight)
    return build.node("Add", result, *bias) if bias else result


def _reads_most(loop: Node, rows: Tensor) -> bool:
    """As far as is known. A huge count only says that the condition decides."""
    count, length = loop.inputs[0].fact, (rows.fact.shape or [None])[0]
    if not count.is_known or count.elements != 1:
        return True
    if isinstance(steps := count.symbolic_value().item(), Size):
        return steps == length
    return bool(2 * steps >= (length if isinstance(length, int) else 2**31))


class _Body:
    """Its inputs are the step, the condition and what is carried. Its outputs start with the condition."""

    def __init__(self, loop: Node, graph: Graph) -> None:
        (shared,) = graph.bodies(loop)  # it is edited, so it gets a view of its own
        self.view = graph.read_body(loop, 0, {v.name: shared.tensors[v.name].fact for v in shared.proto.input})
        self.inputs = [self.view.tensors[value.name] for value in self.view.proto.input]
        self.outputs = [self.view.tensors[value.name] for value in self.view.proto.output]
        self.is_well_formed = len(self.inputs) == loop.arity > 1 and len(self.outputs) >= loop.arity - 1
        self._captured = {tensor.name: tensor for tensor in loop.inputs[loop.arity :]}
        self._carried = list(zip(loop.operands[1:], self.inputs[1:], self.outputs, strict=False))

    def outside(self, tensor: Tensor) -> Tensor | None:
        """The outer tensor that this one is at every step. TensorFlow's Loops carry even their weights."""
        unchanged = (start for start, now, then in self._carried if now is tensor is then.chain(["Identity"])[0])
        return next(unchanged, self._captured.get(tensor.name))

    def movable(self, tensor: Tensor) -> Tensor | None:
        """As a constant that the outer graph has, or can take over without storing it twice."""
        is_stored = tensor.stored is not None or (tensor.producer and tensor.producer.op == "Constant")
        found = self.outside(tensor) or (tensor if is_stored and tensor.only_reader else None)
        return found if found and found.fact.constant else None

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


PASS = Pass(
    "loop-products",
    "Multiply a whole sequence by a weight before the Loop that steps through it",
    "products moved out of Loops",
    rewriters={"Loop": hoist},
    tidies=True,
    beyond_blocks=True,
)
