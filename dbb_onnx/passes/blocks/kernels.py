"""The steps that the algebra takes when two filters meet.

Transform III: `conv(conv(x; A); B) = conv(x; B * A)`, where the border allows it.
Transform VI: a small kernel is a large one with zeros round it.
A border term: `conv(pad(t + b)) = conv(pad(t)) + conv(pad(b * ones))`, which reads one channel and so is cheap.
"""

from dbb_onnx.algebra import Move
from dbb_onnx.passes.base import Pass

SEQUENCE = Pass(
    "sequence",
    "Compose Convs that follow one another, such as 1x1 then KxK (transform III)",
    "layers in a row composed",
    transform="III",
    move=Move.COMPOSE,
)
MULTI_SCALE = Pass(
    "multi-scale",
    "Align kernels of different sizes so that they can be joined (transform VI)",
    "kernel sizes aligned",
    transform="VI",
    move=Move.ALIGN,
)
FOLD_FORWARD = Pass(
    "fold-forward",
    "Fold a scale and shift into the Conv or Gemm after it",
    "scale or shift folded into the next layer",
    move=Move.FOLD_FORWARD,
    beyond_blocks=True,
)
BORDER_TERM = Pass(
    "border-term",
    "Merge a branch that pads a biased tensor with zeros, as one Conv plus an exact border term",
    "border written as a term of its own",
    move=Move.BORDER_TERM,
    default=False,
)
