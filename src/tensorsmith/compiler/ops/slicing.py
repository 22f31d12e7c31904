"""Views of evenly spaced parts of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.compiler.ir.build import all_of, as_index, select
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.simplify import simplify
from tensorsmith.compiler.ir.sizes import same_size
from tensorsmith.compiler.lang.define import compute
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.operator import operator, require
from tensorsmith.compiler.ops.validate import normal_axes, normal_axis, replaced


@operator
def strided_slice(x: Tensor, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Tensor:
    """Elements `start, start + step, ...` along `axis`. All `count` of them must exist."""
    axis = normal_axis(axis, x.ndim)
    if same_size(x.shape[axis], 0):
        require(count == 0, "cannot take {} elements of none", count)
        count = 0

    def element(*indices: Expr) -> Expr:
        return x(*replaced(indices, axis, start + indices[axis] * step))

    return compute(replaced(x.shape, axis, count), element, "slice")


@operator
def narrow(x: Tensor, axis: int, start: Dim, count: Dim) -> Tensor:
    """`count` elements along `axis`, from `start` on."""
    size = x.shape[normal_axis(axis, x.ndim)]
    inside = all_of(start >= 0, count >= 0, start + count <= size)
    require(inside, "cannot take {} elements from position {} of {}", count, start, size)
    result: Tensor = strided_slice(x, axis, start, count)
    return result


@operator
def take_one(x: Tensor, index: Dim, axis: int = 0) -> Tensor:
    """`x` at `index` along `axis`, without that axis. A negative index counts from the end."""
    axis = normal_axis(axis, x.ndim)
    size = x.shape[axis]
    message = f"index {{}} is out of range for axis {axis}, which has size {{}}"
    require(all_of(index >= -size, index < size), message, index, size, failure="IndexError")
    position = from_front(as_index(index), size)
    shape = replaced(x.shape, axis)
    return compute(shape, lambda *i: x(*i[:axis], position, *i[axis:]), "take")


@operator
def flip(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """`x` in reverse order along `axes`."""
    flipped = normal_axes(axes, x.ndim)

    def element(*indices: Expr) -> Expr:
        return x(*(x.shape[at] - 1 - i if at in flipped else i for at, i in enumerate(indices)))

    return compute(x.shape, element, "flip")


def from_front(index: Expr, size: Dim) -> Expr:
    """`index`, which counts from the end if it is negative."""
    return simplify(select(index < 0, index + size, index))
