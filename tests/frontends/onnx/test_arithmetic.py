"""What ONNX's own node tests leave out: old opsets, constants, and inputs that trip compilers."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_cases import Case, Const, Open, compare_cases, run_cases
from support import assert_close, normal

import tensorsmith as ts

NAN = float("nan")


def assert_results(expected, opset=19):
    """Each case gives its expected array from run-time inputs, and again from constants."""
    folded = [
        Case(
            case.op_type,
            *(x if x is None or isinstance(x, Const) else Const(x) for x in case.inputs),
            **case.attributes,
        )
        for case in expected
    ]
    (results,) = run_cases(*expected, *folded, opset=opset)
    for result, (case, wanted) in zip(results, [*expected.items()] * 2, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), case
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol=1e-5, err_msg=repr(case))
        else:
            np.testing.assert_array_equal(result, wanted, err_msg=repr(case))


def test_integers_round_as_onnx_says():
    a, b = np.int32([-7, 7, -7, 7]), np.int32([3, -3, -3, 3])
    assert_results(
        {
            Case("Div", np.int64([8, -8, 7, -7]), np.int64([-3, 3, -2, 2])): np.int64(
                [-2, -2, -3, -3]
            ),
            Case("Div", a, Const(np.int32(2))): np.int32([-3, 3, -3, 3]),
            Case("Mod", a, b): np.int32([2, -2, -1, 1]),
            Case("Mod", a, b, fmod=1): np.int32([-1, 1, -1, 1]),
            Case("Round", np.float32([0.5, 1.5, 2.5, -2.5, 4.5])): np.float32([0, 2, 2, -2, 4]),
            Case("Cast", np.float32([-1.9, 1.9]), to=TensorProto.INT32): np.int32([-1, 1]),
            Case("Cast", np.float32([0.1, 0, NAN]), to=TensorProto.BOOL): np.bool_([1, 0, 1]),
            Case("Cast", np.int64([256, -1]), to=TensorProto.UINT8): np.uint8([0, 255]),
            Case("ReduceMean", np.int32([-1, -2])): np.int32([-1]),
            Case("Gemm", np.int64([[2**60 + 1]]), np.int64([[1]]), alpha=2.0): np.int64(
                [[2**61 + 2]]
            ),
            Case(
                "Gemm", np.int32([[3]]), np.int32([[3]]), np.int32(1), alpha=0.5, beta=0.5
            ): np.int32([[5]]),
        }
    )


def test_nan_is_passed_on():
    left, right = np.float32([NAN, 1]), np.float32([1, NAN])
    both, rows = np.float32([NAN, NAN]), np.float32([[NAN, 1], [2, NAN]])
    assert_results(
        {
            Case("Relu", np.float32([NAN, 1, -2])): np.float32([NAN, 1, 0]),
            Case("Max", left, right): both,
            Case("Min", left, right): both,
            Case("ReduceMax", rows, Const([1]), keepdims=0): both,
            Case("ReduceMin", rows, Const([1]), keepdims=0): both,
            Case("Clip", left, Const(np.float32(2)), Const(np.float32(3))): np.float32([NAN, 2]),
            Case("Sign", left): left,
        }
    )


def test_empty_tensors_and_empty_axes():
    empty, x = np.zeros((3, 0, 4), "float32"), np.arange(12, dtype="float32").reshape(3, 2, 2)
    assert_results(
        {
            Case("ReduceSum", empty, Const([1]), keepdims=0): np.zeros((3, 4), "float32"),
            Case("ReduceProd", empty, Const([1]), keepdims=0): np.ones((3, 4), "float32"),
            Case("ReduceSum", x, noop_with_empty_axes=1): x,
            Case("ReduceSumSquare", x, noop_with_empty_axes=1): x * x,
            Case("ReduceSum", x, Const([], "int64"), keepdims=0): np.float32(66),
            Case("Gemm", empty[:, :, 0], empty[0], np.float32(2)): np.full((3, 4), 2, "float32"),
            Case("Add", np.zeros((5, 2), "float32"), np.float32([0, 1])): np.float32([[0, 1]] * 5),
        }
    )


def test_normalisations_survive_a_large_mean():
    x = np.float32([[[80000, 80001, 80002, 80003]]])
    one, zero = np.float32([1]), np.float32([0])
    expected = np.float32([[[-1.341635, -0.447212, 0.447212, 1.341635]]])
    assert_results(
        {
            Case("LayerNormalization", x, one.repeat(4), zero.repeat(4)): expected,
            Case("InstanceNormalization", x, one, zero): expected,
            Case("GroupNormalization", x, one, zero, num_groups=1): expected,
            Case("MeanVarianceNormalization", x, axes=[2]): expected,
        }
    )


@pytest.mark.parametrize(("opset", "count"), [(11, 12), (13, 4)])
def test_softmax_spans_the_axes_of_its_opset(opset, count):
    x = np.zeros((2, 3, 4), "float32")
    first = np.float32(np.arange(24) % count == 0).reshape(x.shape)
    assert_results(
        {
            Case("Softmax", x): np.full_like(x, 1 / count),
            Case("LogSoftmax", x): np.full_like(x, -np.log(count)),
            Case("Hardmax", x): first,
        },
        opset,
    )


def test_old_opsets_agree_with_onnx_runtime():
    x, plane = Open([normal(2, 3, 4), normal(5, 3, 4)]), Const(abs(normal(3, 4)))
    cases = [
        Case("Clip", x, min=-0.5),
        Case("ReduceL2", x, axes=[0, 2], keepdims=0),
        Case("ReduceSum", x, axes=[1]),
        Case("BatchNormalization", x, plane, plane, plane, plane, spatial=0),
        Case("PRelu", x, Const(normal(3, 1))),
        Case("Softmax", x, axis=0),
        Case("Dropout", x),
    ]
    compare_cases(cases, opset=7)


def test_group_normalization_once_had_a_scale_for_each_group():
    x, scale = normal(2, 4, 3), np.float32([2, 3])
    [[old]] = run_cases(Case("GroupNormalization", x, scale, scale, num_groups=2), opset=18)
    [[new]] = run_cases(
        Case("GroupNormalization", x, *[scale.repeat(2)] * 2, num_groups=2), opset=21
    )
    assert_close(old, new)


@pytest.mark.slow
def test_attention_with_a_growing_cache_agrees_with_onnx_runtime():
    query = Open([normal(2, 3, 32), normal(1, 1, 32)])
    key = Open([normal(2, 3, 16), normal(1, 1, 16)])
    past = Open([normal(2, 2, 1, 8), normal(1, 2, 20, 8)])
    mask = Open([normal(3, 4), normal(1, 21)])
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    compare_cases([Case("Attention", query, key, key, mask, past, past, outputs=3, **heads)], 23)


def test_a_class_out_of_range_is_an_error_unless_ignored():
    x, target = np.float32([[-1, -2], [-3, -4]]), np.int64([1, -100])
    assert_results({Case("NegativeLogLikelihoodLoss", x, target, ignore_index=-100): np.float32(2)})
    with pytest.raises(IndexError, match="-100"):
        run_cases(Case("NegativeLogLikelihoodLoss", x, target))


def test_integer_products_do_not_saturate():
    high = np.uint8([[255, 255]]), Const([[127], [127]], "int8"), np.uint8(42), Const(-26, "int8")
    middle = np.uint8([[130, 126]]), Const([[129], [133]], "uint8"), np.uint8(128), np.uint8(128)
    long = np.full((1, 30001), 255, "uint8")
    image, filters = (
        np.full((1, 64, 8, 8), 255, "uint8"),
        Const(np.full((16, 64, 3, 3), 127, "int8")),
    )
    assert_results(
        {
            Case("MatMulInteger", *high): np.int32([[65178]]),
            Case("MatMulInteger", *middle): np.int32([[-8]]),
            Case("MatMulInteger", long, Const(long.T)): np.int32([[30001 * 255 * 255]]),
            Case(
                "MatMulInteger", np.uint8([[5, 5], [5, 5]]), np.uint8([[1], [0]]), np.uint8([1, 2])
            ): np.int32([[4], [3]]),
            Case("ConvInteger", image, filters): np.full((1, 16, 6, 6), 576 * 255 * 127, "int32"),
        }
    )


def test_quantisation_rounds_to_even_and_saturates():
    x, half = np.float32([0.25, 0.75, -0.25, 1e9, -1e9]), np.float32(0.5)
    assert_results(
        {
            Case("QuantizeLinear", x, half, np.int8(1)): np.int8([1, 3, 1, 127, -128]),
            Case("QuantizeLinear", x, half): np.uint8([0, 2, 0, 255, 0]),
            Case("DequantizeLinear", np.int8([-128]), half, np.int8(127)): np.float32([-127.5]),
        }
    )


def test_quantised_layers_agree_with_onnx_runtime():
    def levels(*shape):
        return np.random.default_rng(shape).integers(0, 256, shape, "uint8")

    scale, zero, output = Const(1 / 64, "float32"), Const(120, "uint8"), Const(0.25, "float32")
    image, rows = (
        Open([levels(1, 4, 9, 9), levels(2, 4, 5, 20)]),
        Open([levels(3, 40), levels(9, 40)]),
    )
    scales = Const(2.0 ** -np.arange(4, 10), "float32")
    filters = Const(levels(6, 2, 3, 3)), scales, Const([128] * 6, "uint8")
    bias, window = Const(np.arange(6) * 999, "int32"), {"group": 2, "pads": [1, 0, 1, 2]}
    cases = [
        Case("QLinearConv", image, scale, zero, *filters, output, zero, bias, **window),
        Case("ConvInteger", image, filters[0], zero, zero, strides=[2, 1], **window),
        Case(
            "QLinearMatMul",
            rows,
            scale,
            zero,
            Const(levels(40, 6)),
            scales,
            Const(levels(6)),
            output,
            zero,
        ),
        Case("DynamicQuantizeLinear", Open([normal(50), abs(normal(7))]), outputs=3),
    ]
    compare_cases(cases, opset=19)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Gemm", normal(2, 2), normal(2, 2), normal(3, 2, 2)), "cannot broadcast C"),
        (Case("BitShift", np.uint8(1), np.uint8(1), direction="UP"), "LEFT or RIGHT"),
        (Case("QuantizeLinear", normal(2, 3), normal(2)), "length of the scale"),
        (Case("CumSum", normal(2, 3), Const([0, 1])), "one axis"),
        (Case("Det", normal(2, 3)), "square"),
        (Case("Dropout", normal(2), Const(1.0), Const(True)), "ratio"),
        (Case("Attention", normal(1, 2, 8), normal(1, 2, 8), normal(1, 2, 8)), "q_num_heads"),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_refusals(case, message):
    with pytest.raises(ts.Error, match=message):
        run_cases(case, opset=23)
