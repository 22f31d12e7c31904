"""ONNX's matrix products and determinants."""

from __future__ import annotations

from typing import Any

from tensorsmith.common.errors import ShapeError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import FLOAT64
from tensorsmith.compiler.ir.sizes import different_size, format_shape
from tensorsmith.compiler.ops.einsum import einsum
from tensorsmith.compiler.ops.linear_algebra import determinant, grouped_matmul
from tensorsmith.compiler.ops.precision import converted, widened
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.onnx.node import Node, converts, maps


def _transposed(x: Value, wanted: int) -> Any:
    rank = x.ndim
    return ops.transpose(x, [*range(rank - 2), rank - 1, rank - 2]) if wanted and rank > 1 else x


maps("MatMul", ops.matmul, 2)
maps("Det", determinant)


@converts("Gemm")
def _gemm(node: Node) -> Any:
    a, b, c = node.input(0), node.input(1), node.optional(2)
    require_rank(a, "A", *((1, float("inf")) if node.opset >= 29 else (2, 2)))
    require_rank(b, "B", 2)
    left = _transposed(a, node.attribute("transA", 0))
    product = left @ _transposed(b, node.attribute("transB", 0))
    terms = [(product, node.attribute("alpha", 1.0))]
    if c is not None and (beta := node.attribute("beta", 1.0)) != 0:
        _require_fit(c, product)
        terms.append((c, beta))
    if not a.dtype.is_float:
        # Whole factors keep integers exact. Any other needs floats.
        exact = all(factor.is_integer() and factor >= 0 for _, factor in terms)
        terms = [
            (x, int(factor)) if exact else (converted(x, FLOAT64), factor) for x, factor in terms
        ]
    first, *others = (widened(x) if factor == 1 else widened(x) * factor for x, factor in terms)
    return converted(sum(others, first), a.dtype)


def _require_fit(c: Value, product: Value) -> None:
    sizes = zip(c.shape[::-1], product.shape[::-1], strict=False)
    if c.ndim > product.ndim or any(
        different_size(n, 1) and different_size(n, m) for n, m in sizes
    ):
        raise ShapeError(
            f"cannot broadcast C from {format_shape(c.shape)} to {format_shape(product.shape)}"
        )


@converts("GroupedMatMul")
def _grouped_matmul(node: Node) -> Any:
    weights = _transposed(node.input(1), node.attribute("transB", 0))
    return grouped_matmul(node.input(0), weights, node.input(2), node.optional(3))


@converts("Einsum")
def _einsum(node: Node) -> Any:
    return einsum(node.attribute("equation"), node.all_inputs())
