"""A section, or enough of it to judge by, as a model that is quick to time."""

from collections.abc import Hashable
from itertools import accumulate

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from dbb_onnx.algebra import guess, volume
from dbb_onnx.checks.given import Feed
from dbb_onnx.graph import Fact, Graph
from dbb_onnx.graph.excerpt import Excerpt
from dbb_onnx.graph.work import multiply_adds
from dbb_onnx.tune.sections import Section

MOST_CONVS, MOST_WEIGHTS = 4, 1 << 22  # the rest of a section is more of the same
FEWEST_ROWS = 32
VECTOR = 16  # channels


def signature(section: Section) -> Hashable:
    """Equal for sections that would take equally long."""
    return tuple((node.op, repr(node.attributes), *(_shape(tensor.fact) for tensor in node.inputs)) for node in section)


def _shape(fact: Fact) -> Hashable:
    return tuple((guess(dim), isinstance(dim, int)) for dim in fact.shape or ())


def work(section: Section) -> int:
    """Multiply-adds, where output channels that do not fill a vector cost as much as if they did."""
    convs = (node for node in section if node.op == "Conv")
    return sum(multiply_adds(node) * max(1, VECTOR // guess(node.outputs[0].fact.dims[1])) for node in convs)


def miniature(graph: Graph, section: Section, most_work: float) -> tuple[ModelProto, Feed]:
    """With too much work, the batch is cut first and then the height. Sizes that are symbolic stay so."""
    convs = [node for node in section if node.op == "Conv"]
    weights = accumulate((volume(node.inputs[1].fact.dims) for node in convs), initial=0)
    for count, (node, so_far) in enumerate(zip(convs, weights, strict=False)):
        if count == MOST_CONVS or so_far > MOST_WEIGHTS:
            section = section[: section.index(node)]
            section = [each for each in section if each.op != "Concat" or set(each.outputs[0].readers) & set(section)]
            break
    batch, _, height, _ = map(guess, section[0].inputs[0].fact.dims)
    share = most_work / work(section)
    limits = {0: max(1, int(batch * share)), 2: max(FEWEST_ROWS, int(height * batch * share) // 4 * 4)}

    inner = {tensor for node in section for tensor in node.inputs}
    excerpt = Excerpt.of(section, [node.outputs[0] for node in section if node.outputs[0] not in inner])
    # In the model a blocked node reads each result, so here a pool of next to no work does.
    pools = [
        helper.make_node("MaxPool", [name], [f"{name} read"], kernel_shape=[1, 1], strides=[999, 999])
        for name in excerpt.outputs
    ]
    excerpt = excerpt._replace(nodes=excerpt.nodes + pools, outputs=[pool.output[0] for pool in pools])
    stored, feed, random = {}, {}, np.random.default_rng(0)
    for name, fact in excerpt.inputs.items():
        if fact.constant:
            stored[name] = numpy_helper.from_array(fact.value(), name)
            continue
        sizes = enumerate(map(guess, fact.dims), 4 - len(fact.dims))
        shape = [min(size, limits.get(axis, size)) for axis, size in sizes]
        feed[name] = random.random(shape, np.float32).astype(fact.numpy_type)
        dims = (size if isinstance(dim, int) else dim for size, dim in zip(shape, fact.dims, strict=True))
        excerpt.inputs[name] = Fact(fact.dtype, tuple(dims))
    return excerpt.model(graph.context.model.opset_import, stored), feed
