"""Find the layers whose tensors a model may read, from its code, since a trace sees one path or none.

`self.a.b.weight` reads that layer, and `self.a[i].weight` or `self.a.parameters()` every layer in `a`. Any other
spelling, such as `layer.weight`, counts for every layer that the module's code, or its ancestors', can name.
"""

import dis
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from operator import attrgetter
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from dbb_onnx.nn.readout import DESCRIPTIONS, ROLES

ALL_TENSORS = {"parameters", "named_parameters", "_parameters", "get_parameter", "state_dict"}
WALKS = {"children", "named_children", "modules", "named_modules", "_modules", "get_submodule", "getattr", *ALL_TENSORS}
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
READ = re.compile(
    rf"""(?:\ (?P<variable>\w+)(?P<path>(?:\.\w+)*?)(?P<index>\ \w*\[\](?:\.\w+)*?)?)?  # where it starts, if known
    \.(?P<tensor>{"|".join(ROLES | ALL_TENSORS)})\b
    (?!\)*\.(?:{"|".join(DESCRIPTIONS)})\b)  # as in weight.dtype, or next(parameters()).device""",
    re.VERBOSE,
)


class Code:
    """The user's functions that a module's `forward` and hooks may call, and the words in them."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.words = module, set[str]()
        seen: dict[tuple[int, int], tuple[Any, Any]] = {}
        starts = (*module.modules(), module.forward, *module._forward_pre_hooks.values())
        found = [(each, module) for each in (*starts, *module._forward_hooks.values())]
        while new := {key: pair for pair in found if (key := (id(pair[0]), id(pair[1]))) not in seen}:
            seen |= new
            self.functions = [pair for pair in seen.values() if type(pair[0]) is FunctionType and _is_users(pair[0])]
            self.words.update(word for each, _ in self.functions for word in re.findall(r"\w+", _text(each.__code__)))
            found = [lead for thing, owner in seen.values() for lead in _leads(thing, owner, self.words)]

    def reads(self) -> Iterator[list[nn.Module] | None]:
        """For each read, the layers that it may mean, or None if its spelling does not tell."""
        for function, owner in self.functions:
            for read in READ.finditer(_text(function.__code__)):
                try:
                    start = ({"self": owner} | _closure(function))[read["variable"]]
                    holder = attrgetter(read["path"][1:])(start) if read["path"] else start
                except Exception:  # a local variable, or whatever a property raises
                    yield None
                    continue
                if read["index"] or read["tensor"] in ALL_TENSORS:
                    yield list(holder.modules()) if isinstance(holder, nn.Module) else None
                elif isinstance(holder, nn.Module) and holder is not owner:  # any layer reads its own
                    yield [holder]


def nameable(module: nn.Module, words: set[str]) -> Iterator[nn.Module]:
    """The descendants that those words spell out, or could come to by walking or indexing."""
    yield module
    for name, child in module.named_children():
        if name in words or words & WALKS or isinstance(module, CONTAINERS):
            yield from nameable(child, words)


def layers_read(model: nn.Module) -> set[nn.Module]:
    codes, read = [Code(module) for module in model.modules()], set[nn.Module]()
    for code in codes:
        reads = list(code.reads())
        read.update(layer for layers in reads for layer in layers or ())
        if None in reads:
            for caller in codes:  # an ancestor may hand it a layer
                if caller.functions and code.module in caller.module.modules():
                    read.update(nameable(caller.module, caller.words | code.words))
    return read


@lru_cache(1024)
def _text(code: CodeType) -> str:
    """Its bytecode, spelled as in ` self.convs i[].weight` or ` f x)`. A function has this even without a source."""
    text = ""
    for step in dis.get_instructions(code):
        text += " " if step.is_jump_target else ""  # what came before is only one of the ways to get here
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR"):
            text += f".{step.argval}"
        elif step.opname == "BINARY_SUBSCR" or step.argrepr == "[]":
            text += "[]"
        elif step.opname.startswith(("CALL", "PRECALL")):
            text += ")"
        elif isinstance(step.argval, CodeType):
            text += _text(step.argval)
        elif step.opcode in dis.hasconst and {"getattr", "attrgetter"} & set(code.co_names):
            text += f" .{step.argval} " if isinstance(step.argval, str) else " "  # it may name an attribute
        elif step.opname != "EXTENDED_ARG":
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            text += "".join(f" {name}" if isinstance(name, str) else " " for name in names).replace(".", " ")
    return text


def _leads(thing: Any, owner: Any, words: set[str]) -> list[tuple[Any, Any]]:
    """What code with those words can reach from `thing`, each with the object that it would know as `self`."""
    if isinstance(thing, MethodType):
        return [(thing.__func__, thing.__self__)]
    if isinstance(thing, FunctionType):
        leads = [*_closure(thing).values(), getattr(thing, "__wrapped__", None)]
        leads += [thing.__globals__[word] for word in words & thing.__globals__.keys() if _is_users(thing)]
    elif isinstance(thing, property | staticmethod | classmethod | partial):
        leads = [getattr(thing, name, None) for name in ("fget", "__func__", "func")]
    elif isinstance(thing, list | tuple | dict):
        leads = list(filter(callable, thing.values() if isinstance(thing, dict) else thing))
    elif isinstance(thing, type | ModuleType):
        leads = [vars(thing)[word] for word in words & vars(thing).keys() if _is_users(thing)]
    else:
        spaces = [getattr(thing, "__dict__", {}), *(vars(kind) for kind in type(thing).__mro__ if _is_users(kind))]
        return [(space[word], thing) for space in spaces for word in (words | {"__call__"}) & space.keys()]
    return [(lead, owner) for lead in leads]


def _closure(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            variables[name] = cell.cell_contents
    return variables


def _is_users(thing: FunctionType | type | ModuleType) -> bool:
    home = thing.__name__ if isinstance(thing, ModuleType) else str(thing.__module__)
    package = home.partition(".")[0]
    return package not in ("torch", "numpy", "dbb_onnx") and package not in sys.stdlib_module_names
