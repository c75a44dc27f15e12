"""Local functions, seen as their bodies so that a block can merge inside one or across several."""

from collections.abc import Callable
from math import inf
from typing import TypeAlias

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, defs

from dbb_onnx import limits
from dbb_onnx.files import protos

Key: TypeAlias = tuple[str, str, str]
DEEPEST_CALL = 100


def _key(node: NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


class Functions:
    def __init__(self, model: ModelProto, fresh_name: Callable[[str], str]) -> None:
        self._fresh_name = fresh_name
        self._opsets = {opset.domain: opset.version for opset in model.opset_import}
        self._all = {(function.domain, function.name, function.overload): function for function in model.functions}
        self._size, self._expandable = _sizer(model, limits.NESTING), dict[Key, bool]()
        self._budget: float = limits.INLINED_NODES

    def __bool__(self) -> bool:
        return bool(self._all)

    def expand(self, call: NodeProto) -> list[NodeProto] | None:
        """The nodes that a call stands for. None for any other node, and for a call that must stay one."""
        if _key(call) not in self._all or (size := self._size(call)) > self._budget or not self._can_expand(_key(call)):
            return None
        self._budget -= size
        return self._body(call)

    def called_from(self, graph: GraphProto) -> set[Key]:
        found: set[Key] = set()
        pending: list[GraphProto | FunctionProto] = [graph]
        while pending:
            new = self._calls(pending.pop()) - found
            found |= new
            pending += [self._all[key] for key in new]
        return found

    def _calls(self, top: GraphProto | FunctionProto) -> set[Key]:
        return {_key(node) for graph in protos.graphs_in(top) for node in graph.node} & self._all.keys()

    def _can_expand(self, key: Key) -> bool:
        """Whether its body, and those of the functions that it calls, can stand in the main graph."""
        if key not in self._expandable:
            function = self._all[key]
            nodes = [node for graph in protos.graphs_in(function) for node in graph.node]
            versions = {opset.domain: opset.version for opset in function.opset_import}
            self._expandable[key] = (
                set(function.input).isdisjoint(function.output)
                and all(self._means_the_same(node, versions.get(node.domain)) for node in nodes)
                and all(map(self._can_expand, self._calls(function)))
            )
        return self._expandable[key]

    def _means_the_same(self, node: NodeProto, version: int | None) -> bool:
        """In the model's opset as in the one that its function imports."""
        own = self._opsets.get(node.domain)
        if own is None or version is None or own == version:
            return own is not None
        try:
            return len({defs.get_schema(node.op_type, each, node.domain).since_version for each in (own, version)}) == 1
        except defs.SchemaError:
            return False

    def _body(self, call: NodeProto) -> list[NodeProto]:
        function, prefix = self._all[_key(call)], call.name or call.op_type
        names = dict.fromkeys(("", *function.input), "") | dict(zip(function.input, call.input, strict=False))
        names |= {formal: actual for formal, actual in zip(function.output, call.output, strict=False) if actual}
        arguments = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}

        def rename(name: str) -> str:
            if name not in names:
                names[name] = self._fresh_name(f"{prefix}/{name}")
            return names[name]

        body = GraphProto(node=protos.renamed(function.node, rename))
        for node in [node for graph in protos.graphs_in(body) for node in graph.node]:
            node.name = node.name and self._fresh_name(f"{prefix}/{node.name}")
            _bind(node, arguments)
        return [inner for node in body.node for inner in (self._body(node) if _key(node) in self._all else [node])]


def _bind(node: NodeProto, arguments: dict[str, AttributeProto]) -> None:
    """Fill in the attributes that refer to the call's."""
    for index, attribute in reversed(list(enumerate(node.attribute))):
        if attribute.ref_attr_name in arguments:
            name = attribute.name
            attribute.CopyFrom(arguments[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[index]


def _sizer(model: ModelProto, deepest: int) -> Callable[[NodeProto], float]:
    """Tells how many nodes a node expands to. That is infinite for calls that nest deeper, as a recursive one does."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    sizes: dict[Key, float] = {}

    def size(node: NodeProto, depth: int = 0) -> float:
        if (key := _key(node)) in functions and key not in sizes:
            sizes[key] = inf
            if depth < deepest:
                inner = (each for graph in protos.graphs_in(functions[key]) for each in graph.node)
                sizes[key] = sum(size(each, depth + 1) for each in inner)
        return sizes.get(key, 1)

    return size


def expanded_size(model: ModelProto) -> float:
    """How many nodes a runtime adds to the model as it expands its function calls."""
    nodes = (node for graph in protos.graphs_in(model.graph) for node in graph.node) if model.functions else ()
    size = _sizer(model, DEEPEST_CALL)
    return sum(size(node) - 1 for node in nodes)
