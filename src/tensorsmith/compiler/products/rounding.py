"""Rounds blocks of weights to a few evenly spaced levels, and reads them again.

A weight is `(level - zero) * scale`. Levels are unsigned, and those that share bytes are four steps
apart, so that one mask or shift gives an instruction the run of steps that it takes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorsmith.compiler.ir.build import cast, choose, const, reinterpret
from tensorsmith.compiler.ir.dtype import FLOAT32, INT32
from tensorsmith.compiler.ir.expr import Expr

Array: TypeAlias = NDArray[Any]
Plane: TypeAlias = Callable[[Expr], Expr]
Parts: TypeAlias = tuple[Expr, Expr, Expr]  # level, zero and scale

BLOCK = 32
# A scale is a positive float in 16 bits, with 6 of exponent. Adding this makes it a float32's.
_BIAS, _DROPPED = (127 - 39) << 23, 13
LARGEST = 2.0**21
# The last bits of a 4-bit block's scale are also its zero, in halves of a level.
_ZERO_BITS = 31
# Into how many steps to try cutting the span of a 4-bit block.
_SPANS = (14.5, 15.0, 15.5)


def _words(scales: Array) -> Array:
    return ((scales.view(np.int32) - _BIAS) >> _DROPPED).clip(0, 0xFFFE)


def _scales(words: Array) -> Array:
    return ((words << _DROPPED) + _BIAS).view(np.float32)


def _scale(word: Expr) -> Expr:
    return reinterpret(FLOAT32, (cast(INT32, word) << _DROPPED) + _BIAS)


def _in_blocks(weights: Array) -> Array:
    return weights.astype(np.float32, copy=False).reshape(-1, BLOCK, weights.shape[-1])


def _planes(weights: Array, levels: Array, words: Array) -> list[Array]:
    shape = (*weights.shape[:-2], -1, weights.shape[-1])
    return [levels.reshape(shape), words.astype(np.uint16).reshape(shape)]


def _around_zero(weights: Array, zero: int) -> tuple[Array, Array]:
    blocks = _in_blocks(weights)
    words = _words(np.abs(blocks).max(1, keepdims=True) / np.float32(zero - 1)) + 1
    return (np.rint(blocks / _scales(words)) + zero).astype(np.uint8), words


def encode_q8(weights: Array) -> list[Array]:
    return _planes(weights, *_around_zero(weights, 128))


def parts_of_q8(step: Expr, levels: Plane, words: Plane) -> Parts:
    return levels(step), const(128.0), _scale(words(step // BLOCK))


def encode_q6(weights: Array) -> list[Array]:
    levels, words = _around_zero(weights, 32)
    return _planes(weights, in_sextets(levels), words)


def parts_of_q6(step: Expr, levels: Plane, words: Plane) -> Parts:
    return sextet(step, levels), const(32.0), _scale(words(step // BLOCK))


def in_sextets(levels: Array) -> Array:
    """`levels[..., step, column]`, of a multiple of 16 steps. Three bytes have a level each, and
    their top bits make a fourth."""
    *lead, _, columns = levels.shape
    runs = levels.reshape(-1, 4, 4, columns)
    tops = runs[:, 3:] >> np.array([0, 2, 4], np.uint8)[:, None, None] << 6
    triples: Array = runs[:, :3] | tops
    return triples.reshape(*lead, -1, columns)


def sextet(step: Expr, triples: Plane) -> Expr:
    a, b, c = (triples(step // 16 * 12 + run * 4 + step % 4) for run in range(3))
    fourth = a >> 6 | b >> 4 & 12 | c >> 2 & 48
    return choose(step // 4 % 4, [a & 63, b & 63, c & 63, fourth])


def encode_q4(weights: Array) -> list[Array]:
    """Each block takes the best of a few grids. An error in a large weight does more harm."""
    blocks = _in_blocks(weights)
    low, high = (end(blocks, 1, keepdims=True, initial=0) for end in (np.min, np.max))
    harm = np.abs(blocks) + np.abs(blocks).mean(1, keepdims=True)

    def grid(steps: float) -> Array:
        words = _words((high - low) / np.float32(steps))
        halves = np.rint(15 - (high + low) / _scales(words)).clip(0, _ZERO_BITS).astype(np.int32)
        nearest = (words - halves + 16).clip(0, 0xFFFF) & ~_ZERO_BITS | halves
        return np.where(high == low, 0, nearest)

    def places(words: Array) -> Array:
        exact: Array = blocks * (1 / _scales(words))
        exact += (words & _ZERO_BITS).astype(np.float32) / 2
        return exact

    def error(words: Array) -> Array:
        missed = places(words)
        missed -= np.rint(missed).clip(0, 15)
        total: Array = np.einsum("bsc,bsc,bsc->bc", missed, missed, harm)[:, None]
        return total * np.square(_scales(words), dtype=np.float64)

    grids = [grid(steps) for steps in _SPANS]
    words = np.choose(np.argmin([*map(error, grids)], 0), grids)
    return _planes(weights, in_nibbles(np.rint(places(words)).clip(0, 15).astype(np.uint8)), words)


def parts_of_q4(step: Expr, levels: Plane, words: Plane) -> Parts:
    word = words(step // BLOCK)
    return nibble(step, levels), cast(FLOAT32, cast(INT32, word) & _ZERO_BITS) * 0.5, _scale(word)


def in_nibbles(levels: Array) -> Array:
    """`levels[..., step, column]`, of a multiple of eight steps, two to a byte."""
    *lead, _, columns = levels.shape
    runs = levels.reshape(*lead, -1, 2, 4, columns)
    pairs: Array = runs[..., 0, :, :] | runs[..., 1, :, :] << 4
    return pairs.reshape(*lead, -1, columns)


def nibble(step: Expr, pairs: Plane) -> Expr:
    pair = pairs(step // 8 * 4 + step % 4)
    return choose(step // 4 % 2, [pair & 15, pair >> 4])
