"""ONNX's matrix products."""

from __future__ import annotations

from typing import Any

from tensorsmith import ops
from tensorsmith.frontends.onnx.node import Node, converts
from tensorsmith.ops.validate import require_rank


@converts("MatMul")
def _matmul(node: Node) -> Any:
    return ops.matmul(node.input(0), node.input(1))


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
