"""Find out how a model's `forward` uses its Convs and BatchNorms. The order of attributes does not tell."""

import inspect
import logging
from collections import Counter
from types import CodeType
from typing import NamedTuple

from torch import fx, nn

from dbb_onnx.nn.layers import CONVS, NORMS, has_hooks
from dbb_onnx.nn.reading import Reader, has_source
from dbb_onnx.nn.readout import DESCRIPTIONS
from dbb_onnx.nn.response import copy_of

log = logging.getLogger("dbb_onnx")
WALKS = {"children", "named_children", "modules", "named_modules", "_modules", "get_submodule", "getattr"}


class Uses(NamedTuple):
    """Modules, by name."""

    pairs: set[tuple[str, str]]  # a Conv whose result goes to one BatchNorm and nowhere else, and that BatchNorm
    reached: set[str]  # that a `forward` which cannot be traced may call by itself
    read: set[str]  # whose tensors a `forward` computes with
    frozen: set[str]  # that stay in eval mode when the model is set to train


def uses(model: nn.Module) -> Uses:
    training, evaluating = _uses(model, training=True), _uses(model, training=False)
    return Uses(
        training.pairs & evaluating.pairs,
        training.reached | evaluating.reached,
        training.read | evaluating.read | _read_in_source(model) | _sharing_parameters(model),
        training.frozen,
    )


def _read_in_source(model: nn.Module) -> set[str]:
    reader = Reader()
    for module in model.modules():
        reader.read_module(module)
    return {
        name
        for name, module in model.named_modules()
        if reader.read & {module, *module.parameters(recurse=False), *module.buffers(recurse=False)}
    }


def _sharing_parameters(model: nn.Module) -> set[str]:
    """A weight that is tied to another module's, or kept under a second name, is read there."""
    tensors = {name: list(module.parameters(recurse=False)) for name, module in model.named_modules()}
    owners = Counter(each for own in tensors.values() for each in own)
    return {name for name, own in tensors.items() if any(owners[each] > 1 for each in own)}


class _OneLevel(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _uses(model: nn.Module, training: bool) -> Uses:
    model = copy_of(model)  # tracing runs user code, which may store what it is given
    model.train(training)
    calls: Counter[nn.Module] = Counter()
    found = Uses(set(), set(), set(), {name for name, module in model.named_modules() if not module.training})
    for prefix, parent in model.named_modules():
        if not any(isinstance(module, CONVS) for module in parent.modules()) or not any(parent.children()):
            continue
        try:
            nodes = _OneLevel().trace(parent).nodes
        except Exception as error:  # whatever the user's `forward` makes of a stand-in for a tensor
            log.debug("Could not trace '%s': %s", prefix, error)
            # It may step through the layers of a Sequential by itself.
            calls.update(layer for child in parent.children() if isinstance(child, nn.Sequential) for layer in child)
            words = _words(parent)
            reached = {f"{prefix}.{name}".lstrip(".") for name in _within_reach(parent, words)}
            found.reached.update(reached)
            if words & {"weight", "bias"} and not has_source(parent.forward):
                found.read.update(reached)
            continue
        names = {node: f"{prefix}.{node.target}".lstrip(".") for node in nodes if node.op == "call_module"}
        calls.update(map(model.get_submodule, names.values()))
        for node, name in names.items():
            found.pairs.update((name, names[user]) for user in node.users if len(node.users) == 1 and user in names)
        for node in nodes:
            if node.op == "get_attr" and not all(map(_is_description, node.users)):
                found.read.add(f"{prefix}.{node.target}".lstrip(".").rpartition(".")[0])
    owners = Counter(child for parent in model.modules() for child in parent.children())
    once = {name for name, module in model.named_modules() if calls[module] == owners[module] == 1}
    pairs = {pair for pair in found.pairs if set(pair) <= once and _is_norm(model.get_submodule(pair[1]))}
    return found._replace(pairs=pairs)


def _is_description(node: fx.Node) -> bool:
    return node.target is getattr and node.args[1] in DESCRIPTIONS


def _words(parent: nn.Module) -> set[str]:
    """The names and strings in its `forward`, and in the helpers that it calls."""
    words, pending = set[str](), [getattr(inspect.unwrap(parent.forward), "__code__", None)]
    for code in filter(None, pending):
        new = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))} - words
        words |= new
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
        called = [each for word in new for each in _user_functions(parent, word)]
        pending += [getattr(each, "__code__", None) for each in called]
    return words


def _within_reach(parent: nn.Module, words: set[str]) -> list[str]:
    """The descendants that those words spell out, or could come to by walking or indexing."""
    return [
        name
        for name, _ in parent.named_modules()
        if words & WALKS or not words or all(part.isdigit() or part in words for part in name.split("."))
    ]


def _user_functions(module: nn.Module, name: str) -> list[object]:
    """Its methods of that name, and any function of that name beside its `forward`."""
    methods = [vars(kind).get(name) for kind in type(module).__mro__ if kind not in nn.Module.__mro__]
    return [*methods, getattr(module.forward, "__globals__", {}).get(name)]


def _is_norm(module: nn.Module) -> bool:
    """timm's BatchNormAct2d runs its children, a dropout and an activation, after normalising."""
    names = ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "BatchNormAct2d")
    return isinstance(module, NORMS) and type(module).__name__ in names and not has_hooks(module)
