"""Random numbers. Each is a hash of a seed and its position, so it needs no state, and is the same
for any schedule, target and number of threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorsmith.common.errors import ArgumentTypeError
from tensorsmith.compiler.ir.build import as_index, call, cast, const, maximum, select
from tensorsmith.compiler.ir.dtype import FLOAT64, INT32, INT64, DType, as_dtype
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.sizes import ravel
from tensorsmith.compiler.lang.define import compute
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.broadcasting import elementwise
from tensorsmith.compiler.ops.operator import operator
from tensorsmith.compiler.ops.precision import working_dtype
from tensorsmith.compiler.ops.reductions import argmax
from tensorsmith.compiler.ops.validate import require_float, require_rank

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def _mix(bits: Expr) -> Expr:
    """The output function of Steele, Lea and Flood's SplitMix64."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _fraction(seed: Tensor, position: Dim, dtype: DType) -> Expr:
    """A number in [0, 1) that `dtype` holds exactly, in its working type."""
    require_rank(seed, "the seed", 0)
    if not dtype.is_float:
        raise ArgumentTypeError(f"random numbers are floats, got {dtype}")
    count = cast("uint64", as_index(position + 1))
    bits = _mix(_mix(cast("uint64", seed())) + count * const(0x9E3779B97F4A7C15, "uint64"))
    kept = _SIGNIFICANT_BITS[dtype]
    whole = cast(INT64 if dtype is FLOAT64 else INT32, bits >> (64 - kept))
    return cast(working_dtype(dtype), whole) * 2.0**-kept


@operator
def offspring(seed: Tensor, number: Dim) -> Tensor:
    """One of many seeds that are unrelated to each other, of which the first is `seed`."""
    return compute((), lambda: seed() ^ _mix(cast("uint64", as_index(number))), "seed")


@operator
def uniform(
    seed: Tensor, shape: Sequence[Dim], dtype: Any = "float32", low: float = 0, high: float = 1
) -> Tensor:
    """Numbers spread evenly from `low` to `high`."""

    def element(*indices: Expr) -> Expr:
        fraction = _fraction(seed, ravel(indices, shape), as_dtype(dtype))
        return cast(dtype, fraction * (high - low) + low)

    return compute(shape, element, "uniform")


@operator
def normal(
    seed: Tensor, shape: Sequence[Dim], dtype: Any = "float32", mean: float = 0, scale: float = 1
) -> Tensor:
    """Normally distributed numbers, by the method of Box and Muller."""

    def element(*indices: Expr) -> Expr:
        first, working = ravel(indices, shape) * 2, working_dtype(as_dtype(dtype))
        radius = call("sqrt", call("log", 1 - _fraction(seed, first, working)) * -2)
        angle = _fraction(seed, first + 1, working) * math.tau
        return cast(dtype, radius * call("cos", angle) * scale + mean)

    return compute(shape, element, "normal")


@operator
def bernoulli(seed: Tensor, probability: Tensor) -> Tensor:
    """True with the given `probability`."""
    require_float(probability)
    draws = uniform(seed, probability.shape, working_dtype(probability.dtype))
    return elementwise("bernoulli", lambda draw, p: draw < p, draws, probability)


@operator
def categorical(seed: Tensor, logits: Tensor, samples: Dim) -> Tensor:
    """For each row, `samples` classes drawn with the probabilities `softmax(logits)`."""
    require_float(logits)
    require_rank(logits, "the input", 2)
    rows, classes = logits.shape
    draws = uniform(seed, (rows, samples, classes), working_dtype(logits.dtype))

    # With Gumbel noise added, each logit is the largest with just that probability.
    def noisy(row: Expr, sample: Expr, c: Expr) -> Expr:
        draw = maximum(draws[row, sample, c], 2.0**-60)
        return logits[row, c] - call("log", -call("log", draw))

    return argmax(compute(draws.shape, noisy, "noisy"), axis=2)  # type: ignore[no-any-return]


@operator
def dropout(seed: Tensor, x: Tensor, ratio: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with about the fraction `ratio` set to zero and the rest scaled up, and what is kept."""
    require_float(x)
    require_rank(ratio, "the ratio", 0)
    draws = uniform(seed, x.shape, working_dtype(x.dtype))
    share = cast(draws.dtype, ratio())
    kept = elementwise("kept", lambda draw: draw >= share, draws)
    scaled = elementwise(
        "dropout", lambda v, keep: cast(x.dtype, select(keep, v / (1 - share), 0)), x, kept
    )
    return scaled, kept
