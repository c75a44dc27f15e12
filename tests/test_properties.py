"""Random graphs. For a long run: pytest tests/test_properties.py --hypothesis-profile thorough"""

import onnx
from helpers import assert_close, ops, run
from hypothesis import example, given
from hypothesis import strategies as st
from random_graphs import any_graph, one_block

from dbb_onnx import apply_passes, optimize
from dbb_onnx.graph.scope import ModelScope
from dbb_onnx.graph.storage import Storage
from dbb_onnx.graph.view import Graph
from dbb_onnx.linear.graph import LinearGraph
from dbb_onnx.linear.planner import Planner
from dbb_onnx.pipeline import select

seeds = st.integers(0, 2**32)
ONLY_ROUNDING = 1e-5


def cost(model):
    links = LinearGraph(Graph(model.graph, ModelScope(model, Storage())), select(), frozen=())
    return sum(recipe.price.cost for recipe in Planner(links, ()).ledger.recipes.values())


def checked(model, feeds, **options):
    result = apply_passes(model, **options)
    onnx.checker.check_model(result, full_check=True)
    for feed in feeds:
        for expected, actual in zip(run(model, feed), run(result, feed), strict=True):
            if abs(expected).max() < ONLY_ROUNDING:  # the graph took a tensor from itself
                assert abs(actual).max() < ONLY_ROUNDING
            else:
                assert_close([expected], [actual])
    assert apply_passes(result, **options) == result
    return result


@example(1286)
@given(seeds)
def test_any_graph_keeps_its_results_and_gets_no_dearer(seed):
    model, feeds = any_graph(seed)
    result = checked(model, feeds)
    assert cost(result) <= cost(model)
    assert ops(result)["Conv"] <= ops(model)["Conv"] + ops(model)["AveragePool"]


@example(2713)
@given(seeds)
def test_a_block_becomes_one_conv(seed):
    assert ops(checked(*one_block(seed))) == {"Conv": 1}


@example(10341969)
@given(seeds)
def test_border_terms_are_exact_and_verification_raises_no_false_alarm(seed):
    model, feeds = any_graph(seed)
    checked(model, feeds, extra=["border-term"])
    assert not optimize(
        model, extra=["border-term"], inputs=feeds[0], atol=ONLY_ROUNDING / 10
    ).report.verification.faults


@given(seeds)
def test_folds_beyond_blocks_keep_results(seed):
    model, feeds = any_graph(seed, beyond=True)
    assert len(checked(model, feeds).graph.node) <= len(model.graph.node) + ops(model)["Sum"]
    assert not optimize(model, inputs=feeds[0], atol=ONLY_ROUNDING / 10).report.verification.faults
