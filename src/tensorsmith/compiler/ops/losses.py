"""Loss functions."""

from __future__ import annotations

from tensorsmith.common.errors import ArgumentError
from tensorsmith.compiler.ir.build import cast, const, select
from tensorsmith.compiler.ir.dtype import INT64
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.lang.define import compute
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops import reductions
from tensorsmith.compiler.ops.broadcasting import elementwise
from tensorsmith.compiler.ops.operator import operator, require_equal
from tensorsmith.compiler.ops.precision import converted, working_dtype
from tensorsmith.compiler.ops.validate import require_float, require_rank


@operator
def negative_log_likelihood(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`-x[n, c, ...] * weight[c]` for the class `c = target[n, ...]`, or 0 if that is `ignore`.

    `reduction` is "none", "sum", or "mean", which divides by the sum of the weights used.
    """
    require_float(x, weight)
    require_rank(x, "the input", 2, float("inf"))
    require_rank(target, "the target", x.ndim - 1)
    batch, classes, *space = x.shape
    for found, wanted in zip(target.shape, (batch, *space), strict=True):
        require_equal(found, wanted, "the size of the target")
    if weight is not None:
        require_rank(weight, "the weight", 1)
        require_equal(weight.shape[0], classes, "the number of weights")
    if reduction not in ("none", "sum", "mean"):
        raise ArgumentError(f"the reduction must be none, sum or mean, got {reduction!r}")
    working = working_dtype(x.dtype)

    def weighted(value: Expr, label: Expr) -> Expr:
        term = value if weight is None else value * weight[label]
        return term if ignore is None else select(cast(INT64, label) == ignore, 0, term)

    def loss(n: Expr, *position: Expr) -> Expr:
        label = target(n, *position)
        return weighted(-cast(working, x(n, label, *position)), label)

    losses = compute(target.shape, loss, "losses")
    if reduction != "mean":
        return converted(losses if reduction == "none" else reductions.sum(losses), x.dtype)
    weights = elementwise("weights", lambda label: weighted(const(1, working), label), target)
    totals = reductions.sum(losses), reductions.sum(weights)
    return elementwise("mean", lambda total, count: cast(x.dtype, total / count), *totals)
