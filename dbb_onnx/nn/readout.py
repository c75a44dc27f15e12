"""A `weight` or `bias` that is computed on demand, for code that takes a block for a Conv.

Each operation on one is lent a fresh tensor, and what it changes there goes to the module. A result that shares that
tensor's memory is a `Readout` too, so that no write ends in a copy. A use that cannot work this way is refused.
"""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.jit._trace import is_tracing
from torch.utils._pytree import tree_leaves, tree_map_only

from dbb_onnx.nn.refusals import NoParameters, ReadOnlyArray, refusal

ROLES = {"weight", "bias", "running_mean", "running_var"}
# Attributes and methods of a tensor that do not depend on its values.
DESCRIPTIONS = {
    *("dtype", "device", "layout", "shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "element_size"),
    *("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_floating_point", "is_complex", "get_device", "requires_grad"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
AUTOGRAD = {
    *("detach_", "is_leaf", "grad_fn", "grad", "_grad", "retain_grad", "retains_grad", "backward"),
    *("register_hook", "register_post_accumulate_grad_hook"),
}
MEMORY = {"data_ptr", "storage", "untyped_storage", "_typed_storage", "share_memory_", "set_", "__dlpack__"}
ON_A_COPY = {"__deepcopy__", "__reduce_ex__", "__repr__", "__format__", "tolist", "numpy", "__array__"}


class ComputedWeights(nn.Module):
    """A module whose `weight` and `bias` are readouts."""

    def __init__(self) -> None:
        super().__init__()
        self._parameters, self._assignments = NoParameters(), dict.fromkeys(ROLES, 0)

    def _values(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _write(self, role: str, old: Tensor, new: Tensor) -> None:
        raise NotImplementedError

    def _behind(self, role: str) -> list[nn.Parameter]:
        """The layers' biases for the bias, and all their other parameters for the weight."""
        return [each for name, each in self.named_parameters() if name.endswith(".bias") == (role == "bias")]

    def _readout(self, role: str, shape: tuple[int, ...]) -> Tensor:
        if torch.compiler.is_compiling() or is_tracing() or torch._C._are_functorch_transforms_active():  # type: ignore[no-untyped-call]
            return self._values()[role].reshape(shape)  # the TorchScript exporter needs a kernel's shape spelled out
        like = next(chain(self.parameters(), self.buffers()))
        with torch.no_grad():  # torch.fx may ask only for a description
            values = like.new_zeros(shape) if is_fx_symbolic_tracing() else self._values()[role]
        learns = any(parameter.requires_grad for parameter in self._behind(role))
        return Readout.of(Source(self, role, self._assignments[role], is_whole=True, has_gradient=learns), values)

    @torch.no_grad()
    def _assign(self, role: str, value: Tensor | None) -> None:
        old = self._values()[role]
        if value is None or value.shape != old.shape:
            raise refusal(f"`{role}` can be given only a tensor of shape {tuple(old.shape)}")
        if type(value) is Readout and value.source.module is self and value.equal(old):
            return  # the last step of `weight *= 2`
        if type(value) is Readout and value.source.is_whole:
            raise refusal(f"`{role}` cannot be tied to another", "Assign a clone()")
        _write_back(self, role, old, value.to(old.device, copy=True))
        self._assignments[role] += 1

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ROLES or not hasattr(type(self), name):
            return super().__setattr__(name, value)
        self._assign(name, value)
        if type(value) is nn.Parameter and value.requires_grad != getattr(self, name).requires_grad:
            for parameter in self._behind(name):
                parameter.requires_grad_(value.requires_grad)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases pickled a plain dict, and counted no assignments."""
        state = {"_assignments": dict.fromkeys(ROLES, 0)} | state
        super().__setstate__(state | {"_parameters": NoParameters(state["_parameters"])})  # type: ignore[no-untyped-call]


class Source(NamedTuple):
    module: ComputedWeights
    role: str
    assignments: int  # how many the role had had when this was taken
    is_whole: bool  # the attribute itself, and no view of it
    has_gradient: bool  # which flows to the module's parameters


class _ReadoutType(torch._C._TensorMeta):
    def __instancecheck__(cls, instance: Any) -> bool:
        """`torch.testing` compares a Parameter with a tensor only if one is an instance of the other's class."""
        return type(instance) in (cls, nn.Parameter)


class Readout(Tensor, metaclass=_ReadoutType):
    source: Source

    @staticmethod
    def of(source: Source, values: Tensor) -> "Readout":
        """`values` are kept because `other.data = readout` takes a tensor's memory without asking it."""
        readout = Tensor._make_subclass(Readout, values)
        vars(readout).update(source=source, _is_param=source.is_whole)  # the flag makes it pass for a Parameter
        if source.has_gradient:
            # A gradient arrives here only from code that Python does not see, and would go no further.
            with torch._C.DisableTorchFunctionSubclass():
                Tensor.requires_grad_(readout).register_hook(_refuse_gradient)  # type: ignore[no-untyped-call]
        return readout

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            _set_data(self, value)
        elif name == "requires_grad":
            self.requires_grad_(value)
        elif self.source.is_whole and not hasattr(Tensor, name):
            raise refusal(f"it cannot keep the attribute {name!r}")
        else:
            super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> "Readout":
        """Only if that changes nothing."""
        holders = self.source.module._behind(self.source.role) if self.source.is_whole else [self]
        if {each.requires_grad for each in holders} != {requires_grad}:
            raise refusal("`requires_grad` cannot be set alone", "Call requires_grad_ on the whole block or a clone()")
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = func.__self__.__name__
        if name in MEMORY:
            raise refusal(f"it has no memory of its own for `{name}`", "Use its clone()")
        sources = [each.source for each in tree_leaves((args, kwargs)) if type(each) is Readout]
        if name in AUTOGRAD and any(each.is_whole or each.has_gradient for each in sources):
            raise refusal(f"it is no parameter, and has no `{name}`", "Use block.parameters()")
        with torch._C.DisableTorchFunctionSubclass():
            if name in DESCRIPTIONS or name in AUTOGRAD:
                return func(*args, **kwargs or {})
            if name in ON_A_COPY:
                values = _lend(args[0], False).value.clone()
                plain = nn.Parameter(values, args[0].requires_grad) if isinstance(args[0], nn.Parameter) else values
                result = repr(plain) if name == "__repr__" else getattr(plain, name)(*args[1:], **kwargs or {})
                return ReadOnlyArray.of(result) if isinstance(result, np.ndarray) else result
            return _run(func, args, kwargs or {}, torch.is_grad_enabled())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers that skip `__torch_function__`, such as TorchScript and `torch.tensor`."""
        with torch._C.DisableTorchFunctionSubclass():
            return _run(func, args, kwargs or {}, False)


class _Loan(NamedTuple):
    readout: Readout
    original: Tensor  # the whole tensor
    whole: Tensor  # a copy, which the operation may change
    value: Tensor  # the readout's part of that copy


def _lend(readout: Readout, with_gradient: bool) -> _Loan:
    module, role, assignments, _, has_gradient = readout.source
    if is_fx_symbolic_tracing():
        raise refusal("torch.fx cannot trace its values")
    if assignments != module._assignments[role]:  # on a Conv, it would have kept the old values
        raise refusal(f"`{role}` has been assigned since this tensor was taken", "Keep a clone()")
    with torch.set_grad_enabled(with_gradient and has_gradient):
        original = module._values()[role]
        whole = original.clone(memory_format=torch.contiguous_format)
        value = whole.as_strided(readout.shape, readout.stride(), readout.storage_offset())
    return _Loan(readout, original.detach(), whole.detach(), value)


def _run(func: Any, args: Any, kwargs: Any, with_gradient: bool) -> Any:
    loans = {id(each): _lend(each, with_gradient) for each in tree_leaves((args, kwargs)) if type(each) is Readout}
    args, kwargs = tree_map_only(Tensor, lambda x: loans[id(x)].value if id(x) in loans else x, (args, kwargs))
    result = func(*args, **kwargs)
    for readout, original, whole, value in loans.values():
        if (value.shape, value.stride()) != (readout.shape, readout.stride()):
            raise refusal("its shape cannot change in place")
        _write_back(readout.source.module, readout.source.role, original, whole)
    return tree_map_only(Tensor, lambda each: _as_readout(each, list(loans.values())), result)


def _write_back(module: ComputedWeights, role: str, old: Tensor, new: Tensor) -> None:
    if not old.is_meta and not torch.all((new == old) | (new.isnan() & old.isnan())):
        module._write(role, old, new)


def _as_readout(result: Tensor, loans: list[_Loan]) -> Tensor:
    """`result` as it is, unless it shares the memory of a loan."""
    for loan in loans:
        if result is loan.value:
            return loan.readout
        if torch._C._is_alias_of(result, loan.whole):  # type: ignore[attr-defined]
            if result.dtype != loan.whole.dtype:
                raise refusal("it cannot be viewed as another type", "Use its clone()")
            source = loan.readout.source._replace(is_whole=False, has_gradient=result.grad_fn is not None)
            return Readout.of(source, result)
    return result


def _refuse_gradient(gradient: Tensor) -> None:
    raise refusal("TorchScript and autograd.Function cannot pass its gradient on", "Pass its clone()")


def _set_data(readout: Readout, data: Tensor) -> None:
    module, role, _, is_whole, _ = readout.source
    if not is_whole or (data.dtype, data.device) != (readout.dtype, readout.device):
        raise refusal("`data` can take new values, but no new type or memory")
    module._assign(role, data)
    vars(readout)["source"] = readout.source._replace(assignments=module._assignments[role])
