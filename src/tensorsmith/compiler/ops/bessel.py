"""Bessel's and Airy's functions, and the classical polynomials."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tensorsmith.compiler.ir.build import as_index, call, maximum, minimum, select
from tensorsmith.compiler.ir.dtype import FLOAT64
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.lang.loops import Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.operator import operator
from tensorsmith.compiler.ops.per_element import first_of, per_element, series

_exp, _cos, _sin, _sqrt = (partial(call, name) for name in ("exp", "cos", "sin", "sqrt"))
# The trapezoid rule is exact to rounding with this step, and nothing is left beyond these ends.
_STEP, _FIRST, _LAST = 0.2, -4.4, 3.8


def _power_series(b: Loops, x: Expr, order: int, sign: int) -> Expr:
    """I, or with a negative `sign` J."""
    total = series(b, lambda k: sign * x * x / (4 * k * (k + order)))
    return total * x / 2 if order else total


def _integral(b: Loops, x: Expr, order: float, factor: Callable[[Expr], Expr]) -> Expr:
    """The mean of `factor(u / 2)` for `u` of the gamma distribution with the shape `order + 1/2`,
    over `x ** order`. A substitution makes the integrand die doubly exponentially at both ends."""
    shift, total = b.let(call("log", minimum(maximum(x, 5e-324), 1))), b.scalar(0, FLOAT64)
    with b.range(as_index(((_LAST - _FIRST - shift) / _STEP).astype("int32")) + 1) as step:
        t = b.let(step.astype(FLOAT64) * _STEP + _FIRST)
        log_u = b.let(t - _exp(-t) + shift)
        u = b.let(_exp(log_u))
        total.value += _exp((order + 0.5) * log_u - u) * (1 + _exp(-t)) * factor(u / 2)
    return total.value * (_STEP / math.gamma(order + 0.5)) / x**order


def _scaled_k(b: Loops, x: Expr, order: float) -> Expr:
    found = math.sqrt(math.pi / 2) * _integral(b, x, order, lambda v: (x + v) ** (order - 0.5))
    return first_of(b, (x == 0, math.inf), (x == math.inf, 0), (x > 0, found), math.nan)


def _wave(b: Loops, x: Expr, order: float, turn: float) -> Expr:
    """The real part of Hankel's function, turned by an angle: J for 0, and Y for `-pi / 2`."""
    phase = b.let(x - (order / 2 + 0.25) * math.pi)
    cosine, sine = b.let(_cos(phase)), b.let(_sin(phase))

    def factor(v: Expr) -> Expr:
        angle = (order - 0.5) * call("atan2", v, x) + turn
        ratio = minimum(x, v) / maximum(x, v)
        size = (maximum(x, v) * _sqrt(1 + ratio * ratio)) ** (order - 0.5)
        return size * (cosine * _cos(angle) - sine * _sin(angle))

    return math.sqrt(2 / math.pi) * _integral(b, x, order, factor)


def _odd(x: Expr, order: int, value: Expr) -> Expr:
    return select(x < 0, -value, value) if order else value


def _j(b: Loops, x: Expr, order: int) -> Expr:
    near = abs(x) < 2, lambda: _power_series(b, x, order, -1)
    return first_of(b, near, lambda: _odd(x, order, _wave(b, abs(x), order, 0)))


def _y(b: Loops, x: Expr, order: int) -> Expr:
    return first_of(b, (x == 0, -math.inf), (x > 0, _wave(b, x, order, -math.pi / 2)), math.nan)


def _scaled_i(b: Loops, x: Expr, order: int) -> Expr:
    def far() -> Expr:
        total = series(b, lambda k: ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k) / abs(x))
        return _odd(x, order, total / math.sqrt(math.tau) / _sqrt(abs(x)))

    return first_of(b, (abs(x) < 20, lambda: _power_series(b, x, order, 1) * _exp(-abs(x))), far)


_KINDS: dict[str, Callable[[Loops, Expr, int], Expr]] = {
    "j": _j,
    "y": _y,
    "i": lambda b, x, order: _scaled_i(b, x, order) * _exp(abs(x)),
    "k": lambda b, x, order: _scaled_k(b, x, order) * _exp(-x),
    "scaled i": _scaled_i,
    "scaled k": _scaled_k,
}


@operator
def bessel(x: Tensor, kind: str, order: int) -> Tensor:
    """The function J, Y, I or K of the order 0 or 1. A scaled one is without its exponential."""
    return per_element("bessel", lambda b, x: _KINDS[kind](b, x, order), x)


@operator
def airy(x: Tensor) -> Tensor:
    """Airy's function Ai."""

    def element(b: Loops, x: Expr) -> Expr:
        size = b.let(maximum(abs(x), 1e-20))
        z = b.let(2 / 3 * size * _sqrt(size))
        return _sqrt(size / 3) * first_of(
            b,
            (x < 0, lambda: _wave(b, z, 1 / 3, math.pi / 6)),
            lambda: _scaled_k(b, z, 1 / 3) * _exp(-z) / math.pi,
        )

    return per_element("airy", element, x)


# The polynomial of degree 1, and that of degree `k + 1` from the last two, `p` and `q`.
_Step = Callable[[Expr, Expr, Expr, Expr], Expr]
_CHEBYSHEV: _Step = lambda x, k, p, q: 2 * x * q - p  # noqa: E731
POLYNOMIALS: dict[str, tuple[Callable[[Expr], Expr], _Step]] = {
    "chebyshev t": (lambda x: x, _CHEBYSHEV),
    "chebyshev u": (lambda x: 2 * x, _CHEBYSHEV),
    "chebyshev v": (lambda x: 2 * x - 1, _CHEBYSHEV),
    "chebyshev w": (lambda x: 2 * x + 1, _CHEBYSHEV),
    "hermite h": (lambda x: 2 * x, lambda x, k, p, q: 2 * x * q - 2 * k * p),
    "hermite he": (lambda x: x, lambda x, k, p, q: x * q - k * p),
    "laguerre l": (lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * q - k * p) / (k + 1)),
    "legendre p": (lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * q - k * p) / (k + 1)),
}


@operator
def orthogonal_polynomial(x: Tensor, degree: Tensor, family: str) -> Tensor:
    """By its recurrence. The degree is rounded toward zero, and a negative one gives 0."""
    linear, following = POLYNOMIALS[family]

    def element(b: Loops, x: Expr, degree: Expr) -> Expr:
        p, q, k = b.scalar(1, FLOAT64), b.scalar(linear(x)), b.scalar(1, FLOAT64)
        with b.while_(lambda: (k.value + 1 <= degree) & (q.value == q.value)):
            p.value, q.value = q.value, following(x, k.value, p.value, q.value)
            k.value += 1
        return select(degree >= 1, q.value, select(degree > -1, p.value, 0))

    return per_element("polynomial", element, x, degree)
