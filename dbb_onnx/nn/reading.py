"""Find the tensors that a module's `forward` may compute with, from its source, where a trace sees one path or none.

Nothing of the model's is run. Each expression stands for a list of the things that it may be: modules, their
tensors, functions and other objects. A collection stands for its members. Both sides of every `if` are read.
"""

import ast
import builtins
import inspect
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial, reduce
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from dbb_onnx.nn.readout import DESCRIPTIONS

Things = list[Any]
Definition = ast.FunctionDef | ast.Lambda
COLLECTIONS = (list, tuple, set, nn.Sequential, nn.ModuleList, nn.ParameterList)
MAPPINGS = (dict, nn.ModuleDict, nn.ParameterDict)
PASS_ON = {"next", "iter", "list", "tuple", "dict", "set", "zip", "enumerate", "reversed", "sorted", "chain", "cast"}
ONLY_LOOK = {"len", "isinstance", "hasattr", "type", "id", "zeros_like", "ones_like", "empty_like"}
GIVE_TENSORS = {"parameters", "named_parameters", "get_parameter", "state_dict", "buffers", "named_buffers"}
GIVE_MODULES = {"modules", "named_modules", "get_submodule", "apply"}
GIVE_CHILDREN = {"children", "named_children"}


class Scope(NamedTuple):
    function: Any  # for its closure and its globals
    names: defaultdict[str, Things]
    returned: Things


class Inner(NamedTuple):
    """A lambda, or a function defined inside another."""

    definition: Definition
    scope: Scope


