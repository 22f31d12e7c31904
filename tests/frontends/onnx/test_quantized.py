"""Models with quantise and dequantise pairs run as integer kernels, and mean what they did."""

import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_cases import onnx_runtime
from onnx_text import parse
from support import assert_close, normal

import tensorsmith as ts

RANDOM = np.random.default_rng(0)


def levels(*shape, dtype="int8"):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def powers(count):
    """With such scales the float model is exact too, so every level must agree, ties included."""
    return np.float32(2.0 ** RANDOM.integers(-8, -5, count))


def compiled(text, weights, feed):
    """The results, those of ONNX Runtime with no fusion, and the final graph's operators,
    each after the type of its result."""
    model = parse(text, 21, 10)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    module = ts.compile(model)
    operators = [*map(" ".join, re.findall(r"(\w+)\[.*\] = (\w+)\(", module.get_source("graph")))]
    return module, list(module.run(feed).values()), onnx_runtime(model, feed), operators


def test_a_residual_block_with_pools_and_a_classifier():
    text = """m (float[1, 16, 6, 6] x) => (int8[1, 16, 3, 3] block, float[1, 10] y)
    <float s = {0.03125}, float t = {0.125}, uint8 z = {121}, uint8 o = {0}, int8 i = {-3},
     float low = {-1.7}, float high = {6}> {
        xq = QuantizeLinear(x, s, z)
        xd = DequantizeLinear(xq, s, z)
        w1 = DequantizeLinear<axis = 0>(q1, s1)
        b1 = DequantizeLinear<axis = 0>(bias, sb)
        c1 = Conv<pads = [1, 1, 1, 1]>(xd, w1, b1)
        r1 = Relu(c1)
        rq = QuantizeLinear(r1, t, o)
        rd = DequantizeLinear(rq, t, o)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(rd)
        pq = QuantizeLinear(p, t, o)
        pd = DequantizeLinear(pq, t, o)
        w2 = DequantizeLinear<axis = 0>(q2, s1, z2)
        c2 = Conv(pd, w2)
        sum = Add(c2, pd)
        clipped = Clip(sum, low, high)
        block = QuantizeLinear(clipped, t, i)
        bd = DequantizeLinear(block, t, i)
        a = AveragePool<kernel_shape = [2, 2]>(bd)
        aq = QuantizeLinear(a, t, i)
        ad = DequantizeLinear(aq, t, i)
        flat = Flatten(ad)
        w3 = DequantizeLinear<axis = 0>(q3, s3)
        y = Gemm<transB = 1>(flat, w3)
    }"""
    scales = powers(16) / 4
    weights = {"q1": levels(16, 16, 3, 3), "s1": scales, "sb": scales / 32}
    weights |= {"bias": levels(16).astype(np.int32) * 50, "q3": levels(10, 64), "s3": powers(10)}
    weights |= {"q2": levels(16, 16, 1, 1, dtype="uint8"), "z2": levels(16, dtype="uint8")}
    module, actual, expected, operators = compiled(text, weights, {"x": normal(1, 16, 6, 6)})
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    assert len(np.unique(actual[0])) > 20
    layers = ", ".join(name for name in operators if re.search("conv|matmul|pool", name))
    expected = r"int32 packed_conv, u?int\d+ max_pool, int32 packed_conv, \w+ pool_levels, "
    assert re.fullmatch(expected + "int32 packed_matmul", layers)
    # The input's quantisation, the flattening, and each layer with all that follows it.
    assert len(re.findall(r"^# ", module.get_source("expressions"), re.M)) == 7


