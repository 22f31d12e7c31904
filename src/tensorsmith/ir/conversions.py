"""The casts that not every processor has, as operations that all have."""

from __future__ import annotations

import numpy as np

from tensorsmith.ir.build import cast, const, maximum, minimum, reinterpret, select
from tensorsmith.ir.dtype import BFLOAT16, FLOAT32, FLOAT64, INT32, UINT16, DType
from tensorsmith.ir.expr import Call, Expr
from tensorsmith.ir.intrinsics import CAST_IN_RANGE

# A float16 has this many fewer bits of fraction than a float32, and a smaller exponent bias.
_DROPPED = 13
_REBIAS = (127 - 15) << 23
_INFINITY, _NAN = 0x7C00, 0x7E00


def expand_cast(dtype: DType, x: Expr) -> Expr | None:
    """`x` as `dtype`, or None if the back end converts it directly."""
    if x.dtype.is_half and dtype is FLOAT32:
        bits = cast(INT32, reinterpret(UINT16, x))
        return reinterpret(FLOAT32, bits << 16 if x.dtype is BFLOAT16 else _from_float16(bits))
    if x.dtype is FLOAT32 and dtype.is_half:
        bits = _to_bfloat16(x) if dtype is BFLOAT16 else _to_float16(x)
        return reinterpret(dtype, cast(UINT16, bits))
    if x.dtype is FLOAT64 and dtype.is_half:
        return cast(dtype, _round_to_odd(x))
    if dtype is BFLOAT16 and x.dtype.is_integer and x.dtype.bits > 16:
        return cast(dtype, cast(FLOAT32, _shorten_to_odd(x)))
    if x.dtype.is_half or dtype.is_half:
        return cast(dtype, cast(FLOAT32, x))
    if x.dtype.is_float and dtype.is_integer:
        return _saturate(dtype, x)
    return None


def _from_float16(bits: Expr) -> Expr:
    magnitude = bits & 0x7FFF
    normal = (magnitude << _DROPPED) + _REBIAS
    denormal = reinterpret(INT32, cast(FLOAT32, magnitude) * 2.0**-24)
    finite = select(magnitude < 0x400, denormal, normal)
    return select(magnitude < _INFINITY, finite, normal + _REBIAS) | (bits >> 15) << 31


def _round_to_even(bits: Expr, dropped: int) -> Expr:
    below_half = (1 << dropped - 1) - 1
    return (bits + below_half + (bits >> dropped & 1)) >> dropped


def _to_float16(x: Expr) -> Expr:
    size = abs(x)
    normal = _round_to_even(reinterpret(INT32, size) - _REBIAS, _DROPPED)
    # Floats near 0.5 are as far apart as float16 denormals, so the addition does the rounding.
    denormal = reinterpret(INT32, size + 0.5) & 0x7FF
    magnitude = select(size < 2.0**-14, denormal, minimum(normal, _INFINITY))
    return select(x != x, _NAN, magnitude) | (reinterpret(INT32, x) >> 16 & 0x8000)


def _to_bfloat16(x: Expr) -> Expr:
    bits = reinterpret(INT32, x)
    return select(x != x, bits >> 16 | 0x40, _round_to_even(bits, 16))


def _round_to_odd(x: Expr) -> Expr:
    """A float32 whose last bit says whether it is inexact, so that a second rounding is right."""
    nearest = cast(FLOAT32, x)
    back = cast(FLOAT64, nearest)
    toward_zero = reinterpret(INT32, nearest) - cast(INT32, abs(back) > abs(x))
    return reinterpret(FLOAT32, toward_zero | cast(INT32, back != x))


def _shorten_to_odd(x: Expr) -> Expr:
    """The same for a wide integer, which is left with no more digits than a float32 has."""
    x = cast(x.dtype.stored, x)
    for digits in range(24, min(x.dtype.bits, 53), 14):
        last = 1 << digits - 10
        spare = x & last - 1
        x = select((abs(x) < 2**digits) | (spare == 0), x, (x ^ spare) | last)
    return x


def _saturate(dtype: DType, x: Expr) -> Expr:
    lowest, highest = dtype.limits
    ceiling = x.dtype.numpy.type(highest)
    is_exact = int(ceiling) == highest
    if not is_exact:
        ceiling = np.nextafter(ceiling, 0, dtype=x.dtype.numpy)
    clamped = select(x == x, minimum(maximum(x, lowest), float(ceiling)), 0)
    # Processors convert to nothing narrower than 32 bits.
    result = cast(dtype, Call(INT32 if dtype.bits < 32 else dtype, CAST_IN_RANGE, (clamped,)))
    return result if is_exact else select(x > float(ceiling), const(highest, dtype), result)