class Reader:
    """`read` gathers the tensors that are computed with. A Conv that has no bias stands in for it."""

    def __init__(self) -> None:
        self.read: set[Tensor | nn.Module] = set()
        self._files: dict[str, dict[int, list[Definition]]] = {}
        self._calls: dict[tuple[Any, ...], Scope] = {}

    def read_module(self, module: nn.Module) -> None:
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            self._call(hook, [[module]], {})
        self._use(self._call(module, [], {}))

    def _use(self, things: Things) -> None:
        self.read.update(each for each in things if isinstance(each, Tensor))

    def _visit(self, node: ast.AST, scope: Scope) -> Things:
        """What an expression may be. A statement is nothing."""
        visit = partial(self._visit, scope=scope)
        match node:
            case ast.Name(id=name):
                return scope.names[name] if name in scope.names else _outer(scope.function, name)
            case ast.Constant(value=str(text)):
                return [text]
            case ast.Attribute(value=owner, attr=name):
                return self._attribute(visit(owner), name)
            case ast.Subscript(value=owner, slice=index):
                visit(index)
                owners = visit(owner)
                members = _joined(_indexed(each, index) for each in owners)
                # A local name or a result may stand for a collection of these owners.
                return members if isinstance(owner, ast.Attribute | ast.Subscript) else [*owners, *members]
            case ast.Call():
                return self._visit_call(node, scope)
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._bind(target, visit(value), scope)
            case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.NamedExpr(target=target, value=value):
                self._bind(target, things := visit(value), scope)
                return things
            case ast.comprehension(target=target, iter=collection, ifs=conditions):
                self._bind(target, _members(visit(collection)), scope)
                self._use(_joined(map(visit, conditions)))
            case ast.For(target=target, iter=collection, body=body, orelse=after):
                self._bind(target, _members(visit(collection)), scope)
                _joined(map(visit, [*body, *body, *after]))  # the second round sees what the first one bound
            case ast.While(test=test, body=body, orelse=after):
                _joined(map(visit, [test, *body, *body, *after]))
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                parts = list(ast.iter_child_nodes(node))
                return _joined(map(visit, [*node.generators, *parts]))
            case ast.Tuple() | ast.List() | ast.Set() | ast.Dict() | ast.IfExp() | ast.BoolOp():
                return _joined(map(visit, ast.iter_child_nodes(node)))
            case ast.Starred(value=collection):
                return _members(visit(collection))
            case ast.Return() | ast.Yield() | ast.YieldFrom():
                scope.returned.extend(_joined(map(visit, ast.iter_child_nodes(node))))
            case ast.Lambda():
                return [Inner(node, scope)]
            case ast.FunctionDef(name=name):
                scope.names[name] = [Inner(node, scope)]
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                _joined(map(visit, ast.iter_child_nodes(node)))
            case _:
                things = _joined(map(visit, ast.iter_child_nodes(node)))
                self._use(_members(things))
                return [each for each in things if not isinstance(each, Tensor | str)]
        return []

    def _bind(self, target: ast.expr, things: Things, scope: Scope) -> None:
        match target:
            case ast.Name(id=name):
                scope.names[name] = _joined([scope.names[name], things])
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for part in parts:
                    self._bind(part, _members(things), scope)
            case ast.Subscript(value=ast.Name() as collection):
                self._use(self._visit(collection, scope))
                self._bind(collection, things, scope)
            case _:  # it writes to the tensor, or keeps it where this cannot follow
                self._use([*things, *self._visit(target, scope)])

    def _attribute(self, owners: Things, name: str) -> Things:
        found: Things = []
        for owner in owners:
            if isinstance(owner, Tensor):
                self._use([] if name in DESCRIPTIONS else [owner])
            elif isinstance(getter := inspect.getattr_static(type(owner), name, None), property):
                found += self._call(getter.fget, [[owner]], {})
            else:
                with suppress(Exception):  # whatever the owner's `__getattr__` raises
                    found.append(getattr(owner, name))
                    if name == "bias" and isinstance(owner, nn.Module) and found[-1] is None:
                        self.read.add(owner)
        return found

    def _visit_call(self, node: ast.Call, scope: Scope) -> Things:
        arguments = [self._visit(each, scope) for each in node.args]
        keywords = {each.arg: self._visit(each.value, scope) for each in node.keywords}
        given = _joined([*arguments, *keywords.values()])
        if any(isinstance(each, ast.Starred) for each in node.args) or None in keywords:
            keywords[None] = _members(given)
        if isinstance(node.func, ast.Attribute):
            name, owners = node.func.attr, self._visit(node.func.value, scope)
            if name in ("values", "items", "get", "pop"):
                return _members(owners)
            if name in ("get_parameter", "get_submodule") and node.args and isinstance(node.args[0], ast.Constant):
                return reduce(self._attribute, str(node.args[0].value).split("."), owners)
            if name in ("append", "extend", "insert") and isinstance(node.func.value, ast.Name):
                self._bind(node.func.value, given, scope)
            callees = self._attribute(owners, name)
        else:
            name, callees = getattr(node.func, "id", ""), self._visit(node.func, scope)
        if name in ONLY_LOOK:
            return []
        if name in PASS_ON:
            return _members(given)
        if name == "super":
            instances = next(iter(scope.names.values()), [])
            kinds = arguments[0] if arguments else _outer(scope.function, "__class__")
            return [super(kind, each) for kind in kinds for each in instances if kind in type(each).__mro__]
        if name == "getattr" and len(arguments) > 1:
            names = [each for each in arguments[1] if isinstance(each, str)]
            if not isinstance(node.args[1], ast.Constant):
                modules = (each for each in arguments[0] if isinstance(each, nn.Module))
                names += [key for each in modules for key in (*each._modules, *each._parameters)]
            return _joined(self._attribute(arguments[0], key) for key in names)
        callees = [each for each in callees if callable(each) or isinstance(each, Inner)]
        return _joined(self._call(callee, arguments, keywords) for callee in callees or [None])

    def _call(self, callee: Any, arguments: list[Things], keywords: Mapping[str | None, Things]) -> Things:
        """What it returns. The keyword `None` holds what `*` and `**` may pass to any parameter."""
        if isinstance(callee, nn.Module):
            callee = callee.forward
        if isinstance(callee, partial):
            bound: dict[str | None, Things] = {key: [each] for key, each in callee.keywords.items()}
            return self._call(callee.func, [*([each] for each in callee.args), *arguments], {**bound, **keywords})
        if isinstance(callee, MethodType):
            return self._call(callee.__func__, [[callee.__self__], *arguments], keywords)
        if isinstance(callee, Inner):
            return self._enter(callee.definition, callee.scope.function, callee.scope.names, arguments, keywords)
        if isinstance(callee, FunctionType) and (definitions := self._source(function := inspect.unwrap(callee))):
            return _joined(self._enter(each, function, {}, arguments, keywords) for each in definitions)
        if isinstance(inspect.getattr_static(type(callee), "__call__", None), FunctionType):
            return self._call(callee.__call__, arguments, keywords)
        return self._call_unread(getattr(callee, "__name__", ""), _joined([*arguments, *keywords.values()]))

    def _call_unread(self, name: str, given: Things) -> Things:
        """PyTorch's own code, or code without a source. It uses its tensors, and calls its functions on the rest."""
        self._use(_members([each for each in given if not isinstance(each, nn.Module)]))
        modules = [each for each in _members(given) if isinstance(each, nn.Module)]
        if name in GIVE_TENSORS:
            return _joined([*each.parameters(), *each.buffers()] for each in modules)
        if name in GIVE_CHILDREN:
            return _joined(each.children() for each in given if isinstance(each, nn.Module))
        if name in GIVE_MODULES:
            modules = _joined(each.modules() for each in modules)
        functions: Things = [each for each in given if isinstance(each, FunctionType | MethodType | Inner | partial)]
        functions += modules if name == "checkpoint" else []
        results = _joined(self._call(each, [], {None: modules}) for each in functions)
        return results if name in ("forward", "_forward_unimplemented") else [*results, *modules]

    def _enter(
        self,
        definition: Definition,
        function: FunctionType,
        outer: Mapping[str, Things],
        arguments: list[Things],
        keywords: Mapping[str | None, Things],
    ) -> Things:
        given = _joined([*arguments, *keywords.values()])
        signature, own = definition.args, dict[str, Things]()
        by_position = dict(zip((*signature.posonlyargs, *signature.args), arguments, strict=False))
        for each in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs):
            own[each.arg] = by_position.get(each) or keywords.get(each.arg) or keywords.get(None, [])
        own |= {each.arg: given for each in (signature.vararg, signature.kwarg) if each}
        names = defaultdict(list, own | {name: things for name, things in outer.items() if name not in own})
        # A call is read once for the same arguments, which also ends a recursion.
        key = (definition, function, *(frozenset(map(_identity, things)) for things in names.values()))
        if key not in self._calls:
            scope = self._calls[key] = Scope(function, names, [])
            if isinstance(definition, ast.Lambda):
                scope.returned.extend(self._visit(definition.body, scope))
            else:
                for statement in definition.body:
                    self._visit(statement, scope)
        return self._calls[key].returned

    def _source(self, function: Any) -> list[Definition]:
        """More than one if lambdas share a line."""
        if not isinstance(function, FunctionType) or _is_library(function):
            return []
        path = function.__code__.co_filename
        if path not in self._files:
            self._files[path] = defaultdict(list)
            with suppress(SyntaxError):
                for node in ast.walk(ast.parse("".join(linecache.getlines(path, function.__globals__)))):
                    if isinstance(node, Definition):
                        first = [*getattr(node, "decorator_list", ()), node][0]
                        self._files[path][first.lineno].append(node)
        return self._files[path].get(function.__code__.co_firstlineno, [])


