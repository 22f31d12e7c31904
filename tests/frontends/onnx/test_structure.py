"""How a model is put together, and what is said of one that is put together wrongly."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_text import floats, parse

import tensorsmith as ts
from tensorsmith.common import errors
from tensorsmith.frontends.onnx.node import CONVERTERS

WITH_DEFAULT = """
g (float[2] w, float[2] x) => (y) <float[2] w = {1, 2}, float two = {2}> {
    scaled = Mul (w, two)
    y = Add (x, scaled)
}"""


def test_an_initializer_that_is_an_input_is_its_default():
    module, x = ts.compile(parse(WITH_DEFAULT)), np.float32([1, 1])
    assert module.run({"x": x})["y"].tolist() == [3, 5]
    assert module.run({"x": x, "w": np.float32([10, 20])})["y"].tolist() == [21, 41]


def test_before_ir_version_4_such_an_input_is_a_constant():
    module = ts.compile(parse(WITH_DEFAULT, opset=8, ir_version=3))
    assert [x.name for x in module.functions["main"].inputs] == ["x"]


def test_a_default_that_decides_an_axis_is_a_constant():
    text = "g (float[2] x, int64[1] axes) => (y) <int64[1] axes = {1}> { y = Unsqueeze (x, axes) }"
    assert ts.compile(parse(text))(floats(2)).shape == (2, 1)


def test_names_are_kept_whatever_they_hold():
    names = ["a:0", "a/0", "a.0", "a_0", "0"]
    graph = helper.make_graph(
        [helper.make_node("Sum", [*names, "w-1"], ["out:0"])],
        "names",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in names],
        [onnx.ValueInfoProto(name="out:0")],
        [numpy_helper.from_array(np.float32([0.5]), "w-1")],
    )
    imports = [helper.make_opsetid("", 19), helper.make_opsetid("com.example.unused", 3)]
    module = ts.compile(helper.make_model(graph, opset_imports=imports))
    feed = {name: np.float32([10**at]) for at, name in enumerate(names)}
    assert module.run(feed)["out:0"].tolist() == [11111.5]


def test_nodes_may_come_in_any_order_and_outputs_may_be_inputs_or_constants():
    text = """g (float[2] x) => (y, x, k, same) <float k = {3}> {
        y = Add (z, k)  same = Add (z, k)  z = Neg (x)
    }"""
    results = ts.compile(parse(text))(floats(2))
    assert [x.tolist() for x in results] == [[3, 2], [0, 1], 3, [3, 2]]


def nested_branches(depth):
    inner = "y = Neg (x)"
    for _ in range(depth):
        inner = f"""y = If (c) <then_branch = a () => (y) {{ {inner} }},
                                else_branch = b () => (x) {{}}>"""
    return inner


RECURSIVE = '<domain: "local", opset_import: ["": 19, "local": 1]> f (x) => (y) { y = local.f (x) }'


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ("y = Add (x, z)  z = Neg (y)", errors.ModelError, "Add 'y': .*cycle"),
        ("y = Add (x, ghost)", errors.ModelError, "Add 'y': nothing defines the tensor 'ghost'"),
        ("z = Neg (x)", errors.ModelError, "nothing defines the tensor 'y'"),
        ("y = Neg (x)  y = Abs (x)", errors.ModelError, "Abs 'y': .*defined twice"),
        ("z = Transpose (x)  y = Add (x, z)", errors.ShapeError, r"'y'.*\(2, 3\) with \(3, 2\)"),
        ("y = Add (x)", errors.ModelError, "Add 'y': it has 1 input"),
        ("y = Concat <axis = 0.5> (x, x)", errors.ModelError, "'axis' must be of type int"),
        ("y = Concat (x, x)", errors.ModelError, "'axis' is missing"),
        ("y = Gather (x, x)", errors.ArgumentTypeError, "'y'.*indices must be integers"),
        (
            "z = Fancy (x)  y = local.Odd (z)",
            errors.UnsupportedError,
            r"Fancy \(at 'z'\), local.Odd",
        ),
        (
            'y = Loop ("", "", x) <body = b (i, go, v) => (go, v) {}>',
            errors.ModelError,
            "never ends",
        ),
        (
            "y = If (c) <then_branch = a () => (x) {}, else_branch = b () => (c) {}>",
            errors.UnsupportedError,
            "If 'y': .*different ranks.*input 'c'.*constants=",
        ),
        ("y = local.f (x)", errors.UnsupportedError, "nested more than"),
        (nested_branches(25), errors.UnsupportedError, "nested more than 24"),
        (
            f"s = Constant <value_ints = {[1] * 33}> ()  y = ConstantOfShape (s)",
            errors.UnsupportedError,
            "33 axes, and the limit is 32",
        ),
        (
            f"s = Constant <value_ints = {[2**40] * 2}> ()  y = ConstantOfShape (s)",
            errors.ShapeError,
            "too large",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_invalid_graph_is_refused_with_its_cause(nodes, error, message):
    with pytest.raises(error, match=message):
        ts.compile(parse(f"g (float[2, 3] x, bool c) => (y) {{ {nodes} }} {RECURSIVE}"))


def test_a_huge_constant_is_not_folded():
    text = """g (int64[2] at) => (y) <int64[2] shape = {1000000, 1000000}> {
        huge = ConstantOfShape <value = float[1] {2}> (shape)
        y = Shape (huge)
    }"""
    assert ts.compile(parse(text))(np.int64([0, 0])).tolist() == [10**6, 10**6]
    text = """g () => (y) <int64[2] shape = {3000, 3000}> {
        large = ConstantOfShape <value = float[1] {2}> (shape)
        y = ReduceMax <keepdims = 0> (large)
    }"""
    module = ts.compile(parse(text))
    assert module() == 2
    assert "full(" in module.get_source("graph")


def test_a_converter_that_trips_is_told_apart_from_an_invalid_node(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "MatMul", lambda node: node.input(0).shape[5])
    text = "g (float[2, 3] x, float[%d, 3] w) => (y) { y = MatMul (x, w) }"
    with pytest.raises(errors.ShapeError, match=r"MatMul 'y': .*Incompatible dimensions"):
        ts.compile(parse(text % 2))
    with pytest.raises(errors.InternalError, match=r"MatMul 'y': .*IndexError"):
        ts.compile(parse(text % 3))


def test_explicit_loops_on_small_constants_fold_and_can_give_axes():
    text = """g (float[2, 1, 1] x) => (y) <int64[3] marks = {0, 1, 1}, int64[1] flat = {-1}> {
        found = NonZero (marks)
        axes = Reshape (found, flat)
        y = Squeeze (x, axes)
    }"""
    assert ts.compile(parse(text))(floats(2, 1, 1)).tolist() == [0, 1]
