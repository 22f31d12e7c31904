"""Transposed convolution, as one ordinary convolution and an interleave.

With stride `s`, the outputs `q * s + p` of one phase `p` read every `s`-th tap of the kernel, so
each phase is a convolution with stride 1. All phases run at once, as further filters. Where the
stride does not divide the kernel, zeros fill it up, which spreads a NaN one step further.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from tensorsmith.errors import ArgumentError, ShapeError
from tensorsmith.ir.build import all_of, const, select
from tensorsmith.ir.expr import Dim, Expr
from tensorsmith.ir.simplify import simplify
from tensorsmith.ir.sizes import ceil_divide, larger, normal, product, ravel, smaller, unravel
from tensorsmith.lang.define import compute
from tensorsmith.lang.loops import Loops
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.convolution import conv
from tensorsmith.ops.operator import operator, require, require_equal
from tensorsmith.ops.precision import converted, working_dtype
from tensorsmith.ops.validate import per_axis, require_rank
from tensorsmith.ops.windows import Pads, Steps, Window


def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    strides: Steps = 1,
    pads: Pads = 0,
    dilations: Steps = 1,
    groups: int = 1,
    output_padding: Steps = 0,
) -> Any:
    """Spread `x[n, c, ...]` through `weight[c, filters // groups, ...]`, and add `bias[filters]`.

    `pads` crop the result, and `output_padding` lengthens the end of each axis.
    """
    require_rank(x, "the input", 3, math.inf)
    require_rank(weight, "the weight", x.ndim)
    window = Window.over(x.shape[2:], weight.shape[2:], strides, pads, dilations)
    extra = per_axis(output_padding, x.ndim - 2, "output_padding", least=0)
    sizes = [normal(size + more) for size, more in zip(window.cropped_spread(), extra, strict=True)]
    return spread_through(x, weight, bias, window, window.before, sizes, groups)


def spread_through(
    x: Any,
    weight: Any,
    bias: Any,
    window: Window,
    starts: Sequence[Dim],
    sizes: Sequence[Dim],
    groups: int,
) -> Any:
    """`sizes` elements from `starts` on of the uncropped transposed convolution, or beyond it."""
    if not isinstance(groups, int) or groups < 1:
        raise ArgumentError(f"groups must be a positive integer, got {groups!r}")
    # An axis with a single phase leaves its dilation to the convolution, which skips the gaps.
    kept = [d if s == 1 else 1 for s, d in zip(window.strides, window.dilations, strict=True)]
    gaps = [d // k for d, k in zip(window.dilations, kept, strict=True)]
    filters = phase_filters(weight, window.strides, gaps, groups)
    before, after, offsets = [], [], []
    for at, stride in enumerate(window.strides):
        halo = (filters.shape[2 + at] - 1) * kept[at]
        skipped = smaller(starts[at] // stride, halo)
        offsets.append(normal(starts[at] - skipped * stride))
        steps = larger(ceil_divide(offsets[at] + sizes[at], stride), 1)
        before.append(normal(halo - skipped))
        after.append(larger(steps + skipped - window.sizes[at], 0))
    if bias is not None:
        bias = phase_bias(bias, math.prod(window.strides), groups)
    phases = conv(x, filters, bias, pads=[*before, *after], dilations=kept, groups=groups)
    return interleave_phases(phases, window.strides, offsets, sizes, groups)


@operator
def phase_filters(
    weight: Tensor, strides: Sequence[int], dilations: Sequence[int], groups: int
) -> Tensor:
    """The filters of all phases, in the order group, phase, filter."""
    channels, width, *kernel = weight.shape
    require(channels % groups == 0, "{} channels do not divide into {} groups", channels, groups)
    depth = normal(channels // groups)
    axes = list(zip(kernel, strides, dilations, strict=True))
    counts = [ceil_divide((size - 1) * dilation + 1, stride) for size, stride, dilation in axes]

    def element(f: Expr, c: Expr, *taps: Expr) -> Expr:
        group, *phase, member = unravel(f, (groups, *strides, width))
        source, present = [], []
        for at, (size, stride, dilation) in enumerate(axes):
            place = phase[at] + (counts[at] - 1 - taps[at]) * stride
            source.append(place // dilation)
            present += [place % dilation == 0, place // dilation < size]
        tap = weight(group * depth + c, member, *source)
        return select(simplify(all_of(*present)), tap, const(0, weight.dtype))

    return compute((groups * math.prod(strides) * width, depth, *counts), element, "phase_filters")


@operator
def phase_bias(bias: Tensor, phases: int, groups: int) -> Tensor:
    """`bias`, repeated to match `phase_filters`."""
    require_rank(bias, "the bias", 1)
    width = normal(bias.shape[0] // groups)
    require_equal(bias.shape[0], width * groups, "the length of the bias")
    return compute(
        (bias.shape[0] * phases,), lambda f: bias[f // (phases * width) * width + f % width], "bias"
    )


@operator
def interleave_phases(
    x: Tensor, strides: Sequence[int], offsets: Sequence[Dim], sizes: Sequence[Dim], groups: int
) -> Tensor:
    """Move the phases from the channels of `x` into space, and keep `sizes` from `offsets` on."""
    width = normal(x.shape[1] // (groups * math.prod(strides)))
    for size in sizes:
        require(size > 0, "the result would have the size {}", size)

    def element(n: Expr, f: Expr, *position: Expr) -> Expr:
        places = [index + offset for index, offset in zip(position, offsets, strict=True)]
        phase = [place % stride for place, stride in zip(places, strides, strict=True)]
        steps = [place // stride for place, stride in zip(places, strides, strict=True)]
        channel = ravel((f // width, *phase, f % width), (groups, *strides, width))
        return x(n, simplify(channel), *steps)

    return compute((x.shape[0], groups * width, *sizes), element, "interleaved")


@operator
def fold_blocks(
    x: Tensor,
    sizes: Sequence[Dim],
    kernel: Sequence[Dim],
    *,
    strides: Steps = 1,
    pads: Pads = 0,
    dilations: Steps = 1,
) -> Tensor:
    """Add the blocks `x[n, channel * tap, position]` into images of `sizes` where they lay."""
    require_rank(x, "the blocks", 3)
    if len(sizes) != len(kernel):
        raise ShapeError(f"an image of {len(sizes)} axes cannot have blocks of {len(kernel)}")
    window = Window.over(tuple(sizes), tuple(kernel), strides, pads, dilations)
    grid, count = window.output(), product(kernel)
    channels = normal(x.shape[1] // larger(count, 1))
    require_equal(x.shape[1], channels * count, "the elements of a block")
    require_equal(x.shape[2], product(grid), "the number of blocks")
    b = Loops("folded")
    images = b.output((x.shape[0], channels, *sizes), working_dtype(x.dtype))
    images.fill(0)
    with ExitStack() as loops:
        n, c, *rest = (
            loops.enter_context(b.range(size)) for size in (x.shape[0], channels, *kernel, *grid)
        )
        taps, position = rest[: len(kernel)], rest[len(kernel) :]
        place, inside = window.unpadded(position, taps)
        with b.if_(inside):
            images[n, c, *place] += x[n, c * count + ravel(taps, kernel), ravel(position, grid)]
    folded: Tensor = b.finish()
    return converted(folded, x.dtype)
