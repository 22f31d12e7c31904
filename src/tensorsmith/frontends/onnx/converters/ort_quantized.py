"""What ONNX Runtime's quantisers write.

Most are a standard operator between dequantisation and quantisation, which the graph then folds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsmith.compiler import ops
from tensorsmith.compiler.ir.dtype import UINT8
from tensorsmith.compiler.ops.quantization import centre, dequantize, fit_range, quantize
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.onnx.contrib import WINDOW, as_standard, contributes
from tensorsmith.frontends.onnx.converters.ort_fusions import channels_first, embedded, plus
from tensorsmith.frontends.onnx.converters.quantized_ops import scaled_product
from tensorsmith.frontends.onnx.node import Node

_OPSET = 13


def _real(node: Node, at: int, axis: int = 1) -> Any:
    """The input at `at`, by the scale and the zero point that follow it."""
    return dequantize(node.input(at), node.input(at + 1), node.optional(at + 2), axis)


def _qlinear(node: Node, operands: Sequence[int], result: int, *before: Any) -> Any:
    """The quantised inputs are at `operands`, and the output's scale is at `result`."""
    op_type, opset = node.proto.op_type.removeprefix("QLinear"), node.attribute("opset", _OPSET)
    first, *others = *before, *(_real(node, at) for at in operands)
    real = channels_first(
        lambda x: as_standard(node, op_type, [x, *others], opset), first, node.flag("channels_last")
    )
    return quantize(
        real, node.input(result), node.optional(result + 1), node.input(operands[0]).dtype
    )


@contributes("QLinearAveragePool", 5, f"ceil_mode channels_last count_include_pad {WINDOW}")
@contributes("QLinearGlobalAveragePool", 5, "channels_last")
@contributes("QLinearLeakyRelu", 5, "alpha:f")
@contributes("QLinearReduceMean", 5, "axes:is keepdims")
@contributes("QLinearSigmoid", 5)
@contributes("QLinearSoftmax", 5, "axis opset")
def _unary(node: Node) -> Any:
    return _qlinear(node, [0], 3)


@contributes("QLinearAdd", 8)
@contributes("QLinearMul", 8)
def _binary(node: Node) -> Any:
    return _qlinear(node, [0, 3], 6)


@contributes("QLinearWhere", 9)
def _where(node: Node) -> Any:
    return _qlinear(node, [1, 4], 7, node.input(0))


@contributes("QLinearConcat", None, "axis")
def _concat(node: Node) -> Any:
    return _qlinear(node, range(2, max(len(node.items), 3), 3), 0)


@contributes("QLinearConv", 9, f"channels_last group {WINDOW}")
def _conv(node: Node) -> Any:
    return channels_first(
        lambda x: as_standard(node, "QLinearConv", [x, *node.items[1:]]),
        node.input(0),
        node.flag("channels_last"),
    )


@contributes("QGemm", 9, "alpha:f transA transB")
def _gemm(node: Node) -> Any:
    b, bias = _real(node, 3, axis=0 if node.attribute("transB", 0) else 1), node.optional(6)
    if bias is not None:
        scale = node.input(1) * node.input(4) * node.attribute("alpha", 1.0)
        bias = ops.cast(bias, scale.dtype) * scale
    real, scale = as_standard(node, "Gemm", [_real(node, 0), b, bias], _OPSET), node.optional(7)
    return real if scale is None else quantize(real, scale, node.input(8), node.input(8).dtype)


@contributes("MatMulInteger16", 2)
def _matmul_integer16(node: Node) -> Any:
    a, b = node.input(0), node.input(1)
    sums = centre(a, None) @ centre(b, None)
    return ops.bitcast(sums, "uint32") if a.dtype == b.dtype == "uint16" else sums


@contributes("MatMulIntegerToFloat", 7)
def _matmul_integer_to_float(node: Node) -> Any:
    a, b, a_scale, b_scale = map(node.input, range(4))
    product = scaled_product(a, a_scale, node.optional(4), b, b_scale, node.optional(5))
    return plus(product, node.optional(6))


@contributes("DynamicQuantizeMatMul", 5)
def _dynamic_quantize_matmul(node: Node) -> Any:
    scale, zero = fit_range(node.input(0))
    a = quantize(node.input(0), scale, zero, UINT8)
    product = scaled_product(a, scale, zero, node.input(1), node.input(2), node.optional(3))
    return plus(product, node.optional(4))


_LSTM = (
    "activation_alpha:fs activation_beta:fs activations:ss clip:f direction:s hidden_size "
    "input_forget"
)


@contributes("DynamicQuantizeLSTM", 12, _LSTM)
def _dynamic_quantize_lstm(node: Node) -> Any:
    """The state is not rounded. How ONNX Runtime rounds it depends on its number of threads."""

    def weights(at: int, table: int) -> Any:
        require_rank(levels := node.input(at), "the weights", 3)
        scale, zero = (ops.reshape(node.input(table + n), (levels.shape[0], 1, -1)) for n in (0, 1))
        return ops.transpose(ops.cast(centre(levels, zero), scale.dtype) * scale, (0, 2, 1))

    scale, zero = fit_range(node.input(0))
    x = dequantize(quantize(node.input(0), scale, zero, UINT8), scale, zero)
    return as_standard(node, "LSTM", [x, weights(1, 8), weights(2, 10), *node.items[3:8]])


@contributes("QEmbedLayerNormalization", 18, "epsilon:f")
def _embed_layer_normalization(node: Node) -> Any:
    def table(at: int) -> Any:
        return dequantize(node.input(at), node.input(at + 6), node.input(at + 11))

    tables = [table(at) if at != 4 or node.optional(4) else None for at in range(2, 7)]
    return embedded(node, tables, None)[:2]
