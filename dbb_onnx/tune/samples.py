"""A site, or enough of it to judge by, as a model that is quick to time."""

from collections.abc import Hashable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from dbb_onnx.algebra import guess, volume
from dbb_onnx.checks.given import Feed
from dbb_onnx.explain.census import multiply_adds
from dbb_onnx.graph import Fact, Graph
from dbb_onnx.graph.excerpt import Excerpt
from dbb_onnx.tune.alternative import Site

MOST_CONVS, MOST_WEIGHTS = 4, 1 << 22  # the rest of a run is more of the same
FEWEST_ROWS = 32
VECTOR = 16  # channels


class Sample(NamedTuple):
    model: ModelProto
    feed: Feed


def signature(site: Site) -> Hashable:
    """Equal for sites that would take equally long."""
    return tuple((node.op, repr(node.attributes), *(_shape(tensor.fact) for tensor in node.inputs)) for node in site)


def _shape(fact: Fact) -> Hashable:
    return tuple((guess(dim), isinstance(dim, int)) for dim in fact.shape or ())


def work(site: Site) -> int:
    """Multiply-adds, where output channels that do not fill a vector cost as much as if they did."""
    convs = (node for node in site if node.op == "Conv")
    return sum(multiply_adds(node) * max(1, VECTOR // guess(node.outputs[0].fact.dims[1])) for node in convs)


def sample(graph: Graph, site: Site, most_work: float) -> Sample:
    """With too much work, the batch is cut first and then the height. Sizes that are symbolic stay so."""
    convs = [node for node in site if node.op == "Conv"]
    weights = accumulate((volume(node.inputs[1].fact.dims) for node in convs), initial=0)
    for count, (node, so_far) in enumerate(zip(convs, weights, strict=False)):
        if count == MOST_CONVS or so_far > MOST_WEIGHTS:
            site = site[: site.index(node)]
            site = [each for each in site if each.op != "Concat" or set(each.outputs[0].readers) & set(site)]
            break
    batch, _, height, _ = map(guess, site[0].inputs[0].fact.dims)
    share = most_work / work(site)
    limits = {0: max(1, int(batch * share)), 2: max(FEWEST_ROWS, int(height * batch * share) // 4 * 4)}

    inner = {tensor for node in site for tensor in node.inputs}
    excerpt = Excerpt.of(site, [node.outputs[0] for node in site if node.outputs[0] not in inner])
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
        shape = [
            min(size, limits.get(axis, size)) for axis, size in enumerate(map(guess, fact.dims), 4 - len(fact.dims))
        ]
        feed[name] = random.random(shape, np.float32).astype(fact.numpy_type)
        dims = (size if isinstance(dim, int) else dim for size, dim in zip(shape, fact.dims, strict=True))
        excerpt.inputs[name] = Fact(fact.dtype, tuple(dims))
    return Sample(excerpt.model(graph.context.model.opset_import, stored), feed)
