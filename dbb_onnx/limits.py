"""Bounds on the work that a small file can cause. `docs/limits.md` says what happens past each."""

NESTING = 24  # subgraphs within subgraphs, and functions within functions
INLINED_NODES = 1_000_000  # function calls expanded in one model
FOLDED_ELEMENTS = 1 << 24  # one computed constant, unless an input of its node is as large
TRACED_ELEMENTS = 1 << 27  # one tensor in a run of nodes that may be a ring
VERIFIED_ELEMENTS = 1 << 29  # one tensor that a comparison feeds or computes
VERIFIED_CALL_NODES = 100_000  # that function calls expand to in a model that is compared
