"""What a run did, found and checked."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counts:
    """Over a model's graph, its subgraphs and each call of its functions."""

    nodes: int = 0
    convs: int = 0  # Conv and ConvTranspose
    parameters: int = 0  # floating-point numbers stored
    multiply_adds: int = 0  # of Convs and matrix products, at the size analysed
    file_bytes: int | None = None  # with data files; None for the result of a dry run, which is never built
    operators: set[str] = field(default_factory=set)
    operator_counts: dict[str, int] = field(default_factory=dict)  # nodes, by operator
    kernels: set[str] = field(default_factory=set)  # such as "3x3"
    random: set[str] = field(default_factory=set)  # the operators that draw random numbers
    types: set[int] = field(default_factory=set)  # of all tensors, as `onnx.TensorProto` numbers them
    output_types: dict[str, set[int]] = field(default_factory=dict)  # the real types that each is computed in
    fixed_outputs: set[str] = field(default_factory=set)  # that do not depend on the values of the inputs
    largest_tensor: int = 0  # elements, of those that are fed or computed


@dataclass(frozen=True)
class Branch:
    steps: tuple[str, ...]
    share: float  # the norm of its part of the merged kernel, over the sum of all branches' norms


@dataclass(frozen=True)
class Anatomy:
    branches: list[Branch]
    join: str  # the operator where the branches meet; empty if there is only one
    after: tuple[str, ...]  # the steps after that
    magnitudes: list[list[float]]  # the mean absolute weight at each position of the merged kernel


@dataclass(frozen=True)
class Change:
    """One region that was replaced."""

    name: str
    tensor: str
    is_block: bool  # it joined Convs, matrix products, pools or skips, where others only fold or move a node
    passes: tuple[str, ...]
    transforms: tuple[str, ...]  # the paper's numerals
    before: tuple[str, ...]  # a caption for each node
    after: tuple[str, ...]
    added: tuple[str, ...]  # node names
    multiply_adds_saved: int
    anatomy: Anatomy | None


@dataclass(frozen=True)
class DenseBlock:
    sources: list[str]
    targets: list[str]
    weights: list[list[float]]  # for each target, its mean absolute weight on each source that it reads


@dataclass(frozen=True)
class NearMiss:
    node: str
    reason: str
    remedy: str = ""
    detail: str = ""  # what is particular to this node
    op: str = ""


@dataclass(frozen=True)
class TurnedDown:
    """A rewrite that was proposed, and would not have lowered the measure."""

    node: str
    passes: str
    reason: str


@dataclass(frozen=True)
class Mismatch:
    """A tensor that differs. `error` is a share of its range, so it is also the `rtol` that would pass."""

    tensor: str
    provider: str
    error: float
    detail: str
    culprit: str = ""  # who made the rewrite, if this is a region

    def __str__(self) -> str:
        return f"'{self.tensor}' on {self.provider} {self.detail}"


@dataclass
class Comparison:
    """Two whole models on one provider."""

    provider: str
    compared: list[str] = field(default_factory=list)  # outputs
    not_compared: dict[str, str] = field(default_factory=dict)  # outputs, each with the reason
    error: float = 0.0  # the largest from end to end, as a share of an output's range
    mismatches: list[Mismatch] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tolerance: float = 0.0  # the widest that was used, in the unit of `error`
    gaps: list[str] = field(default_factory=list)  # what else should have been compared, and was not


@dataclass
class Verification:
    comparisons: list[Comparison] = field(default_factory=list)
    regions_checked: int = 0
    regions_not_checked: dict[str, str] = field(default_factory=dict)  # by tensor, with the reason
    faults: list[Mismatch] = field(default_factory=list)  # regions that failed and were left as they were

    @property
    def mismatches(self) -> list[Mismatch]:
        return [mismatch for comparison in self.comparisons for mismatch in comparison.mismatches]

    @property
    def error(self) -> float:
        return max((comparison.error for comparison in self.comparisons), default=0.0)

    @property
    def gaps(self) -> list[str]:
        """What stands between this and a complete pass, mismatches aside."""
        gaps = [f"a rewrite was wrong and was not applied: {fault}" for fault in self.faults]
        for comparison in self.comparisons:
            gaps += [
                f"'{name}' was not compared on {comparison.provider}: {why}"
                for name, why in comparison.not_compared.items()
            ]
            gaps += [f"the comparison on {comparison.provider} left out {gap}" for gap in comparison.gaps]
        return gaps + [
            f"the region of '{name}' was not checked: {why}" for name, why in self.regions_not_checked.items()
        ]

    @property
    def ok(self) -> bool:
        """Everything was compared, and agreed."""
        return not self.mismatches and not self.gaps

    def failure(self, strict: bool = True) -> str:
        """One sentence on the first mismatch or, if `strict`, the first gap. Empty if there is none."""
        problems = [*map(str, self.mismatches), *(self.gaps if strict else ())]
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        return f"Verification failed: {problems[0]}{more}." if problems else ""


@dataclass(frozen=True)
class Latency:
    """Of one model, in milliseconds."""

    model: str
    median: float
    lower_quartile: float
    upper_quartile: float
    speedup: float  # over the first model
    runs: int


@dataclass(frozen=True)
class Choice:
    name: str
    speedup: float  # of the whole model, over the choices before it


@dataclass
class Tuning:
    provider: str
    threads: int
    choices: list[Choice] = field(default_factory=list)  # empty if the output is the default one
    speedup: float = 1.0  # over the default output
    notes: list[str] = field(default_factory=list)


@dataclass
class Record:
    model: str = "model"  # its file name
    target: str = ""
    is_dry_run: bool = False
    before: Counts = field(default_factory=Counts)
    after: Counts = field(default_factory=Counts)
    assumed_shapes: dict[str, list[int]] = field(default_factory=dict)  # of the inputs that have symbolic sizes
    changes: list[Change] = field(default_factory=list)
    replacements: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for each removed node
    dense_blocks: list[DenseBlock] = field(default_factory=list)
    tidied: Counter[str] = field(default_factory=Counter)  # edits, by pass
    near_misses: list[NearMiss] = field(default_factory=list)
    turned_down: list[TurnedDown] = field(default_factory=list)
    deeds: dict[str, str] = field(default_factory=dict)  # in words, for each pass and each transform
    tuning: Tuning | None = None
    verification: Verification | None = None
    conversions: list[str] = field(default_factory=list)  # a sentence for each option that converted the model

    @property
    def blocks(self) -> int:
        return sum(change.is_block for change in self.changes)

    @property
    def new_operators(self) -> list[str]:
        return sorted(self.after.operators - self.before.operators)

    @property
    def new_kernels(self) -> list[str]:
        return sorted(self.after.kernels - self.before.kernels)
