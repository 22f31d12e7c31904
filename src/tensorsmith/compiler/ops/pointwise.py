"""Arithmetic on single elements. Operands broadcast, and may be Python numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorsmith.compiler.ir import build
from tensorsmith.compiler.ir.dtype import FLOAT64, INT32, INT64, UINT8, as_dtype, promote
from tensorsmith.compiler.ir.expr import Call, Expr
from tensorsmith.compiler.ir.intrinsics import CAST_IN_RANGE
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.broadcasting import elementwise
from tensorsmith.compiler.ops.operator import Operator, operator
from tensorsmith.compiler.ops.precision import cast as cast
from tensorsmith.compiler.ops.precision import real_function, working_dtype
from tensorsmith.compiler.ops.validate import common_dtype

# Beyond an exponent of this many bits, only the powers of -1, 0 and 1 fit in an integer.
_USUAL_EXPONENT_BITS = 6


def _arithmetic(name: str, function: Callable[..., Any], *operands: Tensor | float) -> Tensor:
    common_dtype(*operands)
    return elementwise(name, function, *operands)


@operator
def add(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a + b`."""
    return _arithmetic("add", lambda x, y: x + y, a, b)


@operator
def subtract(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a - b`."""
    return _arithmetic("subtract", lambda x, y: x - y, a, b)


@operator
def multiply(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a * b`."""
    return _arithmetic("multiply", lambda x, y: x * y, a, b)


@operator
def divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a / b`. Integers round toward zero."""
    return _arithmetic("divide", lambda x, y: build.binary("/", x, y), a, b)


@operator
def floor_divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a // b`, which rounds down as in Python."""
    if common_dtype(a, b).is_float:
        return real_function("floor_divide", _floored_quotient, a, b)
    return elementwise("floor_divide", lambda x, y: x // y, a, b)


def _floored_quotient(x: Expr, y: Expr) -> Expr:
    # `floor(x / y)` is one too large where the quotient rounds up to an integer, as 1 / 0.1 does.
    rest = build.binary("%", x, y)
    whole = build.call("round", (x - rest) / y)
    lowered = build.select((rest != 0) & ((rest < 0) ^ (y < 0)), whole - 1, whole)
    return build.select(y == 0, x / y, lowered)


@operator
def remainder(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a % b` with the sign of `b`, as in Python."""
    return _arithmetic("remainder", lambda x, y: x % y, a, b)


@operator
def fmod(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a % b` with the sign of `a`, as in C."""
    return _arithmetic("fmod", partial(build.binary, "%"), a, b)


@operator
def power(base: Tensor | float, exponent: Tensor | float) -> Tensor:
    """`base ** exponent`, in the type of `base` if that is a tensor. The two types may differ."""
    dtype = common_dtype(base if isinstance(base, Tensor) else exponent)
    exponent_is_real = (
        exponent.dtype.is_float
        if isinstance(exponent, Tensor)
        else not float(exponent).is_integer()
    )
    if not dtype.is_float and not exponent_is_real:
        return elementwise(
            "power", lambda x, n: _integer_power(build.cast(dtype, x), n), base, exponent
        )
    working = working_dtype(dtype) if dtype.is_float else FLOAT64
    if isinstance(exponent, Tensor):
        working = promote(working, exponent.dtype)

    def element(x: Any, y: Any) -> Expr:
        return build.cast(dtype, build.cast(working, x) ** build.cast(working, y))

    return elementwise("power", element, base, exponent)


def _integer_power(x: Expr, exponent: Expr | float) -> Expr:
    """By squaring, which wraps as products do. A negative power rounds toward zero."""
    n, one = build.cast(INT64, exponent), build.const(1, x.dtype)
    # After this many squarings an odd number is 1 and an even one is 0, and they stay so.
    last = x.dtype.bits - 2
    powers: list[Expr] = [one]
    square = x
    for bit in range(last):
        powers.append(powers[-1] * build.select((n >> bit) & 1, square, one))
        square = square * square
    huge = powers[-1] * build.select(n >> last, x & 1, one)
    result = build.select(n >> _USUAL_EXPONENT_BITS, huge, powers[_USUAL_EXPONENT_BITS])
    return build.select((n >= 0) | (abs(x) == 1), result, 0)


@operator
def maximum(a: Tensor | float, b: Tensor | float) -> Tensor:
    """The larger of `a` and `b`, or NaN if either is."""
    return _arithmetic("maximum", build.maximum, a, b)


@operator
def minimum(a: Tensor | float, b: Tensor | float) -> Tensor:
    """The smaller of `a` and `b`, or NaN if either is."""
    return _arithmetic("minimum", build.minimum, a, b)


@operator
def clip(
    x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None
) -> Tensor:
    """`min(max(x, low), high)`. Either bound may be None."""

    def element(value: Expr, least: Any, most: Any) -> Expr:
        value = value if least is None else build.maximum(value, least)
        return value if most is None else build.minimum(value, most)

    common_dtype(x, low, high)
    return elementwise("clip", element, x, low, high)


@operator
def negative(x: Tensor) -> Tensor:
    """`-x`."""
    return elementwise("negative", lambda v: -v, x)


@operator
def absolute(x: Tensor) -> Tensor:
    """`|x|`."""
    return elementwise("absolute", abs, x)


@operator
def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1. NaN stays NaN."""
    if x.dtype.is_float:
        return real_function(
            "sign", lambda v: build.select(v > 0, 1, build.select(v < 0, -1, v)), x
        )
    lowest = max(x.dtype.limits[0], -1)
    return elementwise("sign", lambda v: build.minimum(build.maximum(v, lowest), v != 0), x)


@operator
def bitcast(x: Tensor, dtype: Any) -> Tensor:
    """The bits of `x`, read as another `dtype` of the same width."""
    return elementwise("bitcast", partial(build.reinterpret, dtype), x)


@operator
def wrap_to_integer(x: Tensor, dtype: Any) -> Tensor:
    """The floats `x`, rounded toward zero, as a C program on x86 converts them to `dtype`.

    It keeps the low bits of an int32 or an int64. What does not fit that is its lowest value.
    """
    dtype = as_dtype(dtype)
    # Beyond the range of an int32, only a float64 has anything in its lowest byte.
    is_long = dtype.limits[1] >= 2**31 or (dtype is UINT8 and x.dtype is FLOAT64)
    whole = INT64 if is_long else INT32

    def element(value: Expr) -> Expr:
        wide, limit = build.cast(working_dtype(x.dtype), value), 2.0 ** (whole.bits - 1)
        inside = build.select(abs(wide) < limit, wide, -limit)
        signed = build.cast(dtype, Call(whole, CAST_IN_RANGE, (inside,)))
        if dtype.limits[1] < 2**63:
            return signed
        return build.select(wide >= limit, build.cast(dtype, wide), signed)

    return elementwise("wrap_to_integer", element, x)


@operator
def reciprocal(x: Tensor) -> Tensor:
    """`1 / x`."""
    return real_function("reciprocal", lambda v: 1 / v, x)


@operator
def rsqrt(x: Tensor) -> Tensor:
    """`1 / sqrt(x)`."""
    return real_function("rsqrt", lambda v: 1 / build.call("sqrt", v), x)


@operator
def atan2(y: Tensor | float, x: Tensor | float) -> Tensor:
    """The angle of the point `(x, y)`."""
    return real_function("atan2", partial(build.call, "atan2"), y, x)


@operator
def hypot(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`sqrt(a * a + b * b)`, with no overflow or underflow on the way."""

    def formula(x: Expr, y: Expr) -> Expr:
        # A float64 holds the square of any narrower float.
        scale: Expr = build.const(1, FLOAT64)
        if x.dtype is FLOAT64:
            size = build.maximum(abs(x), abs(y))
            scale = build.select(size < 2.0**-500, 2.0**600, scale)
            scale = build.select(size > 2.0**500, 2.0**-600, scale)
        u, v = x * scale, y * scale
        length = build.call("sqrt", u * u + v * v) / scale
        return build.select((abs(x) == math.inf) | (abs(y) == math.inf), math.inf, length)

    return real_function("hypot", formula, a, b)


def _intrinsic(name: str, meaning: str) -> Operator:
    def function(x: Tensor) -> Tensor:
        return real_function(name, partial(build.call, name), x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning
    return operator(function)


sqrt = _intrinsic("sqrt", "The square root.")
exp = _intrinsic("exp", "`e` to the power of `x`.")
exp2 = _intrinsic("exp2", "2 to the power of `x`.")
expm1 = _intrinsic("expm1", "`exp(x) - 1`, accurate near zero.")
log = _intrinsic("log", "The natural logarithm.")
log2 = _intrinsic("log2", "The logarithm to base 2, exact at its powers.")
log10 = _intrinsic("log10", "The logarithm to base 10, exact at its powers.")
log1p = _intrinsic("log1p", "`log(1 + x)`, accurate near zero.")
erf = _intrinsic("erf", "The error function.")
erfc = _intrinsic("erfc", "`1 - erf(x)`, accurate for large `x`.")
sin = _intrinsic("sin", "The sine.")
cos = _intrinsic("cos", "The cosine.")
tan = _intrinsic("tan", "The tangent.")
asin = _intrinsic("asin", "The inverse sine.")
acos = _intrinsic("acos", "The inverse cosine.")
atan = _intrinsic("atan", "The inverse tangent.")
sinh = _intrinsic("sinh", "The hyperbolic sine.")
cosh = _intrinsic("cosh", "The hyperbolic cosine.")
tanh = _intrinsic("tanh", "The hyperbolic tangent.")
asinh = _intrinsic("asinh", "The inverse hyperbolic sine.")
acosh = _intrinsic("acosh", "The inverse hyperbolic cosine.")
atanh = _intrinsic("atanh", "The inverse hyperbolic tangent.")
floor = _intrinsic("floor", "The nearest whole number that is not above `x`.")
ceil = _intrinsic("ceil", "The nearest whole number that is not below `x`.")
trunc = _intrinsic("trunc", "The nearest whole number that is no further from zero than `x`.")
round = _intrinsic("round", "The nearest whole number. Halves go to the even one.")  # noqa: A001
