"""ONNX's quantised operators. Products are summed exactly, in int32.

ONNX Runtime's quantiser writes others between them, in the domain com.microsoft. Each of those is a
standard operator between dequantisation and quantisation, which the graph then folds.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorsmith.common.errors import ModelError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import FLOAT32, UINT8, DType
from tensorsmith.compiler.ops.precision import converted
from tensorsmith.compiler.ops.quantization import centre, dequantize, fit_range, quantize
from tensorsmith.frontends.onnx.converters.convs_and_pools import convolution_attributes
from tensorsmith.frontends.onnx.node import CONVERTERS, Node, converts
from tensorsmith.frontends.onnx.reader import element_type
from tensorsmith.frontends.onnx.validity import check_attributes

_OPSET = 13
_WINDOW = "auto_pad ceil_mode count_include_pad kernel_shape pads strides"
_ATTRIBUTES = {
    "AveragePool": f"channels_last {_WINDOW}",
    "Concat": "axis",
    "Gemm": "alpha transA transB",
    "GlobalAveragePool": "channels_last",
    "LeakyRelu": "alpha",
    "Softmax": "axis opset",
}


def _stated_type(node: Node, attribute: str, default: DType) -> DType:
    code = node.attribute(attribute, 0)
    return element_type(code) if code else default


def _granularity(node: Node) -> dict[str, int]:
    return {"axis": node.attribute("axis", 1), "block": node.attribute("block_size", 0)}


@converts("QuantizeLinear")
def _quantize_linear(node: Node) -> Any:
    x, scale, zero_point = node.input(0), node.input(1), node.optional(2)
    dtype = _stated_type(node, "output_dtype", UINT8 if zero_point is None else zero_point.dtype)
    if zero_point is not None and zero_point.dtype != dtype:
        raise ModelError(f"the output is {dtype}, but its zero point is {zero_point.dtype}")
    precision = _stated_type(node, "precision", scale.dtype if scale.dtype.is_float else FLOAT32)
    x, scale = converted(x, precision), converted(scale, precision)
    return quantize(x, scale, zero_point, dtype, **_granularity(node))


@converts("DequantizeLinear")
def _dequantize_linear(node: Node) -> Any:
    scale = converted(node.input(1), _stated_type(node, "output_dtype", node.input(1).dtype))
    return dequantize(node.input(0), scale, node.optional(2), **_granularity(node))


@converts("DynamicQuantizeLinear")
def _dynamic_quantize_linear(node: Node) -> Any:
    scale, zero_point = fit_range(node.input(0))
    return quantize(node.input(0), scale, zero_point, UINT8), scale, zero_point


def _along(table: Value | None, trailing: int) -> Any:
    """A vector, shaped to broadcast along the axis that has `trailing` axes after it."""
    if table is None or table.ndim != 1:
        return table
    return ops.reshape(table, (*table.shape, *[1] * trailing))


def _integer_product(a: Value, a_zero: Value | None, b: Value, b_zero: Value | None) -> Any:
    return centre(a, _along(a_zero, min(a.ndim - 1, 1))) @ centre(b, b_zero)


def _integer_convolution(
    node: Node, x_zero: Value | None, weight: Value, weight_zero: Value | None, bias: Value | None
) -> Any:
    # Centring comes before padding, which must stand for the real number 0.
    x, filters = centre(node.input(0), x_zero), centre(weight, _along(weight_zero, weight.ndim - 1))
    return ops.conv(x, filters, bias, **convolution_attributes(node, weight))


def _requantize(node: Node, sums: Value, left: Value, right: Value) -> Any:
    """`sums` of products of numbers with the scales `left` and `right`, on the output's scale."""
    left, right, scale = (converted(one, FLOAT32) for one in (left, right, node.input(6)))
    zero_point = node.input(7)
    levels = converted(sums, FLOAT32) * (left * right / scale)
    return quantize(levels, None, zero_point, zero_point.dtype)


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> Any:
    return _integer_product(node.input(0), node.optional(2), node.input(1), node.optional(3))


@converts("QLinearMatMul")
def _qlinear_matmul(node: Node) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero = map(node.input, range(6))
    sums = _integer_product(a, a_zero, b, b_zero)
    return _requantize(node, sums, _along(a_scale, int(min(a.ndim, b.ndim) > 1)), b_scale)


@converts("ConvInteger")
def _conv_integer(node: Node) -> Any:
    return _integer_convolution(node, node.optional(2), node.input(1), node.optional(3), None)


@converts("QLinearConv")
def _qlinear_conv(node: Node) -> Any:
    x, x_scale, x_zero, weight, weight_scale, weight_zero = map(node.input, range(6))
    sums = _integer_convolution(node, x_zero, weight, weight_zero, node.optional(8))
    return _requantize(node, sums, x_scale, _along(weight_scale, x.ndim - 2))


def _real(node: Node, at: int, axis: int = 1) -> Any:
    """The input at `at`, by the scale and the zero point that follow it."""
    return dequantize(node.input(at), node.input(at + 1), node.optional(at + 2), axis)


def _standard(node: Node, op_type: str, operands: Sequence[Value | None]) -> Any:
    if node.opset != 1:
        raise UnsupportedError(f"com.microsoft has no version {node.opset}, only 1")
    check_attributes(node.proto, _ATTRIBUTES.get(op_type, "").split(), "ONNX Runtime")
    if node.attribute("channels_last", 0):
        raise UnsupportedError("channels_last is not supported")
    proto = copy.copy(node.proto)
    proto.op_type, proto.domain = op_type, ""
    opset = node.attribute("opset", _OPSET)
    return CONVERTERS[op_type](replace(node, proto=proto, opset=opset, items=[*operands]))


def _qlinear(node: Node, operands: Sequence[int], result: int) -> Any:
    """The quantised inputs are at `operands`, and the output's scale is at `result`."""
    op_type = node.proto.op_type.removeprefix("QLinear")
    real = _standard(node, op_type, [_real(node, at) for at in operands])
    return quantize(
        real, node.input(result), node.optional(result + 1), node.input(operands[0]).dtype
    )


@converts(
    *(
        f"com.microsoft.QLinear{name}"
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    )
)
def _unary(node: Node) -> Any:
    return _qlinear(node, [0], 3)


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _binary(node: Node) -> Any:
    return _qlinear(node, [0, 3], 6)


@converts("com.microsoft.QLinearConcat")
def _concat(node: Node) -> Any:
    return _qlinear(node, range(2, max(len(node.items), 3), 3), 0)


@converts("com.microsoft.QGemm")
def _gemm(node: Node) -> Any:
    b, bias = _real(node, 3, axis=0 if node.attribute("transB", 0) else 1), node.optional(6)
    if bias is not None:
        scale = node.input(1) * node.input(4) * node.attribute("alpha", 1.0)
        bias = ops.cast(bias, scale.dtype) * scale
    real, scale = _standard(node, "Gemm", [_real(node, 0), b, bias]), node.optional(7)
    return real if scale is None else quantize(real, scale, node.input(8), node.input(8).dtype)
