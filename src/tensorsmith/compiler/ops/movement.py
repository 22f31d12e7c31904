"""Operators that move elements without computing new ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorsmith.common.errors import ArgumentError, ShapeError
from tensorsmith.compiler.ir.build import (
    Operand,
    all_of,
    any_of,
    cast,
    const,
    maximum,
    minimum,
    select,
)
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.simplify import Simplifier, simplify
from tensorsmith.compiler.ir.sizes import (
    format_shape,
    larger,
    normal,
    product,
    ravel,
    same_size,
    unravel,
)
from tensorsmith.compiler.lang.define import compute
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.broadcasting import broadcast_load, broadcast_shape
from tensorsmith.compiler.ops.operator import operator, require, require_equal
from tensorsmith.compiler.ops.validate import common_dtype, normal_axes, normal_axis, require_rank


@operator
def copy(x: Tensor) -> Tensor:
    """The same elements."""
    return compute(x.shape, lambda *i: x[i], "copy")


@operator
def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """The elements of `x` in row-major order, as `shape`. One size may be -1: whatever is left."""
    sizes = list(map(normal, shape))
    unknown = [at for at, size in enumerate(sizes) if isinstance(size, int) and size < 0]
    if unknown:
        known = product(size for at, size in enumerate(sizes) if at != unknown[0])
        if len(unknown) > 1 or sizes[unknown[0]] != -1 or same_size(known, 0):
            raise ShapeError(f"the shape {format_shape(sizes)} does not determine its open size")
        sizes[unknown[0]] = _quotient(product(x.shape), known)
    what = (
        f"the number of elements to reshape from {format_shape(x.shape)} to {format_shape(shape)}"
    )
    require_equal(product(x.shape), product(sizes), what)
    if same_size(product(sizes), 0):
        return compute(sizes, lambda *_: const(0, x.dtype), "reshape")
    runs = _matching_runs(list(x.shape), sizes)

    def element(*indices: Expr) -> Expr:
        supply = iter(indices)
        positions = (ravel([next(supply) for _ in new], new) for _, new in runs)
        parts = (unravel(at, old) for at, (old, _) in zip(positions, runs, strict=True))
        return x(*(simplify(index) for part in parts for index in part))

    return compute(sizes, element, "reshape")


def _matching_runs(old: list[Dim], new: list[Dim]) -> list[tuple[list[Dim], list[Dim]]]:
    """Cuts two shapes into runs of axes with equally many elements, which keeps indices simple."""
    for side in (1, -1):
        counts = {product(new[::side][:n]): n for n in range(len(new), -1, -1)}
        for m in range(1, len(old) + 1):
            n = counts.get(product(old[::side][:m]))
            if n is not None and m + n < len(old) + len(new):
                a, b = (m, n) if side == 1 else (len(old) - m, len(new) - n)
                return _matching_runs(old[:a], new[:b]) + _matching_runs(old[a:], new[b:])
    return [(old, new)]


def _quotient(total: Dim, known: Dim) -> Dim:
    exact = normal(total // known)
    return exact if same_size(exact * known, total) else normal(total // larger(known, 1))


@operator
def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` without `axes`, each of which has size 1."""
    dropped = normal_axes(axes, x.ndim)
    for at in dropped:
        require(x.shape[at] == 1, f"cannot squeeze axis {at}, which has size {{}}", x.shape[at])
    kept = [at for at in range(x.ndim) if at not in dropped]

    def element(*indices: Expr) -> Expr:
        return x(*(0 if at in dropped else indices[kept.index(at)] for at in range(x.ndim)))

    return compute([x.shape[at] for at in kept], element, "squeeze")


@operator
def broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`x`, repeated along new leading axes and along those of size 1 until it has `shape`."""
    require_rank(x, "the input", 0, len(shape))
    for size, whole in zip(x.shape, shape[len(shape) - x.ndim :], strict=True):
        require(any_of(size == whole, size == 1), "cannot broadcast size {} to {}", size, whole)
    return compute(shape, lambda *i: broadcast_load(x, i, shape), "broadcast")


@operator
def expand(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`x`, broadcast together with a tensor of `shape`."""
    full = broadcast_shape(x.shape, shape)
    return compute(full, lambda *i: broadcast_load(x, i, full), "expand")


@operator
def tile(x: Tensor, repeats: Sequence[Dim]) -> Tensor:
    """`x`, repeated `repeats[axis]` times along each axis."""
    if len(repeats) != x.ndim:
        raise ShapeError(f"expected a count for each of {x.ndim} axes, got {len(repeats)}")
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]

    def source(index: Expr, size: Dim, count: Dim) -> Expr:
        return index if same_size(count, 1) or same_size(size, 0) else simplify(index % size)

    return compute(shape, lambda *i: x(*map(source, i, x.shape, repeats)), "tile")