@pytest.mark.slow
def test_scales_that_cannot_leave_the_sum_stay_in_floats():
    text = """m (uint8[5, 16] x)
    => (float[5, 16] by_step, float[5, 16] by_input, float[5, 16] blocked)
    <float s = {0.1}> {
        xd = DequantizeLinear(x, s)
        w1 = DequantizeLinear<axis = 0>(q, scales)
        by_step = MatMul(xd, w1)
        xs = DequantizeLinear<axis = 1>(x, scales)
        w2 = DequantizeLinear(q, s)
        by_input = MatMul(xs, w2)
        w3 = DequantizeLinear<axis = 0, block_size = 4>(q, table)
        blocked = MatMul(xd, w3)
    }"""
    weights = {"q": levels(16, 16), "scales": powers(16), "table": powers(64).reshape(4, 16)}
    _, actual, expected, operators = compiled(text, weights, {"x": levels(5, 16, dtype="uint8")})
    assert "int32 packed_matmul" not in operators
    for found, wanted in zip(actual, expected, strict=True):
        assert_close(found, wanted)


@pytest.mark.slow
def test_sums_that_could_pass_32_bits_stay_in_floats():
    text = """m (uint8[1, 70000] x) => (float[1, 2] y) <float s = {1}> {
        xd = DequantizeLinear(x, s)
        w = DequantizeLinear(q, s)
        y = MatMul(xd, w)
    }"""
    feed = {"x": np.full((1, 70000), 255, np.uint8)}
    _, (y,), _, _ = compiled(text, {"q": np.full((70000, 2), 127, np.int8)}, feed)
    assert_close(y, np.full((1, 2), 70000 * 255 * 127.0), 1e-2)


@pytest.mark.slow
def test_weights_that_the_model_quantises_itself_and_scales_found_at_run_time():
    text = """m (float[2, 3, 16] x) => (float[2, 3, 24] y) <int8 z = {0}, float t = {0.03}> {
        xq, s, zero = DynamicQuantizeLinear(x)
        xd = DequantizeLinear(xq, s, zero)
        q = QuantizeLinear(w, t, z)
        wd = DequantizeLinear(q, t, z)
        y = MatMul(xd, wd)
    }"""
    _, (y,), (wanted,), operators = compiled(text, {"w": normal(16, 24)}, {"x": normal(2, 3, 16)})
    assert "int32 packed_matmul" in operators
    assert_close(y, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_what_onnx_runtime_s_quantiser_writes(form, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    text = """m (float[1, 8, 8, 8] x) => (float[1, 12] y, float[1, 12] shares) {
        c1 = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
        r = LeakyRelu<alpha = 0.1>(c1)
        c2 = Conv(r, w2)
        sum = Add(c2, r)
        gate = Sigmoid(sum)
        gated = Mul(sum, gate)
        both = Concat<axis = 1>(gated, r)
        pooled = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(both)
        means = GlobalAveragePool(pooled)
        flat = Flatten(means)
        y = Gemm<transB = 1>(flat, w3, b3)
        shares = Softmax(y)
    }"""
    shapes = {"w1": (16, 8, 3, 3), "b1": (16,), "w2": (16, 16, 1, 1), "w3": (12, 32), "b3": (12,)}
    model, feed = parse(text, 17, 8), {"x": normal(1, 8, 8, 8)}
    del model.opset_import[1:]
    model.graph.initializer.extend(
        numpy_helper.from_array(normal(*shape) / 4, name) for name, shape in shapes.items()
    )
    batches = iter([feed])
    quantization.quantize_static(
        model,
        tmp_path / "int8.onnx",
        SimpleNamespace(get_next=lambda: next(batches, None)),
        quantization.QuantFormat[form],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    quantized = onnx.load(tmp_path / "int8.onnx")
    if form == "QOperator":
        assert len({n.op_type for n in quantized.graph.node if n.domain == "com.microsoft"}) == 9
    module = ts.compile(quantized)
    assert len(re.findall(r"int32\[.*\] = packed_\w+\(", module.get_source("graph"))) == 3
    for found, wanted in zip(module.run(feed).values(), onnx_runtime(quantized, feed), strict=True):
        # A sum that lies between two levels may go either way.
        assert np.abs(found - wanted).max() <= 1.01 * max(np.ptp(wanted) / 250, 1 / 255)
