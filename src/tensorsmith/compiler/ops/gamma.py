"""The gamma function and its kin, and the inverses of the error function."""

from __future__ import annotations

import math
from functools import partial

from tensorsmith.compiler.ir.build import call, minimum, select
from tensorsmith.compiler.ir.dtype import FLOAT64
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.lang.loops import Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.operator import operator
from tensorsmith.compiler.ops.per_element import (
    NEGLIGIBLE,
    first_of,
    per_element,
    polynomial,
    series,
)

_exp, _log, _log1p, _sqrt = (partial(call, name) for name in ("exp", "log", "log1p", "sqrt"))
# Bernoulli's numbers B(2), B(4)... With them, the asymptotic series are exact from _FAR on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_FAR = 10
_EULER = 0.5772156649015329


def _zeta_less_one(s: int, n: int = 1000) -> float:
    tail = n ** (1 - s) / (s - 1) + n**-s / 2 + s * n ** (-s - 1) / 12
    return float(math.fsum(k**-s for k in range(2, n)) + tail)


def _is_pole(x: Expr) -> Expr:
    return (x <= 0) & (x == call("floor", x))


def _angle(x: Expr) -> Expr:
    """`pi * x`, less whole half turns."""
    return math.pi * (x - call("round", x))


def _stirling_tail(x: Expr) -> Expr:
    terms = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    return polynomial(1 / (x * x), terms) / x


def _lgamma_beside_two(e: Expr) -> Expr:
    """`lgamma(2 + e)`, for `e` up to a quarter."""
    return e * polynomial(-e, [1 - _EULER, *(-_zeta_less_one(k) / k for k in range(2, 20))])


def _lgamma(b: Loops, x: Expr) -> Expr:
    def positive(x: Expr) -> Expr:
        far, factors = b.scalar(x), b.scalar(1, FLOAT64)
        with b.while_(lambda: far.value < _FAR):
            factors.value *= far.value
            far.value += 1
        z = far.value
        stirling = (z - 0.5) * (_log(z) - 1) + (math.log(math.tau) - 1) / 2 + _stirling_tail(z)
        return stirling - _log(factors.value)

    # That would cancel at its two zeros.
    e = b.let(x - call("round", x))
    general = b.let(positive(select(x < 0, 1 - x, x)))
    return first_of(
        b,
        (_is_pole(x), math.inf),
        (x < 0, math.log(math.pi) - _log(abs(call("sin", _angle(x)))) - general),
        ((abs(x - 1.5) < 0.75) & (abs(e) < 0.25), _lgamma_beside_two(e) - _log1p(e * (x < 1.5))),
        general,
    )


@operator
def lgamma(x: Tensor) -> Tensor:
    """The logarithm of the magnitude of the gamma function."""
    return per_element("lgamma", _lgamma, x)


def _digamma(b: Loops, x: Expr) -> Expr:
    far, steps = b.scalar(select(x < 0, 1 - x, x)), b.scalar(0, FLOAT64)
    with b.while_(lambda: far.value < _FAR):
        steps.value += 1 / far.value
        far.value += 1
    z, terms = far.value, [number / (2 * k) for k, number in enumerate(_BERNOULLI, 1)]
    value = _log(z) - 0.5 / z - polynomial(1 / (z * z), [0, *terms]) - steps.value
    reflected = select(_is_pole(x), math.nan, value - math.pi / call("tan", _angle(x)))
    return select(x < 0, reflected, value)


def _trigamma(b: Loops, x: Expr) -> Expr:
    """With PyTorch's steps and terms, which give nine digits."""
    y, sine = b.let(select(x < 0.5, 1 - x, x)), call("sin", math.pi * x)
    z = y + 6
    value = (0.5 / z + polynomial(1 / (z * z), [1, *_BERNOULLI[:3]])) / z
    value = sum((1 / ((y + k) * (y + k)) for k in range(6)), value)
    return select(x < 0.5, math.pi**2 / (sine * sine) - value, value)


def _zeta(b: Loops, s: Expr, q: Expr) -> Expr:
    """Euler and Maclaurin's sum."""

    def general() -> Expr:
        far, total = b.scalar(q + 1), b.scalar(q**-s)
        term = b.scalar(far.value**-s)

        def matters() -> Expr:
            return abs(term.value) > NEGLIGIBLE * abs(total.value)

        with b.while_(lambda: matters() & (far.value < _FAR + 2 * s)):
            total.value += term.value
            far.value += 1
            term.value = far.value**-s
        z, rest = far.value, b.let(far.value / (s - 1) + 0.5)
        rising = b.let(s / z)
        for k, number in enumerate(_BERNOULLI, 1):
            rest = b.let(rest + rising * (number / math.factorial(2 * k)))
            rising = b.let(rising * ((s + 2 * k - 1) / z) * ((s + 2 * k) / z))
        is_far = (z >= _FAR + 2 * s) & (term.value != 0)
        return total.value + select(is_far, term.value * rest, 0)

    is_undefined = (q <= 0) & (s != call("floor", s))
    cases = (s == 1, math.inf), (s < 1, math.nan), (_is_pole(q), math.inf), (is_undefined, math.nan)
    return first_of(b, *cases, general)


