"""The conversions that come before rewriting, in order, and the models that the result is compared with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from numpy.typing import ArrayLike
from onnx import ModelProto, TensorProto

from dbb_onnx.checks import cuts
from dbb_onnx.checks.given import Feed, required_inputs
from dbb_onnx.checks.portable import as_float32
from dbb_onnx.checks.settings import Settings
from dbb_onnx.convert.cut import cut
from dbb_onnx.convert.freeze import frozen, overridable
from dbb_onnx.convert.interface import check_new_names, checked_values, with_values
from dbb_onnx.convert.opsets.raising import OLDEST_OPSET, check_opset, raised
from dbb_onnx.convert.sizes import fixing
from dbb_onnx.convert.slices import with_sliced_outputs
from dbb_onnx.errors import InputError, Refusal
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import Context, Graph
from dbb_onnx.graph.flat import flattened

DTYPES = {"float16": "float16", "fp16": "float16", "float32": "float32", "fp32": "float32"}


class Conversions(NamedTuple):
    fix_shapes: fixing.FixedShapes = MappingProxyType({})
    fix_values: Mapping[str, ArrayLike] = MappingProxyType({})
    from_tensors: Sequence[str] = ()
    to_tensors: Sequence[str] = ()
    slice_outputs: Sequence[str] = ()
    freeze_weights: bool = False
    opset: int | None = None
    rename: Mapping[str, str] = MappingProxyType({})
    dtype: str | None = None
    keep_float32: Sequence[str] = ()
    float16_io: bool = False
    strip: bool = False

    def checked(self) -> "Conversions":
        if self.dtype is not None and self.dtype not in DTYPES:
            raise InputError(f"Cannot convert to '{self.dtype}'; choose float16 or float32.")
        dtype = self.dtype and DTYPES[self.dtype]
        if (self.keep_float32 or self.float16_io) and dtype != "float16":
            raise InputError("--keep-float32 and --float16-io are for --dtype float16; add that, or drop them.")
        if self.opset is not None:
            check_opset(self.opset)
        return self._replace(dtype=dtype)


class Reference(NamedTuple):
    model: ModelProto
    handed: Sequence[str] | None = None  # if the result has other inputs: those that are outputs of this model
    note: str = ""  # what the user should know if it is used
    gap: str = ""  # what then goes unchecked


class Prepared:
    """`model` is the one to rewrite. `whole` is the original with only the sizes of its inputs changed.

    `merged` merges a model's blocks and decides its Ifs. Hand-built borders hold sizes that nothing could follow.
    """

    def __init__(
        self,
        original: ModelProto,
        storage: Storage,
        wanted: Conversions,
        settings: Settings,
        merged: Callable[[ModelProto], ModelProto],
    ) -> None:
        self.wanted, self._storage, self._settings, self._merged = wanted, storage, settings, merged
        self.notes: list[str] = []
        self.gaps: list[str] = []
        self.has_zeros = False  # a declared size of 0 means just that, and not that it is unknown
        self.old_opset, opset = protos.opset(original), wanted.opset or 0
        if 0 < self.old_opset < OLDEST_OPSET and not opset:
            raise InputError(
                f"The model uses opset {self.old_opset}, and the oldest supported is {OLDEST_OPSET}; "
                "convert it with --opset, as in --opset 13."
            )
        starts, ends = list(dict.fromkeys(wanted.from_tensors)), list(dict.fromkeys(wanted.to_tensors))
        self._starts = [name for name in starts if all(name != value.name for value in required_inputs(original))]
        self._late = {name: sizes for name, sizes in wanted.fix_shapes.items() if name in self._starts}
        early = {name: sizes for name, sizes in wanted.fix_shapes.items() if name not in self._late}
        if "" in early and self._starts:
            self._late[""] = early.pop("")
        # Fixed sizes are followed only through what is left of the graph.
        is_smaller = (ends or wanted.fix_values) and not self._starts
        if is_smaller and fixing.changed_sizes(original, fixing.wishes_for(original, early)):
            self._late, early = early, {}
        # Shapes are unsure in an old opset. Otherwise, cutting first spares the converter what goes anyway.
        is_old = self.old_opset < OLDEST_OPSET
        self.whole = self._resized(raised(original, storage, opset) if is_old and early else original, early)
        self.values: Feed = checked_values(self.whole, wanted.fix_values)
        model = with_values(raised(self.whole, storage, opset) if is_old else self.whole, self.values)
        self._frozen = overridable(model) if wanted.freeze_weights else 0
        model = frozen(model) if self._frozen else model
        self._is_cut = bool(starts or ends)
        if self._is_cut:
            model = cut(Graph.of(model, storage), starts, ends)
        self._part = self._resized(model, self._late)
        self.model = self._sliced(raised(self._in_float32(self._part), storage, opset))
        check_new_names(self.model, wanted.rename)

    def _resized(self, model: ModelProto, shapes: fixing.FixedShapes) -> ModelProto:
        if not shapes:
            return model
        wishes = fixing.wishes_for(model, shapes)
        self.has_zeros |= 0 in wishes.values()
        if changed := fixing.changed_sizes(model, wishes):
            model = self._freed(model, changed)
        result = fixing.with_sizes(model, wishes)
        after = Graph(result.graph, Context(result, self._storage, has_zeros=self.has_zeros))
        fixing.check_fits(Graph.of(model, self._storage), after)
        return result

    def _freed(self, model: ModelProto, changed: fixing.Wishes) -> ModelProto:
        """It is checked even where nothing else is, as following a size is no proof."""
        from dbb_onnx.convert.sizes.following import batch_axes, freed
        from dbb_onnx.convert.sizes.rows import check_rows

        source = self._merged(model) if any(node.op_type in ("ScatterND", "If") for node in model.graph.node) else model
        *others, last = batch_axes(model, changed)
        for axes in (*others, last):
            try:
                free = freed(source, self._storage, changed, axes)
                check_rows(model, free, self._storage, axes, self._settings)
                self.notes += ["the new batch was compared with the original row by row"] if axes else []
                if len(changed) > len(axes):
                    self.notes.append(
                        "the original runs only at its old sizes, where it agrees with the graph that was freed"
                    )
                break
            except Refusal as refusal:
                self.gaps.append(f"the change of sizes, as {refusal.reason}")
                break
            except InputError:
                if axes is last:
                    raise
        return free

    def _in_float32(self, model: ModelProto) -> ModelProto:
        """float64 in a model that takes none is there for its precision."""
        if self.wanted.dtype != "float32":
            return model
        taken = {value.type.tensor_type.elem_type for value in model.graph.input} & {TensorProto.DOUBLE}
        return as_float32(
            flattened(model, self._storage), self._storage, {TensorProto.FLOAT16, TensorProto.BFLOAT16, *taken}
        )

    def _sliced(self, model: ModelProto) -> ModelProto:
        return with_sliced_outputs(model, self._storage, self.wanted.slice_outputs)

    def references(self, given: Sequence[str]) -> Iterator[Reference]:
        """The nearest to the user's file first. `given` are the inputs for which there are sizes or data."""
        unchecked = "the change of opset, as the original does not run"
        is_raised_already = protos.opset(self.whole) != self.old_opset
        if not (self._is_cut or self._late):
            yield Reference(self._sliced(self.whole), () if self.values else None, gap=unchecked * is_raised_already)
        else:
            if not self._late and set(given).isdisjoint(self._starts):
                names = [*(value.name for value in self.model.graph.output), *self._starts]
                exposed = cuts.exposing(self.whole, names)
                for at in reversed([at for at, value in enumerate(exposed.graph.output) if value.name not in names]):
                    del exposed.graph.output[at]
                yield Reference(self._sliced(exposed), self._starts, gap=unchecked * is_raised_already)
            if protos.opset(self._part) == self.old_opset:
                yield Reference(
                    self._sliced(self._part), note="the original was run only from cut to cut" * self._is_cut
                )
        if protos.opset(self.model) != self.old_opset:
            yield Reference(self.model, gap=unchecked)

    def sentences(self, result: ModelProto) -> list[str]:
        sentences, wanted = [], self.wanted
        if (opset := protos.opset(result)) != self.old_opset:
            inlined = ", with its functions inlined" if len(result.functions) < len(self.whole.functions) else ""
            sentences.append(f"Converted from opset {self.old_opset} to {opset}{inlined}.")
        if wanted.freeze_weights:
            sentences.append(f"Froze the weights that were also inputs: {self._frozen or 'none'}.")
        if wanted.dtype == "float32":
            sentences.append("Converted to float32, with its inputs and outputs.")
        deeds = {"cut the graph": self._is_cut, "fixed sizes": wanted.fix_shapes, "fixed values": self.values}
        if done := " and ".join(deed for deed, is_done in deeds.items() if is_done):
            inputs, outputs = fixing.spelled(required_inputs(result)), fixing.spelled(result.graph.output)
            sentences.append(f"{done.capitalize()}: it takes {inputs or 'nothing'} and gives {outputs}.")
        if wanted.slice_outputs:
            sentences.append(f"Kept only {' and '.join(wanted.slice_outputs)}.")
        if wanted.rename:
            sentences.append(f"Renamed {', '.join(f'{old!r} to {new!r}' for old, new in wanted.rename.items())}.")
        return sentences
