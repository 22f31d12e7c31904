"""Convolution over a stream that arrives in pieces."""

from __future__ import annotations

from tensorsmith.compiler.ir.build import cast
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.ir.sizes import normal
from tensorsmith.compiler.lang.define import compute, reduce_axis
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.reducers import sum_over
from tensorsmith.compiler.ops.expect import require_shape
from tensorsmith.compiler.ops.movement import concatenate, pad
from tensorsmith.compiler.ops.operator import operator, require
from tensorsmith.compiler.ops.precision import working_dtype
from tensorsmith.compiler.ops.validate import require_float, require_rank


@operator
def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None, dilation: int = 1
) -> tuple[Tensor, Tensor]:
    """Filter each channel of `x[n, c, time]` with `weight[c, 1, tap]`, looking back into `past`,
    which by default is zeros. The second result is the past of the next piece."""
    require_float(x, weight, bias, past)
    require_rank(x, "the input", 3)
    require_rank(weight, "the weight", 3)
    (batch, channels, length), taps = x.shape, weight.shape[2]
    require(taps * dilation > 0, "{} taps and the dilation {} must be positive", taps, dilation)
    history, real = normal((taps - 1) * dilation), working_dtype(x.dtype)
    require_shape(weight, (channels, 1, taps), "the weight")
    require_shape(bias, (channels,), "the bias")
    require_shape(past, (batch, channels, history), "the past")
    stream = pad(x, [(0, 0), (0, 0), (history, 0)]) if past is None else concatenate([past, x], 2)
    tap = reduce_axis(taps, "tap")

    def total(n: Expr, c: Expr, t: Expr) -> Expr:
        return sum_over(cast(real, stream[n, c, t + tap * dilation]) * weight[c, 0, tap], axis=tap)

    def biased(n: Expr, c: Expr, t: Expr) -> Expr:
        return cast(x.dtype, totals[n, c, t] + (0 if bias is None else bias[c]))

    totals = compute(x.shape, total, "totals")
    present = compute((batch, channels, history), lambda n, c, t: stream[n, c, length + t], "past")
    return compute(x.shape, biased, "causal_conv"), present
