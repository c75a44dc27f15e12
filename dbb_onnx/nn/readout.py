"""A block's `weight` and `bias`: those of its merged Conv, for code that takes the block for a Conv.

Each operation on one is lent a freshly merged tensor, and what it changes there goes to the block.
A result that shares that tensor's memory is a `Readout` too, so that no write ends in a copy.
"""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.jit._trace import is_tracing
from torch.utils._pytree import tree_leaves, tree_map

from dbb_onnx.nn.refusals import ReadOnlyArray, refusal
from dbb_onnx.nn.writing import parameters_behind, shift

# Attributes and methods of a tensor that do not depend on its values.
DESCRIPTIONS = {
    *("dtype", "device", "layout", "shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "element_size"),
    *("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_floating_point", "is_complex", "get_device", "requires_grad"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
AUTOGRAD = {
    *("requires_grad_", "detach_", "is_leaf", "grad_fn", "grad", "_grad", "retain_grad", "retains_grad", "backward"),
    *("register_hook", "register_post_accumulate_grad_hook"),
}
MEMORY = {"data_ptr", "storage", "untyped_storage", "_typed_storage", "share_memory_", "set_", "__dlpack__"}
PLAIN_COPIES = {"__deepcopy__", "__reduce_ex__", "__repr__", "__format__", "tolist"}
_ALIVE: WeakValueDictionary[int, "Readout"] = WeakValueDictionary()  # by `id`


def readout(block: Any, role: str, shape: tuple[int, ...]) -> Tensor:
    """`role` is "weight" or "bias"."""
    if torch.compiler.is_compiling() or is_tracing() or torch._C._are_functorch_transforms_active():  # type: ignore[no-untyped-call]
        return _merged(block, role).reshape(shape)  # the TorchScript exporter needs a kernel's shape spelled out
    with torch.no_grad():  # torch.fx may ask only for a description
        values = next(block.parameters()).new_zeros(shape) if is_fx_symbolic_tracing() else _merged(block, role)
    learns = any(parameter.requires_grad for parameter in parameters_behind(block, role))
    return Readout(Source(block, role, is_whole=True, has_gradient=learns), values)


def assign(block: Any, role: str, value: Tensor | None) -> None:
    """`block.weight = value`, which copies the values."""
    target = getattr(block, role)
    if type(value) is Readout and value.source.is_whole:
        if value.source.follows(block, role):  # the last step of `block.weight *= 2`
            return
        raise refusal(role, "it cannot be tied to another", "Assign a clone()")
    if value is None or value.shape != target.shape:
        raise refusal(role, f"it can be given only a tensor of shape {tuple(target.shape)}")
    _replace(block, role, value, keeps_parameter=False)
    if isinstance(value, nn.Parameter) and value.requires_grad != target.requires_grad:
        for parameter in parameters_behind(block, role):
            parameter.requires_grad_(value.requires_grad)


class Source(NamedTuple):
    block: Any
    role: str
    is_whole: bool  # the attribute itself, and no view of it
    has_gradient: bool  # which flows to the branches
    dtype: torch.dtype | None = None  # of a view that reads the bits as another type
    former: Tensor | None = None  # what the block had, if it has been assigned another tensor since

    def follows(self, block: Any, role: str) -> bool:
        return self.block is block and self.role == role and self.former is None


class _ReadoutType(torch._C._TensorMeta):
    def __instancecheck__(cls, instance: Any) -> bool:
        """`torch.testing` compares a Parameter with a tensor only if one is an instance of the other's class."""
        return type(instance) in (cls, nn.Parameter)


class Readout(Tensor, metaclass=_ReadoutType):
    source: Source

    @staticmethod
    def __new__(cls: Any, source: Source, values: Tensor) -> Any:
        """`values` are kept because `other.data = readout` takes a tensor's memory without asking it."""
        self = Tensor._make_subclass(cls, values)
        vars(self).update(source=source, _is_param=source.is_whole)  # the flag makes it pass for a Parameter
        _ALIVE[id(self)] = self
        if source.has_gradient:
            # A gradient arrives here only from code that Python does not see, and would go no further.
            with torch._C.DisableTorchFunctionSubclass():
                self.requires_grad_().register_hook(_refuse_gradient)
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def __setattr__(self, name: str, value: Any) -> None:
        if self.source.is_whole and not hasattr(Tensor, name):
            raise refusal(self.source.role, f"it cannot keep the attribute {name!r}")
        super().__setattr__(name, value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        method = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if method in ("__get__", "__set__") else method
        readouts = [each for each in tree_leaves((args, kwargs)) if type(each) is Readout]
        with torch._C.DisableTorchFunctionSubclass():
            if not readouts or (name in DESCRIPTIONS and method != "__set__"):
                return func(*args, **kwargs)
            first = readouts[0]
            if name in MEMORY:
                raise refusal(first.source.role, f"it has no memory of its own for `{name}`", "Use its clone()")
            if name in AUTOGRAD or name == "requires_grad":
                return _use_autograd(name, func, readouts, args, kwargs)
            if (name, method) == ("data", "__set__") and first is args[0]:
                return _set_data(*args)
            if name in ("numpy", "__array__"):
                values = _lend(first, False).value.requires_grad_(first.requires_grad and torch.is_grad_enabled())
                return ReadOnlyArray.of(func(values, *args[1:], **kwargs))
            if name in PLAIN_COPIES:
                plain = _plain_copy(first)
                return plain if name == "__deepcopy__" else getattr(plain, name)(*args[1:])
            if torch.is_grad_enabled() and any(map(_learns_by_itself, readouts)):
                # Autograd must see that tensor itself, so its values are lent later, by `__torch_dispatch__`.
                args, kwargs = tree_map(_with_branches_gradient, (args, kwargs))
                return func(*args, **kwargs)
            return _run(func, args, kwargs, torch.is_grad_enabled())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers that skip `__torch_function__`, such as TorchScript and `torch.tensor`."""
        with torch._C.DisableTorchFunctionSubclass():
            return _run(func, args, kwargs or {}, False)


class _Loan(NamedTuple):
    readout: Readout
    original: Tensor  # the whole merged tensor
    whole: Tensor  # a copy, which the operation may change
    value: Tensor  # the readout's part of that copy


def _merged(block: Any, role: str) -> Tensor:
    merged: Tensor = block._merged()[role]
    return merged


def _lend(readout: Readout, with_gradient: bool) -> _Loan:
    source = readout.source
    if is_fx_symbolic_tracing():
        raise refusal(source.role, "torch.fx cannot trace its values")
    with torch.set_grad_enabled(with_gradient and source.has_gradient):
        original = _merged(source.block, source.role) if source.former is None else source.former
        whole = original.clone(memory_format=torch.contiguous_format)
        bits = whole.flatten().view(source.dtype) if source.dtype else whole
        value = bits.as_strided(readout.shape, readout.stride(), readout.storage_offset())
    return _Loan(readout, original.detach(), whole.detach(), value)


def _run(func: Any, args: Any, kwargs: Any, with_gradient: bool) -> Any:
    readouts = {id(each): each for each in tree_leaves((args, kwargs)) if type(each) is Readout}
    loans = {key: _lend(each, with_gradient) for key, each in readouts.items()}
    args, kwargs = tree_map(lambda each: loans[id(each)].value if id(each) in loans else each, (args, kwargs))
    result = func(*args, **kwargs)
    for loan in loans.values():
        _write_back(loan)
    return tree_map(lambda each: _as_readout(each, list(loans.values())), result)


def _write_back(loan: _Loan) -> None:
    source = loan.readout.source
    if (loan.value.shape, loan.value.stride()) != (loan.readout.shape, loan.readout.stride()):
        raise refusal(source.role, "its shape cannot change in place")
    if source.former is None:
        shift(source.block, source.role, loan.original, loan.whole)
    elif not loan.whole.is_meta and not loan.whole.equal(loan.original):
        source.former.copy_(loan.whole)


def _as_readout(result: Any, loans: list[_Loan]) -> Any:
    """`result` as it is, unless it shares the memory of a loan."""
    for loan in loans:
        if result is loan.value:
            return loan.readout
        if isinstance(result, Tensor) and torch._C._is_alias_of(result, loan.whole):  # type: ignore[attr-defined]
            dtype = None if result.dtype == loan.whole.dtype else result.dtype
            source = loan.readout.source._replace(is_whole=False, has_gradient=result.grad_fn is not None, dtype=dtype)
            return Readout(source, result)
    return result


def _learns_by_itself(readout: Readout) -> bool:
    """As `weight.detach().requires_grad_()` does."""
    return readout.requires_grad and not readout.source.has_gradient


def _with_branches_gradient(argument: Any) -> Any:
    return _lend(argument, True).value if type(argument) is Readout and argument.source.has_gradient else argument


def _use_autograd(name: str, func: Any, readouts: list[Readout], args: Any, kwargs: Any) -> Any:
    tied = [each for each in readouts if each.source.is_whole or each.source.has_gradient]
    if not tied:
        return func(*args, **kwargs)
    block, role, is_whole, *_ = tied[0].source
    if name in ("is_leaf", "grad_fn") and not is_whole:
        return func(_lend(tied[0], True).value)
    if name not in ("requires_grad", "requires_grad_", "detach_"):
        raise refusal(role, f"it is no parameter, and has no `{name}`", "Use block.parameters()")
    wanted = name != "detach_" and all([*args[1:], *kwargs.values()])
    if any(parameter.requires_grad != wanted for parameter in parameters_behind(block, role)):
        raise refusal(role, "it cannot be frozen or unfrozen alone", f"Use block.requires_grad_({wanted})")
    return tied[0]


def _refuse_gradient(gradient: Tensor) -> None:
    raise refusal("weight or bias", "TorchScript and autograd.Function cannot pass its gradient on", "Pass its clone()")


def _set_data(readout: Readout, data: Tensor) -> None:
    keeps_form = all(getattr(data, name) == getattr(readout, name) for name in ("shape", "dtype", "device"))
    if not readout.source.is_whole or not keeps_form:
        raise refusal(readout.source.role, "`data` can take new values, but no new shape, type or memory")
    _replace(readout.source.block, readout.source.role, data, keeps_parameter=True)


@torch.no_grad()
def _replace(block: Any, role: str, values: Tensor, keeps_parameter: bool) -> None:
    """As on a Conv, what was taken before keeps the old values, so that it can be put back."""
    old = _merged(block, role)
    new = _lend(values, False).value if type(values) is Readout else values
    shift(block, role, old, new.to(old.device))
    if torch.compiler.is_compiling():
        return
    earlier = [each for each in _ALIVE.values() if each.source.follows(block, role)]
    if any(each is values for each in earlier) and values.is_contiguous():  # the last step of `weight.data *= 2`
        return
    for each in earlier:
        if not (keeps_parameter and each.source.is_whole):
            vars(each)["source"] = each.source._replace(is_whole=False, has_gradient=False, former=old)


def _plain_copy(readout: Readout) -> Tensor:
    values = _lend(readout, False).value.clone()
    return nn.Parameter(values, readout.requires_grad) if isinstance(readout, nn.Parameter) else values
