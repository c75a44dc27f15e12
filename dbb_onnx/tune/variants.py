"""Choose where a local alternative pays, and in which variant, by timing its sections alone."""

import logging
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from time import perf_counter
from typing import Any

from onnx import ModelProto

from dbb_onnx.checks import timing
from dbb_onnx.checks.given import Feed
from dbb_onnx.graph import Context, Graph
from dbb_onnx.graph.annotation import name_equal_sizes
from dbb_onnx.graph.work import multiply_adds
from dbb_onnx.passes.base import Pass
from dbb_onnx.pipeline.driver import Driver
from dbb_onnx.report.wording import many
from dbb_onnx.runtime import RunError
from dbb_onnx.tune.miniatures import miniature, signature, work
from dbb_onnx.tune.sections import Local

LEAST_GAIN = 1.06  # alone, where more of a section stays in cache than will in the model
LEAST_SHARE = 0.005  # of the model's multiply-adds, for a kind of section to be timed
MINIATURE_WORK = 5e8  # multiply-adds of a section's miniature, for each second that there is
log = logging.getLogger("dbb_onnx")


def where_it_pays(
    alternative: Local, graph: Graph, stopwatch: timing.Stopwatch, seconds: float, least_saving: float
) -> Pass | None:
    """Sections that are alike are timed once, those with the most work first and longest.

    None if the winners promise to save less than that share of the model's time.
    """
    deadline, alike = perf_counter() + seconds, defaultdict(list)
    for section in alternative.sections(graph):
        alike[signature(section)].append(section)
    total = max(1, sum(map(multiply_adds, graph.nodes)))
    shares = {key: min(1, sum(map(work, sections)) / total) for key, sections in alike.items()}
    winners: dict[Hashable, Any] = {}
    saving = 0.0
    for key in sorted(alike, key=lambda key: -shares[key]):
        if shares[key] < LEAST_SHARE or perf_counter() > deadline:
            break
        section = alike[key][0]
        log.info("Tuning: %s at %s", alternative.name, section[0].label)
        variants, (small, feed) = alternative.variants(section), miniature(graph, section, seconds * MINIATURE_WORK)
        models = [small, *(_written(small, feed, alternative, variant, graph.context) for variant in variants)]
        try:
            runners = [stopwatch.runner(model, graph.context.storage, [feed]) for model in models]
        except RunError:
            continue
        speedups = timing.speedups(runners, seconds * max(shares[key], 0.05) / 6)
        speedup, variant = max(zip(speedups, variants, strict=True))
        log.debug("Tuning: %s gives %.2fx alone, in %.0f%% of the work", variant, speedup, 100 * shares[key])
        if speedup >= LEAST_GAIN:
            winners[key] = variant
            saving += shares[key] * (1 - 1 / speedup)
    convs = sum(node.op == "Conv" for key in winners for section in alike[key] for node in section)
    chosen = alternative.as_pass(lambda section: winners.get(signature(section)))
    return replace(chosen, name=f"{alternative.name} for {many(convs, 'Conv')}") if saving > least_saving else None


def _written(small: ModelProto, feed: Feed, alternative: Local, variant: Any, whole: Context) -> ModelProto:
    shapes = {name: array.shape for name, array in feed.items()}
    context = Context(small, whole.storage, input_shapes=shapes, target=whole.target)
    written = Driver(lowerings=[alternative.as_pass(lambda _: variant)]).run(lambda: Graph(small.graph, context))
    name_equal_sizes(written, (model := written.to_model()).graph)
    return model
