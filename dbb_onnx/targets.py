"""All that we know of each runtime: what its kernels cost, which patterns it fuses, and how to spell things for it."""

from dbb_onnx.algebra.term import Costs
from dbb_onnx.graph import Number, Op, Pattern
from dbb_onnx.graph.matching import Anything, Constant, product
from dbb_onnx.graph.target import Fusions, Target
from dbb_onnx.passes.lowerings import gelu, gemm, hard_swish, layer_norm, nan_guard
from dbb_onnx.passes.unread import group_queries, reorder_products, select_early, tied_weights

x, y = Pattern(), Pattern()
_any_gelu = product(x, (Op("Erf", x * Number() | y) | Op("Tanh", y)) + 1, 1 / 2)
_normal = x / Op("Sqrt", y) | x * Op("Div", 1, Op("Sqrt", y))
_scaled = (_normal | Op("Cast", _normal)) * Constant()
_any_norm = (_scaled | _normal) + Constant() | _scaled
FUSIONS = Fusions(
    whole={"Erf": _any_gelu, "Tanh": _any_gelu, "Clip": hard_swish.SPELLED_OUT, "Sqrt": _any_norm},
    scaled=Op("MatMul", x, y) | Op("MatMul", x, x),  # in attention
    unturned=Op("MatMul", ...) + Anything() | _normal,
)
CPU_COSTS = Costs(lanes=8, narrowest=16, depthwise=1.8, unblocked=1.4)  # held to account by benchmarks/close_calls.py

UNREAD = (select_early.PASS, tied_weights.PASS)
ATTENTION = (reorder_products.PASS, group_queries.PASS)  # which others fuse only as it was exported
DEFAULT = "onnxruntime"
TARGETS = {
    target.name: target
    for target in (
        Target(
            "onnxruntime",
            CPU_COSTS,
            FUSIONS,
            (*UNREAD, *ATTENTION, hard_swish.OR_HARD_SIGMOID, nan_guard.PASS, gemm.PASS),
        ),
        # It fuses a spelled-out hard swish and a HardSwish, but not a HardSigmoid and its Mul.
        Target("openvino", CPU_COSTS, FUSIONS, (*UNREAD, hard_swish.PASS)),
        # Branches merge unless the kernel would be nearly all zeros.
        Target("portable", Costs(branch=16), FUSIONS, (*UNREAD, hard_swish.PASS, gelu.PASS, layer_norm.PASS)),
    )
}