@operator
def zeta(s: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's zeta function: the sum of `(q + k) ** -s` over `k` from 0."""
    return per_element("zeta", _zeta, s, q)


@operator
def polygamma(x: Tensor, order: int = 0) -> Tensor:
    """The derivative of `lgamma`, and with an `order` that many more."""

    def higher(b: Loops, x: Expr) -> Expr:
        s = b.scalar(order + 1, FLOAT64).value
        return _exp(_lgamma(b, s)) * _zeta(b, s, x) * (1 if order % 2 else -1)

    return per_element("polygamma", {0: _digamma, 1: _trigamma}.get(order, higher), x)


def _incomplete(b: Loops, a: Expr, x: Expr, upper: bool) -> Expr:
    def side(value: Expr, is_upper: bool) -> Expr:
        return value if is_upper == upper else 1 - value

    # `gap` is `x / a - 1 - log(x / a)`, and `weight` is `x ** a / exp(x) / gamma(a)`.
    m = b.let((x - a) / a)
    near = m * m * polynomial(-m, [1 / k for k in range(2, 18)])
    gap = b.let(select(abs(m) < 0.1, near, m - _log(x / a)))
    large = _exp(-a * gap - _stirling_tail(a)) * _sqrt(a / math.tau)
    weight = b.let(select(a < _FAR, _exp(a * _log(x) - x - _lgamma(b, a)), large))

    def by_temme() -> Expr:
        """The others take as many steps as the root of `a`."""
        eta, sign = b.let(select(m < 0, -_sqrt(2 * gap), _sqrt(2 * gap))), 1 if upper else -1
        rest = select(weight > 0, weight / a * polynomial(eta, [-1 / 3, 1 / 12, -2 / 135]), 0)
        return call("erfc", sign * eta * _sqrt(a / 2)) / 2 + sign * rest

    def by_fraction() -> Expr:
        """Legendre's, from the inside out."""
        depth, tail = b.let((100 + 3 * _sqrt(a)).astype("int64")), b.scalar(0, FLOAT64)
        with b.range(depth) as step:
            k = (depth - step).astype(FLOAT64)
            tail.value = k * (a - k) / (x - a + 2 * k + 1 + tail.value)
        return side(weight / (x - a + 1 + tail.value), True)

    def for_small_a() -> Expr:
        """The lower part is nearly 1, so the upper one needs a series of its own."""
        power = b.let(a * _log(x) - _lgamma_beside_two(a) + _log1p(a))
        rest = x / (a + 1) * series(b, lambda k: -x / (k + 1) * (a + k) / (a + k + 1))
        return a * rest * _exp(power) - call("expm1", power)

    return first_of(
        b,
        ((a < 0) | (x < 0) | (a == 0) & ~(x > 0) | (a == x) & (a == math.inf), math.nan),
        ((a == 0) | (x == math.inf), float(not upper)),
        ((x == 0) | (a == math.inf), float(upper)),
        (a > 1e7, by_temme),
        (x > a + 1, by_fraction),
        *[(a < 0.25, for_small_a)] * upper,
        lambda: side(minimum(weight / a * series(b, lambda k: x / (a + k)), 1), False),
    )


@operator
def incomplete_gamma(a: Tensor, x: Tensor, upper: bool = False) -> Tensor:
    """The share of the integral of `gamma(a)` that lies below `x`, or if `upper` above it."""
    return per_element("incomplete_gamma", partial(_incomplete, upper=upper), a, x)


def _erfcx(x: Expr) -> Expr:
    far = polynomial(-0.5 / (x * x), [math.prod(range(1, 2 * k, 2)) for k in range(9)])
    return select(x > 20, far / x / math.sqrt(math.pi), _exp(x * x) * call("erfc", x))


@operator
def erfcx(x: Tensor) -> Tensor:
    """`exp(x * x) * erfc(x)`, without overflow."""
    return per_element("erfcx", lambda _, x: _erfcx(x), x)


def _inverse_erf(b: Loops, y: Expr, rest: Expr) -> Expr:
    """Newton's method from Winitzki's guess. `rest` is `1 - abs(y)`, in all its digits."""
    size, log_rest = b.let(abs(y)), b.let(_log(rest))
    log = b.let(select(size < 0.5, _log1p(-y * y), log_rest + _log1p(size)))
    middle = 2 / (math.pi * 0.147) + log / 2
    guess = b.scalar(_sqrt(abs(_sqrt(middle * middle - log / 0.147) - middle)))
    with b.range(4):
        x = guess.value
        scaled = b.let(_erfcx(x))
        in_tail = (_log(scaled) - x * x - log_rest) * scaled
        step = select(size < 0.5, (size - call("erf", x)) * _exp(x * x), in_tail)
        guess.value = x + step * (math.sqrt(math.pi) / 2)
    found = select(rest == 0, math.inf, guess.value)
    return select(y < 0, -found, found)


@operator
def erfinv(x: Tensor) -> Tensor:
    """The inverse of the error function."""
    return per_element("erfinv", lambda b, y: _inverse_erf(b, y, 1 - abs(y)), x)


@operator
def normal_quantile(p: Tensor) -> Tensor:
    """The number that a standard normal variable stays below with the probability `p`."""

    def quantile(b: Loops, p: Expr) -> Expr:
        return math.sqrt(2) * _inverse_erf(b, 2 * p - 1, 2 * minimum(p, 1 - p))

    return per_element("normal_quantile", quantile, p)
