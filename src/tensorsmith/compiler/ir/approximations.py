"""The common transcendental functions of a float32, as arithmetic that vectorizes.

Coefficients are minimax fits of the relative error, lowest power first, each rounded to float32
before the next was fitted. No step relies on a fused multiply-add. NaN passes through the
arithmetic, and `minimum` and `maximum` keep it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorsmith.compiler.ir.build import call, cast, const, maximum, minimum, reinterpret, select
from tensorsmith.compiler.ir.dtype import BOOL, FLOAT32, FLOAT64, INT32
from tensorsmith.compiler.ir.expr import Call, Expr
from tensorsmith.compiler.ir.intrinsics import ANY_LANE

# (expm1(r) - r) / r**2, for |r| <= log(2) / 2
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.008366272, 0.0013870696)
# exp(r), for |r| <= log(2) / 2
_EXP = (1.0, 0.9999997, 0.49999148, 0.16667648, 0.04189825, 0.008289827)
# (log1p(r) - r) / r**2, for sqrt(1/2) <= 1 + r <= sqrt(2)
_LOG1P = (
    *(-0.49999988, 0.33333325, -0.250016, 0.20002, -0.16608763),
    *(0.14181219, -0.13244689, 0.12908499, -0.07622862),
)
# (sin(r) - r) / r**3 in powers of r**2, for |r| <= pi / 2
_SINE = (-0.1666666, 0.008333069, -0.00019809768, 2.6060538e-06)
# (log(erfc(x)) + x) / x, for 0 <= x <= 4
_LOG_ERFC = (
    *(-0.12837921, -0.63661635, -0.10281569, 0.01932603),
    *(-0.00021262355, -0.0012461678, 0.00037881586, -4.0379728e-05),
)
# erfc(x) * exp(x**2) * (1 + 2 * x) in powers of (x - 2) / (x + 2), for 0 <= x <= 10.1
_SCALED_ERFC = (
    *(1.2769784, -0.092763916, -0.16603096, 0.16405459, -0.054207496),
    *(-0.008057889, 0.008640417, 0.0013139935, -0.0012382767, -0.00040470122),
)
# erf(x) / x as a quotient in powers of x**2, for |x| <= 3.92. This fit is of the absolute error.
_ERF_ABOVE = (1.128379, 0.1927652, 0.053060636, 0.0038683775, 0.0002874807, 2.0347286e-06)
_ERF_BELOW = (1.0, 0.50416535, 0.115085095, 0.015172396, 0.0011881277, 3.8070644e-05)

# Constants in parts, of which all but the last are short enough for exact products.
_LOG_2 = (0.693359375, -2.1219444e-4)
_LOG10_2 = (0.301025390625, 4.605039e-06)
_PI = (3.1416015625, -8.907169103622437e-06, -1.7412276065442711e-09, 1.2446744e-13)
_LARGEST_PLAIN_ANGLE = 4096
# The first 192 bits of 1 / pi.
_INVERSE_PI = (0x517CC1, 0xB72722, 0x0A94FE, 0x13ABE8, 0xFA9A6E, 0xE06DB1, 0x4ACC9E, 0x21C820)

# Adding this to a small float rounds it to an integer, and leaves that in the lowest bits.
ROUNDER = 1.5 * 2**23
_FRACTION_BITS = 23
_BIAS = 127
_HEADROOM = _FRACTION_BITS + 1
_SIGN = -(2**31)


def _bits(x: Expr) -> Expr:
    return reinterpret(INT32, x)


def _float(bits: Expr) -> Expr:
    return reinterpret(FLOAT32, bits)


def _power_of_two(biased_exponent: Expr) -> Expr:
    return _float(biased_exponent << _FRACTION_BITS)


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    return _float(_bits(magnitude) | (_bits(x) & _SIGN))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Estrin's scheme. These functions are limited by latency, and Horner's has the most."""
    terms: list[Expr] = [const(c, FLOAT32) for c in coefficients]
    while len(terms) > 1:
        pairs = [low + high * x for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def _horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The fewest operations, for callers that run several vectors side by side."""
    value: Expr = const(coefficients[-1], FLOAT32)
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


def _subtract_multiple(x: Expr, count: Expr, parts: Sequence[float]) -> Expr:
    for part in parts:
        x = x - count * part
    return x


def _reduce_exponent(x: Expr, bias: int, log_2: Sequence[float]) -> tuple[Expr, Expr]:
    """`n + bias`, in the low bits, and a small `r` such that `exp(x) = 2**n * exp(r)`."""
    rounded = x * (1 / math.log(2)) + (ROUNDER + bias)
    return _bits(rounded), _subtract_multiple(x, rounded - (ROUNDER + bias), log_2)


def _split_exponential(x: Expr, bias: int, log_2: Sequence[float]) -> tuple[Expr, Expr]:
    """`n + bias`, in the low bits, and `f` such that `exp(x) = 2**n * (1 + f)`."""
    exponent, r = _reduce_exponent(x, bias, log_2)
    return exponent, r + (r * r) * _polynomial(r, _EXPM1)


def _exp(x: Expr) -> Expr:
    # Scaling in two halves reaches the denormals and infinity. At the lower limit both halves are
    # zero, so a masked softmax pays for no underflow, which some processors handle slowly.
    exponent, fraction = _split_exponential(minimum(maximum(x, -176), 89), 2 * _BIAS, _LOG_2)
    half = exponent >> 1
    scale = _power_of_two(half)
    return (fraction * scale + scale) * _power_of_two(exponent - half)


def _exp_below_zero(x: Expr) -> Expr:
    """Half the work of `_exp`. It is for a difference, whose own rounding is no smaller than what
    a short log(2) adds."""
    exponent, r = _reduce_exponent(maximum(x, -88), _BIAS, [math.log(2)])
    return _horner(r, _EXP) * _power_of_two(exponent)


def _sigmoid(x: Expr) -> Expr:
    # Both sides of the quotient are scaled up, so that only the division meets denormals.
    one, below = 2.0**_HEADROOM, maximum(_float(_bits(x) | _SIGN), -104.5)
    exponent, r = _reduce_exponent(below, _BIAS + _HEADROOM, _LOG_2)
    decay = _horner(r, (1, 1, *_EXPM1)) * _power_of_two(exponent)
    return select(x < 0, decay, one) / (one + decay)


def _expm1(x: Expr) -> Expr:
    """For moderate `x`, and for callers that flatten out, where a short log(2) does no harm."""
    exponent, fraction = _split_exponential(x, _BIAS, [math.log(2)])
    scale = _power_of_two(exponent)
    return fraction * scale + (scale - 1)


def _tanh(x: Expr) -> Expr:
    growth = _expm1(2 * minimum(abs(x), 10))
    return _with_sign_of(x, growth / (growth + 2))


def _erf(x: Expr) -> Expr:
    size = minimum(abs(x), 4)
    return _with_sign_of(x, abs(_expm1(size * _polynomial(size, _LOG_ERFC) - size)))


def _erfc(x: Expr) -> Expr:
    size = minimum(abs(x), 10.1)
    # The exponential would magnify the rounding of a square, and that of half the digits is exact.
    short = _float(_bits(size) & -(1 << 12))
    scaled = _horner((size - 2) / (size + 2), _SCALED_ERFC) / (1 + 2 * size)
    tail = (scaled * _expm1((short - size) * (short + size)) + scaled) * _exp(-short * short)
    return select(size < 0.5, 1 - _erf(x), select(x < 0, 2 - tail, tail))


def _erf_plus_one(x: Expr) -> Expr:
    """Half the work of `_erf`, whose last places the sum would round away."""
    square = minimum(x * x, 3.92**2)
    slope = _horner(square, _ERF_ABOVE) / _horner(square, _ERF_BELOW)
    return minimum(maximum(x * slope + 1, 0), 2)


def _logarithm(x: Expr, join: Callable[[Expr, Expr, Expr], Expr]) -> Expr:
    """`join(n, r, rest)`, where `log(x) = n * log(2) + r + rest` with a whole `n`."""
    is_denormal = x < 2.0 ** (1 - _BIAS)
    bits = _bits(select(is_denormal, x * 2.0**_FRACTION_BITS, x))
    exponent = (bits - _bits(const(math.sqrt(0.5)))) >> _FRACTION_BITS
    r = _float(bits - (exponent << _FRACTION_BITS)) - 1
    n = cast(FLOAT32, exponent) - select(is_denormal, float(_FRACTION_BITS), 0.0)
    lowest = _LOG1P[0] + r * _polynomial(r, _LOG1P[1:])
    edge = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), join(n, r, (r * r) * lowest), edge)


def _log(x: Expr) -> Expr:
    return _logarithm(x, lambda n, r, rest: n * _LOG_2[0] + (n * _LOG_2[1] + (rest + r)))


def _log2(x: Expr) -> Expr:
    slope = 1 / math.log(2)
    return _logarithm(x, lambda n, r, rest: n + (r + (r * (slope - 1) + rest * slope)))


def _log10(x: Expr) -> Expr:
    (high, low), slope = _LOG10_2, 1 / math.log(10)
    return _logarithm(x, lambda n, r, rest: n * high + (r * slope + (rest * slope + n * low)))


def _reduce_angle(x: Expr, phase: float) -> Expr:
    """An angle within about pi / 2 of zero that has the sine of `x + phase * pi`."""
    turns = x * (1 / math.pi)
    rounded = (turns + phase if phase else turns) + ROUNDER
    r = _subtract_multiple(x, (rounded - ROUNDER) - phase, _PI)
    return _float(_bits(r) ^ (_bits(rounded) << 31))


def _reduce_huge_angle(x: Expr, phase: float) -> Expr:
    """The same for any `x`. Each product is exact in float64, and whole turns are dropped early."""
    wide = cast(FLOAT64, x)
    fraction: Expr = const(phase, FLOAT64)
    half_turns: Expr = const(0, FLOAT64)
    for place, digits in enumerate(_INVERSE_PI, 1):
        fraction = fraction + _modulo_two(wide * math.ldexp(digits, -24 * place))
        whole = call("round", fraction)
        fraction, half_turns = fraction - whole, half_turns + whole
    sign = 1 - 2 * abs(_modulo_two(half_turns))
    return cast(FLOAT32, fraction * sign * math.pi)


def _modulo_two(x: Expr) -> Expr:
    return x - 2 * call("round", 0.5 * x)


def _shifted_sine(x: Expr, phase: float) -> Expr:
    """`sin(x + phase * pi)`, for `x >= 0`."""
    is_huge, plain = x > _LARGEST_PLAIN_ANGLE, _reduce_angle(x, phase)
    either = select(is_huge, _reduce_huge_angle(x, phase), plain)
    r = select(Call(BOOL, ANY_LANE, (is_huge,)), either, plain)
    sine = r + (r * (r * r)) * _polynomial(r * r, _SINE)
    return minimum(maximum(sine, -1), 1)


def _sin(x: Expr) -> Expr:
    return _float(_bits(_shifted_sine(abs(x), 0)) ^ (_bits(x) & _SIGN))


def _cos(x: Expr) -> Expr:
    # Near zero the polynomial is at the end of its range, and may miss 1 by a rounding error.
    return select(abs(x) < 2.0**-12, 1.0, _shifted_sine(abs(x), 0.5))


APPROXIMATIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "exp_below_zero": _exp_below_zero,
    "sigmoid": _sigmoid,
    "log": _log,
    "log2": _log2,
    "log10": _log10,
    "tanh": _tanh,
    "erf": _erf,
    "erfc": _erfc,
    "erf_plus_one": _erf_plus_one,
    "sin": _sin,
    "cos": _cos,
}