@operator
def triangle(x: Tensor, offset: Dim = 0, upper: bool = True) -> Tensor:
    """The matrices of `x` with zeros below, or else above, the diagonal `offset` above the main."""
    require_rank(x, "the input", 2, float("inf"))

    def element(*i: Expr) -> Expr:
        distance = i[-1] - i[-2]
        return select(distance >= offset if upper else distance <= offset, x[i], const(0, x.dtype))

    return compute(x.shape, element, "triangle")


@operator
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Axis `i` of the result is axis `axes[i]` of `x`. By default the axes are reversed."""
    order = normal_axes(axes, x.ndim)[:: -1 if axes is None else 1]
    if len(order) != x.ndim:
        raise ShapeError(f"{order} is no order of the axes of shape {format_shape(x.shape)}")
    shape = [x.shape[axis] for axis in order]
    return compute(shape, lambda *i: x(*(i[order.index(at)] for at in range(x.ndim))), "transpose")


@operator
def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`tensors` one after the other along `axis`."""
    common_dtype(*tensors)
    first = tensors[0]
    axis = normal_axis(axis, first.ndim)
    starts: list[Dim] = [0]
    for x in tensors:
        if x.ndim != first.ndim:
            raise ShapeError(
                f"cannot join shapes {format_shape(first.shape)} and {format_shape(x.shape)}"
            )
        for at in set(range(x.ndim)) - {axis}:
            require_equal(x.shape[at], first.shape[at], f"the size of axis {at}")
        starts.append(normal(starts[-1] + x.shape[axis]))

    def pick(indices: Sequence[Expr], low: int, high: int) -> Expr:
        if high - low == 1:
            return tensors[low](*indices[:axis], indices[axis] - starts[low], *indices[axis + 1 :])
        middle = (low + high) // 2
        before, after = pick(indices, low, middle), pick(indices, middle, high)
        return select(indices[axis] < starts[middle], before, after)

    shape = (*first.shape[:axis], starts[-1], *first.shape[axis + 1 :])
    return compute(shape, lambda *i: pick(i, 0, len(tensors)), "concatenate")


@operator
def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`tensors` one after the other along a new `axis`."""
    axis = normal_axis(axis, tensors[0].ndim + 1)
    parts = [reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in tensors]
    result: Tensor = concatenate(parts, axis)
    return result


@operator
def pad(
    x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: Operand = 0, mode: str = "constant"
) -> Tensor:
    """`x` with `widths[axis] = (before, after)` more elements. A negative width crops.

    They are `value` or, in the modes "edge", "reflect" and "wrap", those of `x` as in NumPy.
    """
    if len(widths) != x.ndim:
        raise ArgumentError(
            f"expected a pair of widths for each of {x.ndim} axes, got {len(widths)}"
        )
    if mode != "constant" and mode not in _BORDERS:
        raise ArgumentError(f"the mode is constant, {', '.join(_BORDERS)}, not {mode!r}")
    shape = [normal(n + before + after) for n, (before, after) in zip(x.shape, widths, strict=True)]
    for size in shape:
        require(size >= 0, "padding leaves the size {}", size)

    def border(index: Expr, size: Dim, width: tuple[Dim, Dim]) -> Expr:
        if all(Simplifier().proves(side <= 0) for side in width):
            return index
        # Cropping comes first, so the border repeats only what is left.
        first, cut = larger(-width[0], 0), larger(-width[1], 0)
        left = normal(size - first - cut)
        empty = size + width[0] + width[1] == 0
        require(any_of(left > 0, empty), f"an empty axis has nothing to {mode}")
        return simplify(first + _BORDERS[mode](index - first, larger(left, 1)))

    def element(*indices: Expr) -> Expr:
        source = [index - before for index, (before, _) in zip(indices, widths, strict=True)]
        if mode != "constant":
            return x(*map(border, source, x.shape, widths))
        inside = (all_of(i >= 0, i < size) for i, size in zip(source, x.shape, strict=True))
        return select(simplify(all_of(*inside)), x(*source), cast(x.dtype, value))

    return compute(shape, element, "padded")


def _reflect(index: Expr, size: Dim) -> Expr:
    period = larger(2 * size - 2, 1)
    return minimum(minimum(index % period, period - index % period), size - 1)


_BORDERS: dict[str, Callable[[Expr, Dim], Expr]] = {
    "edge": lambda index, size: maximum(minimum(index, size - 1), 0),
    "reflect": _reflect,
    "wrap": lambda index, size: index % size,
}
