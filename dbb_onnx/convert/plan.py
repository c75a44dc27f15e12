"""The conversions that come before rewriting, in order, and the models that the result is compared with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx import ModelProto

from dbb_onnx.checks import cuts
from dbb_onnx.checks.given import required_inputs
from dbb_onnx.convert.cut import cut
from dbb_onnx.convert.freeze import frozen, overridable
from dbb_onnx.convert.opset import OLDEST_OPSET, with_opset
from dbb_onnx.convert.shapes import FixedShapes, spelled, with_fixed_shapes
from dbb_onnx.errors import InputError
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import Graph


@dataclass(frozen=True)
class Conversions:
    fix_shapes: FixedShapes = field(default_factory=dict)
    from_tensors: Sequence[str] = ()
    to_tensors: Sequence[str] = ()
    freeze_weights: bool = False
    opset: int | None = None
    dtype: str | None = None
    strip: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in (None, "float16"):
            raise InputError(f"Cannot convert to '{self.dtype}'; the only type to convert to is float16.")


class Reference(NamedTuple):
    model: ModelProto
    handed: Sequence[str] | None = None  # if the result is a part of it: its outputs that are the result's inputs
    note: str = ""  # what the user should know if it is used
    gap: str = ""  # what then goes unchecked


class Prepared:
    """`model` is the one to rewrite. `whole` is the original with only the sizes of its inputs fixed."""

    def __init__(self, original: ModelProto, storage: Storage, wanted: Conversions) -> None:
        self.wanted, self._old_opset = wanted, protos.opset(original)
        is_old = 0 < self._old_opset < OLDEST_OPSET
        if is_old and wanted.opset is None:
            raise InputError(
                f"The model uses opset {self._old_opset}, and the oldest supported is {OLDEST_OPSET}; "
                "convert it with --opset, as in --opset 13."
            )
        starts, ends = list(dict.fromkeys(wanted.from_tensors)), list(dict.fromkeys(wanted.to_tensors))
        self._starts = [name for name in starts if all(name != value.name for value in required_inputs(original))]
        self._late = {name: sizes for name, sizes in wanted.fix_shapes.items() if name in self._starts}
        early = {name: sizes for name, sizes in wanted.fix_shapes.items() if name not in self._late}
        if "" in early and self._starts:
            self._late[""] = early.pop("")
        self.whole = model = with_fixed_shapes(original, early)

        # Cutting first spares the converter what goes anyway, but takes shapes, which are unsure in an old opset.
        if is_old and wanted.opset is not None:
            model = with_opset(model, storage, wanted.opset)
        self._frozen = overridable(model) if wanted.freeze_weights else 0
        model = frozen(model) if self._frozen else model
        self._is_cut = bool(starts or ends)
        if self._is_cut:
            model = cut(Graph.of(model, storage), starts, ends)
        self._part = with_fixed_shapes(model, self._late)
        self.model = self._part if wanted.opset is None else with_opset(self._part, storage, wanted.opset)

    def references(self, given: Sequence[str]) -> Iterator[Reference]:
        """The nearest to the user's file first. `given` are the inputs for which there are sizes or data."""
        if not self._is_cut:
            yield Reference(self.whole)
        else:
            if not self._late and set(given).isdisjoint(self._starts):
                names = [*(value.name for value in self.model.graph.output), *self._starts]
                exposed = cuts.exposing(self.whole, names)
                for at in reversed([at for at, value in enumerate(exposed.graph.output) if value.name not in names]):
                    del exposed.graph.output[at]
                yield Reference(exposed, self._starts)
            if protos.opset(self._part) == self._old_opset:
                yield Reference(self._part, note="the original was run only from cut to cut")
        if protos.opset(self.model) != self._old_opset:
            yield Reference(self.model, gap="the change of opset, as the original does not run")

    def sentences(self, result: ModelProto) -> list[str]:
        sentences = []
        if (opset := protos.opset(self.model)) != self._old_opset:
            inlined = ", with its functions inlined" if len(self.model.functions) < len(self.whole.functions) else ""
            sentences.append(f"Converted from opset {self._old_opset} to {opset}{inlined}.")
        if self.wanted.freeze_weights:
            sentences.append(f"Froze the weights that were also inputs: {self._frozen or 'none'}.")
        if self._is_cut or self.wanted.fix_shapes:
            deeds = ["cut the graph"] * self._is_cut + ["fixed sizes"] * bool(self.wanted.fix_shapes)
            inputs, outputs = spelled(required_inputs(result)) or "nothing", spelled(result.graph.output)
            sentences.append(f"{' and '.join(deeds).capitalize()}: it takes {inputs} and gives {outputs}.")
        return sentences
