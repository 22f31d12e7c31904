"""NumPy's broadcasting, for sizes that may be known only at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any

from tensorsmith.errors import ShapeError
from tensorsmith.ir.build import any_of, select
from tensorsmith.ir.expr import Dim, Expr
from tensorsmith.ir.sizes import Shape, different_size, format_shape, normal, same_size
from tensorsmith.lang.define import compute
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.operator import require


def broadcast_shape(*shapes: Sequence[Dim]) -> Shape:
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    try:
        return tuple(reduce(_broadcast_size, column) for column in columns)[::-1]
    except ShapeError:
        raise ShapeError(f"cannot broadcast {' with '.join(map(format_shape, shapes))}") from None


def _broadcast_size(a: Dim, b: Dim) -> Dim:
    if same_size(a, b) or same_size(b, 1):
        return a
    if same_size(a, 1):
        return b
    require(any_of(a == b, a == 1, b == 1), "cannot broadcast size {} with size {}", a, b)
    return b if different_size(b, 1) else normal(select(a == 1, b, a))


def broadcast_indices(
    shape: Sequence[Dim], indices: Sequence[Expr], full: Sequence[Dim]
) -> list[Dim]:
    """Where a tensor of `shape` is read for element `indices` of its broadcast to `full`."""
    skip = len(full) - len(shape)
    return [
        index
        if same_size(size, whole)
        else 0
        if same_size(size, 1)
        else select(size == 1, 0, index)
        for size, index, whole in zip(shape, indices[skip:], full[skip:], strict=True)
    ]


def elementwise(name: str, function: Callable[..., Any], *operands: Any) -> Tensor:
    """`function` of the matching elements of `operands`. Those that are no tensors pass as they are."""
    shape = broadcast_shape(*(x.shape for x in operands if isinstance(x, Tensor)))

    def element(*indices: Expr) -> Any:
        return function(
            *(
                x(*broadcast_indices(x.shape, indices, shape)) if isinstance(x, Tensor) else x
                for x in operands
            )
        )

    return compute(shape, element, name)
