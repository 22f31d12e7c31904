"""Operators that move elements without computing new ones."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.errors import ArgumentError, ShapeError
from tensorsmith.ir.build import all_of, const, select
from tensorsmith.ir.expr import Dim, Expr
from tensorsmith.ir.simplify import simplify
from tensorsmith.ir.sizes import format_shape, larger, normal, product, ravel, same_size, unravel
from tensorsmith.lang.define import compute
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.operator import operator, require, require_equal
from tensorsmith.ops.validate import common_dtype, normal_axes, normal_axis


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
    return compute(
        sizes, lambda *i: x[tuple(map(simplify, unravel(ravel(i, sizes), x.shape)))], "reshape"
    )


def _quotient(total: Dim, known: Dim) -> Dim:
    exact = normal(total // known)
    return exact if same_size(exact * known, total) else normal(total // larger(known, 1))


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
def pad(x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: float = 0) -> Tensor:
    """`x` with `widths[axis] = (before, after)` elements of `value`. A negative width crops."""
    if len(widths) != x.ndim:
        raise ArgumentError(
            f"expected a pair of widths for each of {x.ndim} axes, got {len(widths)}"
        )
    shape = [normal(n + before + after) for n, (before, after) in zip(x.shape, widths, strict=True)]
    for size in shape:
        require(size >= 0, "padding leaves the size {}", size)

    def element(*indices: Expr) -> Expr:
        source = [index - before for index, (before, _) in zip(indices, widths, strict=True)]
        inside = (all_of(i >= 0, i < size) for i, size in zip(source, x.shape, strict=True))
        return select(simplify(all_of(*inside)), x(*source), const(value, x.dtype))

    return compute(shape, element, "padded")
