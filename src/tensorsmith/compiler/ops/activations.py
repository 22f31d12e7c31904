"""Activation functions. All of them pass NaN on."""

from __future__ import annotations

import math

from tensorsmith.common.errors import ArgumentError
from tensorsmith.compiler.ir.build import call, cast, maximum, minimum, select
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.broadcasting import elementwise
from tensorsmith.compiler.ops.operator import operator
from tensorsmith.compiler.ops.precision import real_function
from tensorsmith.compiler.ops.validate import common_dtype

# Rounded up, so that a fused multiply-add reaches 0 at -3.
_SIXTH = math.nextafter(1 / 6, 1)


def _hard_sigmoid(v: Expr, slope: float, offset: float) -> Expr:
    return minimum(maximum(v * slope + offset, 0), 1)


def _softplus(v: Expr) -> Expr:
    # The exponent is never positive, so it cannot overflow.
    return maximum(v, 0) + call("log1p", call("exp", -abs(v)))


@operator
def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`. NaN stays NaN."""
    return elementwise("relu", lambda v: maximum(v, 0), x)


@operator
def leaky_relu(x: Tensor, slope: Tensor | float = 0.01) -> Tensor:
    """`x`, times `slope` where it is negative. A tensor of slopes broadcasts."""
    apply = real_function if common_dtype(x, slope).is_float else elementwise
    return apply("leaky_relu", lambda v, s: select(v < 0, v * s, v), x, slope)


@operator
def threshold(x: Tensor, limit: float, value: float = 0) -> Tensor:
    """`x` where it is above `limit`, else `value`."""
    return elementwise("threshold", lambda v: select(v <= limit, cast(x.dtype, value), v), x)


@operator
def shrink(x: Tensor, limit: float = 0.5, bias: float = 0.0) -> Tensor:
    """0 where `|x| <= limit`, else `x` moved toward zero by `bias`."""

    def element(v: Expr) -> Expr:
        real = v if x.dtype.is_float else cast("float64", v)
        moved = select(real < 0, real + bias, real - bias)
        return cast(x.dtype, select(abs(real) <= limit, 0, moved))

    return elementwise("shrink", element, x)


@operator
def elu(x: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    """`scale` times: `x` where it is positive, else `alpha * (exp(input_scale * x) - 1)`."""

    def formula(v: Expr) -> Expr:
        return select(v < 0, call("expm1", v * input_scale) * (alpha * scale), v * scale)

    return real_function("elu", formula, x)


@operator
def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return real_function("sigmoid", lambda v: call("sigmoid", v), x)


@operator
def hard_sigmoid(x: Tensor, slope: float = _SIXTH, offset: float = 0.5) -> Tensor:
    """`slope * x + offset`, kept between 0 and 1."""
    return real_function("hard_sigmoid", lambda v: _hard_sigmoid(v, slope, offset), x)


@operator
def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x * sigmoid(alpha * x)`, also called SiLU."""
    return real_function("swish", lambda v: v * call("sigmoid", v * alpha), x)


@operator
def hard_swish(x: Tensor) -> Tensor:
    """`x * hard_sigmoid(x)`."""
    return real_function("hard_swish", lambda v: v * _hard_sigmoid(v, _SIXTH, 0.5), x)


@operator
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`."""
    return real_function("softplus", _softplus, x)


@operator
def softsign(x: Tensor) -> Tensor:
    """`x / (1 + |x|)`."""
    return real_function("softsign", lambda v: v / (1 + abs(v)), x)


@operator
def mish(x: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return real_function("mish", lambda v: v * call("tanh", _softplus(v)), x)


@operator
def erf_plus_one(x: Tensor) -> Tensor:
    """`erf(x) + 1`, the heart of `gelu`."""
    return real_function("erf_plus_one", lambda v: call("erf_plus_one", v), x)


@operator
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, or its "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"approximate must be 'none' or 'tanh', got {approximate!r}")

    def formula(v: Expr) -> Expr:
        if approximate == "none":
            return v * 0.5 * call("erf_plus_one", v * math.sqrt(0.5))
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
        return v * call("sigmoid", (v + v * v * v * 0.044715) * math.sqrt(8 / math.pi))

    return real_function("gelu", formula, x)
