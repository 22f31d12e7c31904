"""The table of the ways to store weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from tensorsmith.compiler.ir.build import cast, const
from tensorsmith.compiler.ir.dtype import BFLOAT16, FLOAT16, FLOAT32, INT32, DType
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.products import rounding
from tensorsmith.compiler.products.rounding import BLOCK, LARGEST, Array, Parts, Plane


@dataclass(frozen=True)
class Format:
    """Stores each `block` of consecutive steps of a column in `bytes` bytes.

    `encode(weights)` turns whole blocks of `weights[..., step, column]` into planes, which are
    arrays `[..., entry, column]`. `decode(step, *planes)` is the expression for one weight, given
    each plane's column as a function of the entry. It is shortest where `period` steps are written
    out. Weights must be below `largest`, and a vocabulary takes the `finer` format. The steps of a
    matrix are `balanced` first, by a factor for each that the activations then carry.
    """

    name: str
    block: int
    bytes: int
    encode: Callable[[Array], Sequence[Array]] = field(repr=False)
    decode: Callable[..., Expr] = field(repr=False)
    period: int = 1
    largest: float = math.inf
    finer: str | None = None
    balanced: bool = False


@dataclass(frozen=True)
class Levels:
    """A `decode` that an integer instruction can do without: `parts` gives a uint8 level up to
    `top`, and the zero and the scale of its block."""

    parts: Callable[..., Parts]
    top: int

    def __call__(self, step: Expr, *planes: Plane) -> Expr:
        level, zero, scale = self.parts(step, *planes)
        return (cast(FLOAT32, cast(INT32, level)) - zero) * scale


@cache
def plain(dtype: DType, block: int = 1) -> Format:
    """Each weight by itself, as a `dtype`."""
    name = f"{dtype.kind.replace('float', 'f')}{dtype.bits}"
    largest = 65520 if dtype is FLOAT16 else math.inf
    encode = partial(_converted, dtype)
    return Format(name, block, block * dtype.size, encode, _as_stored, largest=largest)


def _converted(dtype: DType, weights: Array) -> list[Array]:
    return [weights.astype(dtype.numpy, copy=False)]


def _as_stored(step: Expr, weights: Plane) -> Expr:
    return weights(step)


@cache
def linear(dtype: DType, bits: int, block: int, zero: float | None, *, rounds: bool) -> Format:
    """A model's own weights of type `dtype`: levels of 4, 6 or 8 `bits`, and for each `block` or
    else each column a scale and, unless all have one `zero`, a zero point. With `rounds`, the
    levels are unsigned and the model allows an integer product."""
    size, name = block or BLOCK, f"{bits} bits by {block}"
    parts = partial(_own_parts, bits, block, zero)
    decode = Levels(parts, 2**bits - 1)
    exact = decode if rounds else partial(_rounded_to, dtype, decode)
    return Format(name, size, -(-size * bits // 8), _given, exact, period={4: 8, 6: 16, 8: 1}[bits])


def _given(weights: Array) -> list[Array]:
    raise AssertionError("only a model has these planes")


def _own_parts(
    bits: int, block: int, zero: float | None, step: Expr, levels: Plane, *tables: Plane
) -> Parts:
    scale, *zeros = (cast(FLOAT32, table(step // block if block else step * 0)) for table in tables)
    level = {4: rounding.nibble, 6: rounding.sextet, 8: _as_stored}[bits](step, levels)
    return level, zeros[0] if zero is None else const(zero), scale


def _rounded_to(dtype: DType, decode: Levels, step: Expr, *planes: Plane) -> Expr:
    return cast(dtype, decode(step, *planes))


def _levels(
    name: str, encode: Callable[[Array], list[Array]], parts: Callable[..., Parts], **rest: Any
) -> Format:
    bits = int(name[1:])
    decode = Levels(parts, 2**bits - 1)
    return Format(name, BLOCK, BLOCK * bits // 8 + 2, encode, decode, largest=LARGEST, **rest)


FORMATS = {
    row.name: row
    for row in (
        *map(plain, (FLOAT32, FLOAT16, BFLOAT16)),
        _levels("q8", rounding.encode_q8, rounding.parts_of_q8),
        _levels("q6", rounding.encode_q6, rounding.parts_of_q6, period=16),
        _levels(
            "q4", rounding.encode_q4, rounding.parts_of_q4, period=8, finer="q6", balanced=True
        ),
    )
}
