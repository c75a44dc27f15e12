"""Odd and invalid models may be left alone or turned down with an InputError, but never crash a pass."""

import random
from contextlib import suppress

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from helpers import ROOT, operators, parse
from onnx import AttributeProto, helper, numpy_helper

from dbb_onnx import InputError, apply_passes, inspect, optimize

ODD = (0, 1, -1, 2, -2, 3, -4, 5, -9)


def odd_list(values, draw):
    changed = [draw.choice(ODD) if draw.random() < 0.4 else value for value in values]
    return draw.choice([changed, changed, [], values[1:], values + values[:1], values[::-1]])


def odd_attribute(model, draw):
    node = draw.choice(model.graph.node)
    name, known = draw.choice(sorted(onnx.defs.get_schema(node.op_type, 17).attributes.items()))
    old = next((each for each in node.attribute if each.name == name), None)
    if old is not None:
        node.attribute.remove(old)
    if int(known.type) == AttributeProto.INTS:
        values = odd_list([1, 1] if old is None else list(old.ints), draw)
        node.attribute.add(name=name, type=AttributeProto.INTS, ints=values)
    elif int(known.type) == AttributeProto.INT:
        node.attribute.append(helper.make_attribute(name, draw.choice(ODD)))
    elif int(known.type) == AttributeProto.STRING:
        node.attribute.append(helper.make_attribute(name, draw.choice([b"", b"\xff", b"SAME_UPPER", b"VALID"])))


def odd_constant(model, draw):
    constants = [each.t for node in model.graph.node for each in node.attribute if each.HasField("t")]
    tensor = draw.choice([*model.graph.initializer, *constants])
    old = numpy_helper.to_array(tensor)
    if old.dtype.kind == "i" and draw.random() < 0.7:
        new = np.array(odd_list(old.ravel().tolist(), draw), old.dtype)
    elif draw.random() < 0.2:
        new = old.astype(draw.choice([np.int64, np.float32, np.float16, bool]))
    else:
        new = np.resize(old, [abs(size) for size in odd_list(list(old.shape), draw)])
    tensor.CopyFrom(numpy_helper.from_array(new, tensor.name))


def odd_input(model, draw):
    tensor = draw.choice(model.graph.input).type.tensor_type
    dims = odd_list([dim.dim_value or -1 for dim in tensor.shape.dim], draw)
    shape = draw.choice([None, *[[None if dim < 0 else dim for dim in dims]] * 3])
    tensor.CopyFrom(helper.make_tensor_type_proto(tensor.elem_type, shape).tensor_type)


def odd_wiring(model, draw):
    node = draw.choice(model.graph.node)
    names = draw.choice([node.input, node.input, node.output])
    others = [value.name for value in (*model.graph.input, *model.graph.initializer)]
    new = draw.choice(["", draw.choice(others) if names is node.input else "spare"])
    index = draw.randint(0, len(names))
    names[index : index + 1] = draw.choice([[new], [new], []])


def odd_opset(model, draw):
    model.opset_import[0].version = draw.choice([7, 9, 10, 11, 12, 13, 18, 19, 22])


def odd_name(model, draw):
    node = draw.choice(model.graph.node)
    node.name = "a name"
    name = draw.choice([node.name, node.op_type, *node.output, *(each.name for each in node.attribute)]).encode()
    size = bytes([len(name)])
    with suppress(DecodeError):
        model.CopyFrom(onnx.load_from_string(model.SerializeToString().replace(size + name, size + b"\xff" + name[1:])))


def mutant(texts, seed):
    draw = random.Random(seed)
    model = parse(draw.choice(texts))
    changes = [odd_attribute, odd_constant] * 3 + [odd_input, odd_wiring] * 2 + [odd_opset]
    for change in [*draw.choices(changes, k=draw.randint(1, 2)), *[odd_name] * (seed % 12 == 0)]:
        with suppress(IndexError, onnx.defs.SchemaError):  # there is nothing of that kind to change
            change(model, draw)
    return model


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        return False
    # The checker misses a gap among variadic operands.
    return not any("" in node.input for node in model.graph.node if node.op_type in ("Concat", "Max", "Min", "Sum"))


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("start", range(0, 600, 200))
def test_mutants_keep_their_outputs_or_are_turned_down(start):
    texts = [path.read_text() for path in sorted((ROOT / "tests" / "cases").rglob("*.onnxtxt"))]
    texts = [text for text in texts if parse(text).ByteSize() < 60_000]
    for seed in range(start, start + 200):
        model = mutant(texts, seed)
        try:
            result, _ = optimize(model, verify=False, explain=True)
        except InputError:
            assert not is_valid(model), seed
        else:
            assert list(result.graph.output) == list(model.graph.output), seed


def after_a_conv(body):
    return parse(f"""g (float[1,4,6,6] x, float[4,4,1,1] w_a, float[4] p_four, float[3] p_three) => (y)
      <int64[1] one = {{1}}, int64[1] zero = {{0}}, int64[1] nine = {{9}}, int64[2] pair = {{1, 2}}, int64 lone = {{2}},
       int64[5] apart = {{1, 2, 2, 6, 6}}, int64[4] whole = {{1, 4, 6, 6}}> {{ a = Conv(x, w_a) {body} }}""")


@pytest.mark.parametrize(
    "body",
    [
        "y = BatchNormalization(a, p_four, p_four, p_three, p_four)",
        "y = BatchNormalization(a, p_three, p_three, p_three, p_three)",
        "y = Add(a, p_three)",
        "y = Slice(a, zero, one, nine)",
        "y = Slice(a, zero, one, one, zero)",
        "y = Slice(a, zero, pair)",
        "y = Slice(a, lone, lone)",
        "y = Pad(a, pair)",
        "t = ConstantOfShape(lone) y = Add(a, t)",
        "y = Reshape(a, p_four)",
        'y = Resize(a, "", "")',
        "t = Cast<to=0>(one) y = Add(a, t)",
        "y = ReduceMean<axes=[2,3], keepdims=-1>(a)",
        "s = Reshape(a, apart) t = Transpose<perm=[0,2,0,3,4]>(s) y = Reshape(t, whole)",
    ],
)
def test_an_invalid_node_is_left_alone_and_named(body):
    model = after_a_conv(body)
    assert operators(apply_passes(model)) == operators(model)
    assert any("not valid ONNX" in miss.reason for miss in inspect(model).near_misses)


def test_a_gap_among_variadic_operands_is_turned_down():
    with pytest.raises(InputError, match="too few or too many operands"):  # onnxruntime would segfault
        optimize(after_a_conv('y = Sum(a, "", a)'))


def test_a_node_name_need_not_be_utf8():
    model = after_a_conv("t = Tanh(a) y = Softmax(t)")
    model.graph.node[1].name = "?odd"
    model = onnx.load_from_string(model.SerializeToString().replace(b"?odd", b"\xffodd"))
    assert operators(apply_passes(model)) == ["Conv", "Tanh", "Softmax"]
