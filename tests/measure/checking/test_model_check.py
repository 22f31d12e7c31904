import sys

import numpy as np
import onnx
import pytest
from support import normal
from typer.testing import CliRunner

import tensorsmith as ts
from tensorsmith.cli.main import app
from tensorsmith.measure.checking.accepted_inputs import sample
from tensorsmith.measure.checking.model_check import Check
from tensorsmith.measure.checking.references import OnnxReference, OnnxRuntime
from tensorsmith.runtime.description import Parameter

LAYERS = """(float[n, 8] x) => (float[n, 8] y) {
    h = MatMul(x, w)
    [squash] t = Tanh(h)
    y = Add(t, x)
}"""


def parse(text, opset=19, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


@pytest.fixture
def save(tmp_path):
    def write(model, name="model.onnx", **options):
        onnx.save(model, tmp_path / name, **options)
        return tmp_path / name

    return write


def check(*arguments):
    result = CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.stdout


def miscompiling(op_type, when=lambda model: True):
    """A compiler that takes `op_type` for Relu."""

    def build(source):
        model = onnx.ModelProto()
        model.CopyFrom(source if isinstance(source, onnx.ModelProto) else onnx.load(source))
        for node in model.graph.node:
            if node.op_type == op_type and when(model):
                node.op_type = "Relu"
        return ts.compile(model)

    return build


def test_a_model_agrees_with_either_reference(save, monkeypatch):
    path = save(parse(LAYERS, w=normal(8, 8)), save_as_external_data=True, size_threshold=0)
    status, text = check(path, "--shape", "x=5,8")
    assert (status, "float32[5, 8]" in text, "ok: agrees with ONNX Runtime" in text) == (0, 1, 1)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "ok: agrees with onnx.reference" in check(path, "--shape", "x=5,8")[1]


def test_a_library_of_other_weights_fails(save, tmp_path):
    ts.compile(parse(LAYERS, w=normal(8, 8))).export_library(library := tmp_path / "model.so")
    assert check(save(parse(LAYERS, w=normal(8, 8))), library)[0] == 0
    status, text = check(save(parse(LAYERS, w=normal(8, 8, seed=1))), library)
    assert status == 1
    assert "other weights" in text
    with pytest.raises(ts.Error, match="was not compiled from"):
        check(save(parse("(float[2] a) => (float[2] b) { b = Relu(a) }")), library)


@pytest.mark.parametrize(
    "when", [lambda model: True, lambda model: len(model.graph.output) < 3], ids=["always", "fused"]
)
def test_the_first_wrong_layer_is_named(save, when):
    report = Check(save(parse(LAYERS, w=normal(8, 8))), miscompiling("Tanh", when)).run({}, {})
    assert not report.agrees
    assert report.first[0] == "Tanh 'squash'"


def test_random_draws_are_shared_and_what_follows_is_still_checked(save):
    text = "(float[n] x) => (float[n] y) { r = RandomNormalLike(x) s = Add(r, x) y = Tanh(s) }"
    path = save(parse(text))
    status, printed = check(path, "--shape", "x=50")
    assert status == 0
    assert "same random draws" in printed
    assert Check(path, miscompiling("Tanh")).run({}, {"x": (50,)}).first[0] == "Tanh 'y'"


def test_a_fault_of_the_reference_is_not_held_against_us(save, tmp_path):
    text = "(float[2, 2] x) => (float[2] y) { m = ReduceMax<keepdims = 0>(x, axes) y = Neg(m) }"
    np.save(tmp_path / "x.npy", np.float32([[np.nan, 1], [2, np.nan]]))
    status, printed = check(save(parse(text, axes=np.int64([1]))), "-i", tmp_path / "x.npy")
    assert status == 0
    assert "drops NaN" in printed
    assert "agrees with onnx.reference" in printed


@pytest.mark.parametrize(
    ("node", "x"),
    [
        ("MaxPool<kernel_shape = [2]>(x)", [[[1, np.nan, 2, 3]]]),
        ("ReduceMax<keepdims = 0>(x)", [[[1, np.nan, 2, 3]]]),
        ("Sigmoid(x)", [[[-15, -16, -20, -30]]]),
    ],
)
def test_a_layer_that_one_reference_gets_wrong_is_judged_by_the_other(save, node, x):
    model, given = (
        parse(f"(float[1, 1, 4] x) => (float[] y) {{ y = {node} }}"),
        {"x": np.float32(x)},
    )
    assert Check(save(model), ts.compile).run(given, {}).agrees
    wrong = parse("(float[1, 1, 4] x) => (float[] y) { y = Identity(w) }", w=np.float32(3))
    assert not Check(save(model), lambda _: ts.compile(wrong)).run(given, {}).agrees


@pytest.mark.parametrize(
    "geometry",
    [
        "strides = [2, 3], pads = [1, 0, 1, 1], ceil_mode = 1",
        'strides = [2, 1], auto_pad = "SAME_LOWER"',
        "dilations = [2, 1], pads = [2, 1, 0, 1]",
    ],
)
def test_the_pools_of_onnx_reference_are_corrected(geometry):
    window = f"kernel_shape = [3, 2], {geometry}"
    text = f"""(float[2, 3, 8, 7] x) => (float[] a, float[] b, float[] c, float[] d, int64[] e) {{
        a = AveragePool<{window}>(x)
        b = AveragePool<{window}, count_include_pad = 1>(x)
        c = LpPool<{window}, p = 3>(x)
        d, e = MaxPool<{window}, storage_order = 1>(x)
    }}"""
    inputs = {"x": normal(2, 3, 8, 7)}
    found, expected = (kind(parse(text)).run(inputs) for kind in (OnnxReference, OnnxRuntime))
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-6, strict=True)


def test_onnx_reference_is_corrected_for_old_opsets():
    text = """(float[2, 3, 4] x) => (float[2, 3, 4] y) {
        n = BatchNormalization(x, a, b, b, a)
        y = Softmax(n)
    }"""
    model, inputs = parse(text, 11, a=np.exp(normal(3)), b=normal(3)), {"x": normal(2, 3, 4)}
    found, expected = (kind(model).run(inputs)["y"] for kind in (OnnxReference, OnnxRuntime))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_random_inputs_are_valid_indices_masks_and_sizes():
    text = """(int64[b, n] ids, float[b, p] past, float[b, t] mask) => (float[b, t] y) {
        narrow = Cast<to = 6>(ids)
        new = Gather(table, narrow)
        all = Concat<axis = 1>(past, new)
        masked = Mul(all, mask)
        y = Sqrt(masked)
    }"""
    model = parse(text, table=np.ones(7, np.float32))
    parameters = [
        Parameter("ids", "int64", ("b", "n")),
        Parameter("past", "float32", ("b", "p")),
        Parameter("mask", "float32", ("b", "t")),
    ]
    inputs, outputs = sample(model, parameters, {}, OnnxRuntime(model), seed=0)
    assert set(inputs["ids"].flat) == set(range(7))
    assert set(inputs["mask"].flat) == {0, 1}
    assert np.isfinite(outputs["y"]).all()


def test_constants_reach_both_engines(save):
    path = save(parse("(float[2, 3] x, int64[1] a) => (float[] y) { y = Unsqueeze(x, a) }"))
    status, printed = check(path, "--constant", "a=1")
    assert (status, "output y: identical" in printed) == (0, True)
