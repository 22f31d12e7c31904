"""The steps of support vector machines that are no ordinary operators."""

from __future__ import annotations

from tensorsmith.compiler.ir.build import all_of, cast, maximum, select
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.lang.define import compute, reduce_axis
from tensorsmith.compiler.lang.loops import Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.reducers import sum_over
from tensorsmith.compiler.ops.operator import operator, require_equal

# libsvm stops early, and a classifier's probabilities are what it has by then.
_MOST_SWEEPS, _TOLERANCE = 100, 0.005


@operator
def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """From each row of `x` to each column of `y`. As a product, they would cancel."""
    require_equal(x.shape[1], y.shape[0], "the number of features")
    k = reduce_axis(y.shape[0], "k")

    def element(i: Expr, j: Expr) -> Expr:
        return sum_over((x[i, k] - y[k, j]) * (x[i, k] - y[k, j]), axis=k)

    return compute((x.shape[0], y.shape[1]), element, "distances")


@operator
def couple_pairs(wins: Tensor) -> Tensor:
    """The probabilities of classes, from that of each beating each other one, `wins[row, i, j]`,
    which is 0 for `i == j`. It is the second method of Wu, Lin and Weng: descend on `p Q p`, one
    class at a time."""
    rows, count, _ = wins.shape
    b = Loops("couple_pairs")
    p = b.output((rows, count), wins.dtype)
    with b.range(rows, name="row", kind="parallel") as row:
        q, slopes = b.scratch((count, count), p.dtype, "q"), b.scratch(count, p.dtype, "slopes")
        with b.range(count) as i:
            p[row, i], own = 1 / cast(p.dtype, count), b.scalar(0, p.dtype, "own")
            with b.range(count) as j:
                q[i, j] = -wins[row, j, i] * wins[row, i, j]
                own.value += wins[row, j, i] * wins[row, j, i]
            q[i, i] = own.value
        sweeps, height = b.scalar(0, name="sweeps"), b.scalar(0, p.dtype, "height")

        def is_unsettled() -> Expr:
            height.value, error = 0, b.scalar(0, p.dtype, "error")
            with b.range(count) as i:
                slopes[i] = 0
                with b.range(count) as j:
                    slopes[i] += q[i, j] * p[row, j]
                height.value += p[row, i] * slopes[i]
            with b.range(count) as i:
                error.value = maximum(error.value, abs(slopes[i] - height.value))
            is_close = error.value < _TOLERANCE / cast(p.dtype, count)
            return all_of(sweeps.value < _MOST_SWEEPS, ~is_close)

        with b.while_(is_unsettled):
            sweeps.value += 1
            with b.range(count) as i:
                step = b.let((height.value - slopes[i]) / q[i, i], "step")
                height.value += step * (step * q[i, i] + 2 * slopes[i])
                height.value /= (1 + step) * (1 + step)
                with b.range(count) as j:
                    slopes[j] = (slopes[j] + step * q[i, j]) / (1 + step)
                    p[row, j] = (p[row, j] + select(i == j, step, 0)) / (1 + step)
    result: Tensor = b.finish()
    return result
