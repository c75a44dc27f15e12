"""Choose where a local alternative pays, and in which variant, by timing its sites alone."""

import logging
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from onnx import ModelProto

from dbb_onnx.checks import timing
from dbb_onnx.explain.census import multiply_adds
from dbb_onnx.graph import Context, Graph
from dbb_onnx.graph.annotation import name_equal_sizes
from dbb_onnx.passes.base import Pass
from dbb_onnx.pipeline.driver import Driver
from dbb_onnx.report.wording import many
from dbb_onnx.runtime import RunError
from dbb_onnx.tune import samples
from dbb_onnx.tune.alternative import Local

LEAST_GAIN = 1.06  # alone, where more of a site stays in cache than will in the model
LEAST_SHARE = 0.005  # of the model's multiply-adds, for a kind of site to be timed
SAMPLE_WORK = 5e8  # multiply-adds of a site's sample, for each second that there is
log = logging.getLogger("dbb_onnx")


def fitted(
    alternative: Local, graph: Graph, stopwatch: timing.Stopwatch, seconds: float, least_saving: float
) -> Pass | None:
    """Sites that are alike are timed once, those with the most work first and longest.

    None if the winners promise to save less than that share of the model's time.
    """
    deadline, alike = perf_counter() + seconds, defaultdict(list)
    for site in alternative.sites(graph):
        alike[samples.signature(site)].append(site)
    total = max(1, sum(map(multiply_adds, graph.nodes)))
    shares = {key: min(1, sum(map(samples.work, sites)) / total) for key, sites in alike.items()}
    winners: dict[Hashable, Any] = {}
    saving = 0.0
    for key in sorted(alike, key=lambda key: -shares[key]):
        if shares[key] < LEAST_SHARE or perf_counter() > deadline:
            break
        log.info("Tuning: %s at %s", alternative.name, alike[key][0][0].label)
        variants, sample = (
            alternative.variants(alike[key][0]),
            samples.sample(graph, alike[key][0], seconds * SAMPLE_WORK),
        )
        models = [sample.model, *(_written(sample, alternative, variant, graph) for variant in variants)]
        try:
            runners = [stopwatch.runner(model, graph.context.storage, [sample.feed]) for model in models]
        except RunError:
            continue
        speedup, variant = max(
            zip(timing.speedups(runners, seconds * max(shares[key], 0.05) / 6), variants, strict=True)
        )
        log.debug("Tuning: %s gives %.2fx alone, in %.0f%% of the work", variant, speedup, 100 * shares[key])
        if speedup >= LEAST_GAIN:
            winners[key] = variant
            saving += shares[key] * (1 - 1 / speedup)
    convs = sum(node.op == "Conv" for key in winners for site in alike[key] for node in site)
    chosen = alternative.as_pass(lambda site: winners.get(samples.signature(site)))
    return replace(chosen, name=f"{alternative.name} for {many(convs, 'Conv')}") if saving > least_saving else None


def _written(sample: samples.Sample, alternative: Local, variant: Any, graph: Graph) -> ModelProto:
    shapes = {name: array.shape for name, array in sample.feed.items()}
    read = partial(
        Graph,
        sample.model.graph,
        Context(sample.model, graph.context.storage, input_shapes=shapes, target=graph.context.target),
    )
    written = Driver(lowerings=[alternative.as_pass(lambda _: variant)]).run(read)
    name_equal_sizes(written, (model := written.to_model()).graph)
    return model
