"""Linear quantisation: a real number is `(integer - zero_point) * scale`.

A scale or a zero point is one number, a vector along `axis`, or, with `block`, a tensor that has
one entry for each run of that many elements along `axis`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError
from tensorsmith.compiler.ir.approximations import ROUNDER
from tensorsmith.compiler.ir.build import call, cast, const, maximum, minimum, reinterpret, select
from tensorsmith.compiler.ir.dtype import FLOAT32, INT32, UINT8, DType, as_dtype
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.ir.sizes import ceil_divide, product, same_size
from tensorsmith.compiler.lang.define import compute
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops import reductions
from tensorsmith.compiler.ops.broadcasting import elementwise
from tensorsmith.compiler.ops.operator import Operator, operator, require_equal
from tensorsmith.compiler.ops.precision import converted, working_dtype
from tensorsmith.compiler.ops.validate import common_dtype, normal_axis, require_float, require_rank


def _entry(table: Tensor, x: Tensor, indices: Sequence[Expr], axis: int, block: int) -> Expr:
    """The scale or zero point for element `indices` of `x`."""
    what = "the scale or zero point"
    if block < 0:
        raise ArgumentError(f"the block size cannot be negative, got {block}")
    if same_size(product(table.shape), 1):
        return table(*[0] * table.ndim)
    axis = normal_axis(axis, x.ndim)
    if not block:
        require_rank(table, what, 1)
        require_equal(table.shape[0], x.shape[axis], f"the length of {what}")
        return table[indices[axis]]
    require_rank(table, what, x.ndim)
    for at, (found, size) in enumerate(zip(table.shape, x.shape, strict=True)):
        require_equal(
            found, ceil_divide(size, block) if at == axis else size, f"the size of {what}"
        )
    return table(*indices[:axis], indices[axis] // block, *indices[axis + 1 :])


def _require_integers(x: Tensor, zero_point: Tensor | None) -> None:
    if not common_dtype(x, zero_point).is_integer:
        raise ArgumentTypeError(f"quantised numbers must be integers, got {x.dtype}")


@operator
def quantize(
    x: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    dtype: Any,
    axis: int = 1,
    block: int = 0,
) -> Tensor:
    """`round(x / scale) + zero_point`, kept within the range of `dtype`. Halves round to even."""
    if not as_dtype(dtype).is_integer:
        raise ArgumentTypeError(f"quantised numbers must be integers, got {dtype}")
    return _quantized(x, scale, zero_point, as_dtype(dtype), axis, block)


@operator
def quantize_to_floats(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block: int
) -> Tensor:
    """`x / scale + zero_point`, which is not yet rounded."""
    return _quantized(x, scale, zero_point, working_dtype(x.dtype), axis, block)


def _quantized(
    x: Tensor, scale: Tensor | None, zero: Tensor | None, dtype: DType, axis: int, block: int
) -> Tensor:
    require_float(x, scale)

    def element(*indices: Expr) -> Expr:
        value = (
            x(*indices) if scale is None else x(*indices) / _entry(scale, x, indices, axis, block)
        )
        level = cast(working_dtype(x.dtype), value)
        level = level if dtype.is_float else call("round", level)
        if zero is not None:
            level = level + _entry(zero, x, indices, axis, block)
        return cast(dtype, level)

    return compute(x.shape, element, "quantize")


@operator
def requantize(
    x: Tensor, factor: Tensor, zero_point: Tensor | None, dtype: DType, levels: Sequence[int]
) -> Tensor:
    """`quantize` to 8 bits, by the inverse of one scale and within the two `levels`. It takes a
    third of the instructions, and a NaN gives some level or other."""

    def element(value: Expr, inverse: Expr, zero: Expr | int) -> Expr:
        low, high = (ROUNDER + end - cast(FLOAT32, zero) for end in levels)
        level = minimum(maximum(value * inverse + ROUNDER, low), high)
        return cast(dtype, reinterpret(INT32, level) + cast(INT32, zero))

    return elementwise("requantize", element, x, factor, 0 if zero_point is None else zero_point)


@operator
def dequantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, axis: int = 1, block: int = 0
) -> Tensor:
    """`(x - zero_point) * scale`, in the type of `scale`."""
    _require_integers(x, zero_point)
    return _dequantized(x, scale, zero_point, axis, block)


@operator
def dequantize_weights(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block: int, rounds: bool
) -> Tensor:
    """`dequantize`, where levels and zero points may be floats. With `rounds`, the model allows a
    product with the result to round its activations to int8, in the same blocks."""
    return _dequantized(x, scale, zero_point, axis, block)


def _dequantized(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block: int) -> Tensor:
    require_float(scale)
    wide = working_dtype(scale.dtype)

    def element(*indices: Expr) -> Expr:
        level = cast(wide if x.dtype.is_float else INT32, x(*indices))
        if zero is not None:
            entry = _entry(zero, x, indices, axis, block)
            level = level - (cast(wide, entry) if zero.dtype.is_float else entry)
        return cast(scale.dtype, cast(wide, level) * _entry(scale, x, indices, axis, block))

    return compute(x.shape, element, "dequantize")


@operator
def round_mantissa(x: Tensor, bits: int, smallest: float, largest: float, beyond: float) -> Tensor:
    """`x` rounded to a float with so many `bits` of mantissa, whose normal numbers reach from
    `smallest` to `largest`. A larger one becomes `beyond`, with its sign."""
    whole, fraction = as_dtype(f"int{x.dtype.bits}"), np.finfo(x.dtype.numpy).nmant

    def element(value: Expr) -> Expr:
        size = minimum(maximum(abs(value), smallest), 2 * largest)
        step = reinterpret(x.dtype, reinterpret(whole, size) >> fraction << fraction) * 2.0**-bits
        rounded = call("round", value / step) * step
        return select(abs(rounded) > largest, select(value < 0, -beyond, beyond), rounded)

    return elementwise("rounded", element, x)


@operator
def round_to_power(x: Tensor, mode: str, saturate: bool) -> Tensor:
    """float32 as a power of two from -127 to 127: the one `up`, `down` or `nearest`."""
    lowest, highest, unit = 1 << 22, 254 << 23, 1 << 23
    carry = {"up": unit - 1, "down": 0, "nearest": unit // 2}[mode]

    def element(value: Expr) -> Expr:
        size = reinterpret(INT32, abs(value))
        power = select(size <= lowest, 0, minimum(size, highest) + carry) & -unit
        is_lost = size > highest + unit if saturate else (size < lowest) | (size > highest)
        return select(is_lost, float("nan"), reinterpret(FLOAT32, maximum(power, lowest)))

    return elementwise("power", element, x)


@operator
def centre(x: Tensor, zero_point: Tensor | None) -> Tensor:
    """`x - zero_point` in int32, whose products and sums are exact. The zero point broadcasts."""
    _require_integers(x, zero_point)
    zero = 0 if zero_point is None else zero_point
    return elementwise("centre", lambda v, z: cast(INT32, v) - cast(INT32, z), x, zero)


@operator
def fit_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the zero point with which uint8 spans all of `x`, and zero."""
    require_float(x)
    low = minimum(cast(FLOAT32, reductions.min(x)()), 0)
    high = maximum(cast(FLOAT32, reductions.max(x)()), 0)
    scale = compute((), lambda: select(high == low, const(1.0), (high - low) / 255), "scale")
    return scale, compute((), lambda: cast(UINT8, call("round", -low / scale())), "zero_point")


@operator
def recode(x: Tensor, dtype: DType) -> Tensor:
    """8-bit levels in another type. If that cannot hold them, they move by 128, so that they mean
    the same with a zero point that is recoded too."""
    offset = dtype.limits[0] - x.dtype.limits[0] if dtype.bits == 8 else 0
    return elementwise("recode", lambda v: cast(dtype, cast(INT32, v) + offset), x)


@operator
def pool_levels(
    x: Tensor, zero_point: Tensor | None, pool: Operator, options: Sequence[tuple[str, Any]]
) -> Tensor:
    """An average of `x - zero_point`, whose sums are whole numbers and so exact in float32."""
    result: Tensor = pool(converted(centre(x, zero_point), FLOAT32), **dict(options))
    return result
