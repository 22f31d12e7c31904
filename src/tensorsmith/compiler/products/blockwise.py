"""Products of weights that are rounded in blocks, by an integer instruction.

The activations are rounded in the same blocks, each row by itself. A block's sum is then exact in
int32, and only that is scaled.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import add
from typing import Any

import numpy as np

from tensorsmith.compiler.ir.approximations import ROUNDER
from tensorsmith.compiler.ir.build import cast, maximum, reinterpret, select
from tensorsmith.compiler.ir.dtype import FLOAT32, INT32, UINT8, DType
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.ir.sizes import Shape, ceil_divide, estimate, product, ravel, unravel
from tensorsmith.compiler.lang.define import compute, reduce_axis
from tensorsmith.compiler.lang.loops import Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.reducers import sum_over
from tensorsmith.compiler.lang.sums import folded
from tensorsmith.compiler.ops.operator import operator
from tensorsmith.compiler.products.instructions import Instruction, cheapest_first
from tensorsmith.compiler.products.panels import Packing
from tensorsmith.compiler.products.plans import Blockwise
from tensorsmith.compiler.products.rounding import Parts
from tensorsmith.compiler.products.weight_formats import Format, Levels

_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)
_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))


def dot_for(stored: Format, dots: Sequence[Instruction]) -> Instruction | None:
    """The fastest instruction that multiplies signed activations by any levels of `stored`."""
    if not isinstance(levels := stored.decode, Levels):
        return None
    top = np.full((stored.block, 1), levels.top)
    signed = (dot for dot in dots if dot.statement and dot.left.kind == "int")
    exact = [dot for dot in signed if dot.is_exact_for(top - _shift(levels, dot))]
    return next(iter(cheapest_first([d for d in exact if d.right.bits == 8], stored.block)), None)


def _shift(levels: Levels, dot: Instruction) -> int:
    return 128 if levels.top > dot.right.limits[1] else 0


@operator
def round_blocks(x: Tensor, factors: Tensor | None, block: int, dtype: DType) -> Any:
    """The rows of `x * factors` as levels, with each block's scale and the sum of its levels."""
    (*lead, depth), b = x.shape, Loops("round_blocks")
    shape = product(lead), ceil_divide(depth, block)
    levels, scales, sums = b.output((*shape, block), dtype), b.output(shape), b.output(shape)
    with b.range(shape[0], kind="parallel") as row, b.range(shape[1]) as at:
        values, numbers = b.scratch(block, FLOAT32, "values"), b.scratch(block, INT32, "numbers")
        with b.range(block, kind="vectorized") as lane:
            step = at * block + lane
            value = cast(FLOAT32, x(*unravel(row, lead), step))
            value = value if factors is None else value * factors[step]
            values[lane] = select(step < depth, value, 0)
            # As integers, magnitudes keep their order, and a NaN is the largest.
            numbers[lane] = reinterpret(INT32, abs(values[lane]))
        largest = reinterpret(FLOAT32, folded(b, numbers, maximum))
        scales[row, at] = scale = b.let(maximum(largest / dtype.limits[1], _SMALLEST_SCALE))
        inverse = b.let(1 / scale)
        with b.range(block, kind="vectorized") as lane:
            numbers[lane] = reinterpret(INT32, values[lane] * inverse + ROUNDER) - _ROUNDER_BITS
            levels[row, at, lane] = numbers[lane]
        sums[row, at] = cast(FLOAT32, folded(b, numbers, add))
    return b.finish()


@operator
def blockwise_matmul(
    rounded: Sequence[Tensor],
    panels: Sequence[Tensor],
    choices: Tensor | None,
    packing: Packing,
    lead: Shape,
    dtype: DType,
) -> Tensor:
    """`packed_matmul`, given what `round_blocks` made of a matrix with the leading axes `lead`."""
    (levels, scales, sums), dot, stored = rounded, packing.instruction, packing.format.decode
    assert isinstance(stored, Levels)
    (rows, blocks, block), (_, count, *_, lanes) = levels.shape, panels[0].shape
    run, width, shift = dot.run, estimate(lanes) // dot.run, _shift(stored, dot)
    turn, b = reduce_axis(block // dot.steps), reduce_axis(blocks, "block")
    matrices = [] if choices is None else [rows]

    def parts(row: Sequence[Expr], step: Expr, f: Expr) -> Parts:
        taps = [] if choices is None else [choices(*row)]
        return stored.parts(step, *packing.planes(panels, 0, taps, f))

    def weight(*indices: Expr) -> Expr:
        *row, panel, at, lane = indices
        level = parts(row, at * run + lane % run, panel * width + lane // run)[0]
        return cast(dot.right, level ^ cast(UINT8, shift) if shift else level)

    weights = compute((*matrices, count, blocks * block // run, lanes), weight, "unpacked")

    def exact(row: Expr, b: Expr, f: Expr) -> Expr:
        def column(step: Expr) -> Expr:
            place = f // width, (b * block + step) // run, f % width * run + step % run
            return weights(*[row] * len(matrices), *place)

        return sum_over(packing.term(lambda step: levels[row, b, step], column, turn), turn)

    dots = compute((rows, blocks, count * width), exact, "dots")

    def element(row: Expr, f: Expr) -> Expr:
        _, zero, scale = parts([row], b * block, f)
        # No sum has two products, so C fuses in one way, and any tile gives a row the same bits.
        whole = cast(FLOAT32, dots[row, b, f]) - sums[row, b] * (zero - shift if shift else zero)
        return sum_over(whole * scales[row, b] * scale, b)

    flat = compute((rows, count * width), element, "product")
    Blockwise(dots, weights, tuple(panels), dot, packing.format, width, choices is None).of(flat)
    shape = (*lead, packing.columns)
    return compute(shape, lambda *i: cast(dtype, flat[ravel(i[:-1], lead), i[-1]]), "matmul")
