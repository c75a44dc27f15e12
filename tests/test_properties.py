"""Random graphs. For a long run: pytest tests/test_properties.py --hypothesis-profile thorough"""

import onnx
from helpers import assert_close, ops, run
from hypothesis import example, given
from hypothesis import strategies as st
from random_graphs import any_graph, one_block, spelled_sum

from dbb_onnx import apply_passes, optimize

seeds = st.integers(0, 2**32)
ONLY_ROUNDING = 1e-5
SLACK = 1.25  # these Convs are narrower than a vector, so some multiply-adds are free


def work(model, feed):
    """From the shapes that onnxruntime gives, so that the cost model is not its own judge."""
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    nodes = [node for node in model.graph.node if node.op_type != "Identity"]
    names = list({name for node in nodes for name in (*node.input, *node.output) if name})
    del probe.graph.output[:]
    probe.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    values = dict(zip(names, run(probe, feed) if names else (), strict=True))
    total = 0
    for node in nodes:
        data, result = values[node.input[0]], values[node.output[0]]
        total += 4000 + 16 * (data.size + result.size)
        if node.op_type.startswith("Conv"):
            total += values[node.input[1]][0].size * (result if node.op_type == "Conv" else data).size
    return total


def operations(model):
    counted = (node for node in model.graph.node if node.op_type != "Identity")
    return sum(len(node.input) - 1 if node.op_type == "Sum" else 1 for node in counted)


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
@example(2867854)
@given(seeds)
def test_any_graph_keeps_its_results_and_gets_no_dearer(seed):
    model, feeds = any_graph(seed)
    result = checked(model, feeds)
    # A selection that moves back is made once for each operand.
    assert operations(apply_passes(model, skip=["select-early"])) <= operations(model)
    assert work(result, feeds[0]) <= SLACK * work(model, feeds[0])
    assert ops(result)["Conv"] <= ops(model)["Conv"] + ops(model)["AveragePool"]


@example(2713)
@given(seeds)
def test_a_block_becomes_one_conv(seed):
    assert ops(checked(*one_block(seed))) == {"Conv": 1}


@example(1)
@example(999)
@given(seeds)
def test_a_sum_in_any_spelling_becomes_one_conv(seed):
    found = ops(checked(*spelled_sum(seed)))
    assert found["Conv"] == 1
    assert found.keys() <= {"Conv", "Pad"}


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
