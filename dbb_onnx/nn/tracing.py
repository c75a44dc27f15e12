"""Find out how a model's `forward` uses its Convs and BatchNorms. The order of attributes does not tell."""

import logging
from collections import Counter
from typing import NamedTuple

from torch import fx, nn

from dbb_onnx.nn.layers import CONVS, NORMS, has_hooks
from dbb_onnx.nn.reading import Code, layers_read, nameable
from dbb_onnx.nn.readout import DESCRIPTIONS
from dbb_onnx.nn.response import copy_of

log = logging.getLogger("dbb_onnx")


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
        training.read | evaluating.read | _read_in_code(model),
        training.frozen,
    )


def _read_in_code(model: nn.Module) -> set[str]:
    """A weight that is tied to another module's is read there."""
    owners = Counter(each for module in model.modules() for each in module.parameters(recurse=False))
    tied = {module for module in model.modules() if any(owners[each] > 1 for each in module.parameters(recurse=False))}
    read = tied | layers_read(model)
    return {name for name, module in model.named_modules() if module in read}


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
            words = Code(parent).words
            reached = set(nameable(parent, words) if words else parent.modules())
            found.reached.update(name for name, module in model.named_modules() if module in reached)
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


def _is_norm(module: nn.Module) -> bool:
    """timm's BatchNormAct2d runs its children, a dropout and an activation, after normalising."""
    names = ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "BatchNormAct2d")
    return isinstance(module, NORMS) and type(module).__name__ in names and not has_hooks(module)
