"""ONNX's quantised operators. Products are summed exactly, in int32."""

from __future__ import annotations

from typing import Any

from tensorsmith.common.errors import ModelError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import FLOAT32, UINT8, DType
from tensorsmith.compiler.ops.precision import converted, widened
from tensorsmith.compiler.ops.quantization import (
    centre,
    dequantize,
    dequantize_weights,
    fit_range,
    quantize,
    quantize_to_floats,
)
from tensorsmith.frontends.onnx.converters.convs_and_pools import convolution_attributes
from tensorsmith.frontends.onnx.narrow_types import NARROW_TYPES, Narrow
from tensorsmith.frontends.onnx.node import Node, converts
from tensorsmith.frontends.onnx.reader import element_type


def _stated_type(node: Node, attribute: str, default: DType) -> DType:
    code = node.attribute(attribute, 0)
    return element_type(code) if code else default


def _granularity(node: Node) -> dict[str, int]:
    return {"axis": node.attribute("axis", 1), "block": node.attribute("block_size", 0)}


def _scale_type(node: Node) -> DType:
    dtype = node.input(1).dtype
    return dtype if dtype.is_float and not node.narrow_type(1) else FLOAT32


@converts("QuantizeLinear")
def _quantize_linear(node: Node) -> Any:
    precision = _stated_type(node, "precision", _scale_type(node))
    x, scale = (converted(node.input(at), precision) for at in (0, 1))
    zero, code = node.optional(2), node.attribute("output_dtype", 0)
    narrow = NARROW_TYPES.get(code) if code else node.narrow_type(2)
    default = UINT8 if zero is None else zero.dtype
    dtype = narrow.held_in if narrow else _stated_type(node, "output_dtype", default)
    if zero is not None and (zero.dtype, node.narrow_type(2)) != (dtype, narrow):
        names = (
            one.name if one else x
            for one, x in ((narrow, dtype), (node.narrow_type(2), zero.dtype))
        )
        raise ModelError("the output is {}, but its zero point is {}".format(*names))
    if narrow and dtype.is_float:
        levels = quantize_to_floats(x, scale, zero, **_granularity(node))
        return narrow.cast(levels, saturate=node.flag("saturate", True))
    levels = quantize(x, scale, zero, dtype, **_granularity(node))
    if narrow is None:
        return levels
    return Narrow(ops.clip(levels, int(narrow.info.min), int(narrow.info.max)), narrow)


@converts("DequantizeLinear")
def _dequantize_linear(node: Node) -> Any:
    x, zero = node.input(0), node.optional(2)
    scale = converted(node.input(1), _stated_type(node, "output_dtype", _scale_type(node)))
    if node.narrow_type(0) and x.dtype.is_float:
        return dequantize_weights(x, scale, zero, **_granularity(node), rounds=False)
    return dequantize(x, scale, zero, **_granularity(node))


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


def scaled_product(
    a: Value, a_scale: Value, a_zero: Value | None, b: Value, b_scale: Value, b_zero: Value | None
) -> Any:
    """The real product of two quantised matrices. A vector of scales runs along the columns."""
    sums = converted(_integer_product(a, a_zero, b, b_zero), FLOAT32)
    return converted(sums * (widened(a_scale) * widened(b_scale)), a_scale.dtype)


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
