"""ONNX's elementwise operators, reductions and products."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

import numpy as np

from tensorsmith import ops
from tensorsmith.frontends.onnx.node import CONVERTERS, Node, converts
from tensorsmith.frontends.onnx.reader import element_type
from tensorsmith.ops.operator import Operator
from tensorsmith.ops.validate import require_rank

_UNARY = {
    "Exp": ops.exp,
    "Neg": ops.negative,
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Sqrt": ops.sqrt,
    "Tanh": ops.tanh,
}
_BINARY = {
    "Add": ops.add,
    "Div": ops.divide,
    "MatMul": ops.matmul,
    "Mul": ops.multiply,
    "Sub": ops.subtract,
}
_VARIADIC = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}
# Each with the opset in which its axes became an input.
_REDUCTIONS = {
    "ReduceMax": (ops.max, 18),
    "ReduceMean": (ops.mean, 18),
    "ReduceMin": (ops.min, 18),
    "ReduceSum": (ops.sum, 13),
}


def _direct(operator: Operator, count: int, node: Node) -> Any:
    return operator(*map(node.input, range(count)))


def _variadic(operator: Operator, node: Node) -> Any:
    return reduce(operator, map(node.input, range(1, len(node.inputs))), node.input(0))


def _reduction(operator: Operator, since: int, node: Node) -> Any:
    axes = node.integers("axes", 1, since)
    if not axes and node.attribute("noop_with_empty_axes", 0):
        return node.input(0)
    return operator(node.input(0), axes or None, keepdims=bool(node.attribute("keepdims", 1)))


CONVERTERS.update({name: partial(_direct, operator, 1) for name, operator in _UNARY.items()})
CONVERTERS.update({name: partial(_direct, operator, 2) for name, operator in _BINARY.items()})
CONVERTERS.update({name: partial(_variadic, operator) for name, operator in _VARIADIC.items()})
CONVERTERS.update({name: partial(_reduction, *entry) for name, entry in _REDUCTIONS.items()})


@converts("Cast")
def _cast(node: Node) -> Any:
    return ops.cast(node.input(0), element_type(node.attribute("to")))


@converts("Clip")
def _clip(node: Node) -> Any:
    x: Any = node.input(0)
    largest = float(np.finfo(np.float32).max)
    attributes = node.attribute("min", -largest), node.attribute("max", largest)
    low, high = attributes if node.opset < 11 else (node.optional(1), node.optional(2))
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


@converts("Gemm")
def _gemm(node: Node) -> Any:
    a, b, c = node.input(0), node.input(1), node.optional(2)
    require_rank(a, "A", 2)
    require_rank(b, "B", 2)
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    left = ops.transpose(a) if node.attribute("transA", 0) else a
    product = left @ (ops.transpose(b) if node.attribute("transB", 0) else b)
    product = product if alpha == 1 else ops.cast(product * alpha, a.dtype)
    if c is None or beta == 0:
        return product
    return product + (c if beta == 1 else ops.cast(c * beta, a.dtype))
