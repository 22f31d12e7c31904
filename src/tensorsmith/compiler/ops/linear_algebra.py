"""Determinants, and products with a matrix that each row picks for itself."""

from __future__ import annotations

from contextlib import ExitStack

from tensorsmith.compiler.ir.build import cast, select
from tensorsmith.compiler.ir.dtype import FLOAT64, INDEX
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.lang.define import compute, reduce_axis
from tensorsmith.compiler.lang.loops import Array, Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.reducers import sum_over
from tensorsmith.compiler.ops.operator import operator, require_equal
from tensorsmith.compiler.ops.precision import converted, widened
from tensorsmith.compiler.ops.validate import common_dtype, require_float, require_rank


@operator
def determinant(x: Tensor) -> Tensor:
    """The determinant of each matrix in the last two axes, by elimination in float64."""
    require_float(x)
    require_rank(x, "the input", 2, float("inf"))
    *batch, size, columns = x.shape
    require_equal(columns, size, "the columns of a square matrix")
    b = Loops("determinant")
    result = b.output(batch, x.dtype)
    with ExitStack() as loops:
        which = tuple(loops.enter_context(b.range(extent)) for extent in batch)
        matrix, product = b.scratch((size, size), FLOAT64, "matrix"), b.scalar(1, FLOAT64)
        with b.range(size) as row, b.range(size) as column:
            matrix[row, column] = x(*which, row, column)
        with b.range(size) as step:
            product.value *= _eliminate(b, matrix, step, size)
        result[which] = product.value
    return b.finish()  # type: ignore[no-any-return]


def _eliminate(b: Loops, matrix: Array, step: Expr, size: Dim) -> Expr:
    """Clear column `step` below the diagonal, and give its factor of the determinant."""
    best = b.scalar(step, INDEX)
    with b.range(step + 1, size) as row:
        entry = matrix[row, step]
        with b.if_((abs(entry) > abs(matrix[best.value, step])) | (entry != entry)):
            best.value = row
    other = best.value
    with b.range(step, size) as at:
        matrix[step, at], matrix[other, at] = matrix[other, at], matrix[step, at]
    pivot = matrix[step, step]
    with b.if_(pivot != 0), b.range(step + 1, size) as row:
        factor = b.let(matrix[row, step] / pivot)
        with b.range(step + 1, size) as at:
            matrix[row, at] -= factor * matrix[step, at]
    return select(other == step, pivot, -pivot)


@operator
def grouped_matmul(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`x[m] @ weights[g] + bias[g]` for each `g = groups[m, s]`, as in a mixture of experts."""
    dtype = common_dtype(x, weights, bias)
    require_rank(x, "the input", 2)
    require_rank(weights, "the weights", 3)
    require_rank(groups, "the groups", 2)
    count, depth, width = weights.shape
    require_equal(x.shape[1], depth, "the columns of the input")
    require_equal(groups.shape[0], x.shape[0], "the rows of the groups")
    wide, k, shape = widened(x), reduce_axis(depth), (*groups.shape, width)

    def element(m: Expr, s: Expr, n: Expr) -> Expr:
        return sum_over(wide[m, k] * cast(wide.dtype, weights[groups[m, s], k, n]), axis=k)

    product = compute(shape, element, "grouped_matmul")
    if bias is None:
        return converted(product, dtype)
    require_rank(bias, "the bias", 2)
    require_equal(bias.shape[0], count, "the rows of the bias")
    require_equal(bias.shape[1], width, "the columns of the bias")
    return compute(
        shape, lambda m, s, n: cast(dtype, product[m, s, n] + bias[groups[m, s], n]), "biased"
    )
