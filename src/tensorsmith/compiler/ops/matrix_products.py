"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.compiler.ir.build import cast
from tensorsmith.compiler.ir.expr import Axis, Expr
from tensorsmith.compiler.lang.define import compute, reduce_axis
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.reducers import sum_over
from tensorsmith.compiler.ops.broadcasting import broadcast_indices, broadcast_shape
from tensorsmith.compiler.ops.operator import operator, require_equal
from tensorsmith.compiler.ops.precision import converted, working_dtype
from tensorsmith.compiler.ops.validate import common_dtype, require_rank


def sum_of_products(left: Expr, right: Expr, axes: Sequence[Axis]) -> Expr:
    """Sums in the working type, since 16-bit floats would lose all but the first terms."""
    dtype = working_dtype(left.dtype)
    return sum_over(cast(dtype, left) * cast(dtype, right), axis=axes)


@operator
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, as in NumPy: leading axes broadcast, and a vector has no row or column axis."""
    common_dtype(a, b)
    require_rank(a, "the left operand", 1, float("inf"))
    require_rank(b, "the right operand", 1, float("inf"))
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    require_equal(a.shape[-1], b.shape[-2:][0], "the inner size of the left operand")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    k = reduce_axis(a.shape[-1])

    def element(*indices: Expr) -> Expr:
        lead, rest = indices[: len(batch)], indices[len(batch) :]
        left = a(*broadcast_indices(a.shape[:-2], lead, batch), *rest[: len(rows)], k)
        right = b(*broadcast_indices(b.shape[:-2], lead, batch), k, *rest[len(rows) :])
        return sum_of_products(left, right, [k])

    return converted(compute((*batch, *rows, *columns), element, "matmul"), a.dtype)
