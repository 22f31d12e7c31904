"""The operators that ONNX Runtime's quantiser writes between QLinearConv and QLinearMatMul.

Each is a standard operator between dequantisation and quantisation, which the graph then folds.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorsmith import ops
from tensorsmith.errors import UnsupportedError
from tensorsmith.frontends.onnx.node import CONVERTERS, Node, converts
from tensorsmith.graph.graph import Value
from tensorsmith.ops.quantization import dequantize, quantize

_OPSET = 13


def _real(node: Node, at: int, axis: int = 1) -> Any:
    """The input at `at`, by the scale and the zero point that follow it."""
    return dequantize(node.input(at), node.input(at + 1), node.optional(at + 2), axis)


def _standard(node: Node, op_type: str, operands: Sequence[Value | None]) -> Any:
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
