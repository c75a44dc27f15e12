"""The options that `apply_passes`, `optimize` and `inspect` share. `docs/api.md` describes them."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import TypedDict

from numpy.typing import ArrayLike

from dbb_onnx.checks.settings import several
from dbb_onnx.convert.plan import Conversions
from dbb_onnx.convert.sizes.fixing import FixedShapes
from dbb_onnx.errors import InputError
from dbb_onnx.graph import InputShapes
from dbb_onnx.passes.custom import UserRewrite, as_pass
from dbb_onnx.pipeline import LOWERINGS, PASSES, SIMPLIFICATIONS
from dbb_onnx.targets import DEFAULT, TARGETS


class Keywords(TypedDict, total=False):
    target: str
    preset: str
    only: Collection[str]
    skip: Collection[str]
    extra: Collection[str]
    keep: Collection[str]
    rewrites: Sequence[UserRewrite]
    input_shapes: InputShapes | None
    fix_shapes: FixedShapes | None
    fix_values: Mapping[str, ArrayLike] | None
    rename: Mapping[str, str] | None
    from_tensors: Collection[str]
    to_tensors: Collection[str]
    slice_outputs: Collection[str]
    freeze_weights: bool
    opset: int | None


class AllKeywords(Keywords, total=False):
    """With those that need a model to be built, as `inspect` does not."""

    dtype: str | None
    keep_float32: Collection[str]
    float16_io: bool
    strip: bool


class Options:
    """Checked before any work is done. `target` has only the lowerings that are to run."""

    def __init__(self, given: AllKeywords, known: Collection[str] = AllKeywords.__optional_keys__) -> None:
        for name in given.keys() - known:
            raise TypeError(f"There is no option named '{name}'.")
        target, preset = given.get("target", DEFAULT), given.get("preset", "all")
        if target not in TARGETS:
            raise InputError(f"There is no target named '{target}'; choose one of {', '.join(TARGETS)}.")
        if preset not in ("all", "blocks"):
            raise InputError(f"There is no preset named '{preset}'; choose all or blocks.")
        only, skip, extra = map(_pass_names, (given.get("only", ()), given.get("skip", ()), given.get("extra", ())))
        own = {each.name: each for each in TARGETS[target].lowerings}
        usual = (each for each in (*SIMPLIFICATIONS, *own.values()) if each.default)
        usual_names = [each.name for each in usual if not (preset == "blocks" and each.beyond_blocks)]
        chosen = {*(only or usual_names), *extra} - set(skip)

        self.passes = [each for each in SIMPLIFICATIONS if each.name in chosen]
        lowerings = [each for name, each in (LOWERINGS | own).items() if name in chosen]
        self.target = TARGETS[target]._replace(lowerings=lowerings)
        self.users = [*map(as_pass, given.get("rewrites", ()))]
        self.all_passes = [*self.users, *self.passes, *lowerings]
        self.keep, self.input_shapes = several(given.get("keep", ())), given.get("input_shapes") or {}
        self.conversions = Conversions(
            fix_shapes=given.get("fix_shapes") or {},
            fix_values=given.get("fix_values") or {},
            from_tensors=tuple(several(given.get("from_tensors", ()))),
            to_tensors=tuple(several(given.get("to_tensors", ()))),
            slice_outputs=tuple(several(given.get("slice_outputs", ()))),
            freeze_weights=given.get("freeze_weights", False),
            opset=given.get("opset"),
            rename=given.get("rename") or {},
            dtype=given.get("dtype"),
            keep_float32=tuple(several(given.get("keep_float32", ()))),
            float16_io=given.get("float16_io", False),
            strip=given.get("strip", False),
        ).checked()


def _pass_names(given: Collection[str]) -> list[str]:
    names = [each.name for each in PASSES]
    for name in (name for name in several(given) if name not in names):
        hint = "".join(f"did you mean '{match}'? " for match in get_close_matches(name, names, 1))
        raise InputError(f"There is no pass named '{name}'; {hint}`dbb-onnx passes` lists them.")
    return several(given)