def has_source(function: Any) -> bool:
    """A function that was typed at the prompt or given to `exec` has none."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return bool(code and linecache.getlines(code.co_filename))


def _is_library(function: FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package in ("torch", "numpy", "dbb_onnx") or package in sys.stdlib_module_names


def _identity(thing: Any) -> Any:
    """A bound method and an inner function are made anew each time that they are met."""
    if isinstance(thing, MethodType):
        return thing.__func__, id(thing.__self__)
    return thing.definition if isinstance(thing, Inner) else id(thing)


def _outer(function: FunctionType, name: str) -> Things:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    with suppress(ValueError):  # an empty cell
        if name in cells:
            return [cells[name].cell_contents]
    return [names[name] for names in (function.__globals__, vars(builtins)) if name in names][:1]


def _members(things: Things) -> Things:
    """Each thing stays as well, since it may stand for a collection that it is a member of."""
    mappings = (each.values() for each in things if isinstance(each, MAPPINGS))
    return _joined([things, *mappings, *filter(_is_collection, things)])


def _is_collection(thing: Any) -> bool:
    return isinstance(thing, COLLECTIONS) and not isinstance(thing, Inner)


def _indexed(thing: Any, index: ast.expr) -> Things:
    if _is_collection(thing) or isinstance(thing, MAPPINGS):
        with suppress(ValueError, TypeError, LookupError):  # the index is not a literal
            return [thing[ast.literal_eval(index)]]
    return _members([thing])


def _joined(groups: Iterable[Iterable[Any]]) -> Things:
    return list({id(thing): thing for group in groups for thing in group}.values())
