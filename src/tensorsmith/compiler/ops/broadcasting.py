"""NumPy's broadcasting, for sizes that may be known only at run time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any

from tensorsmith.common.errors import ShapeError
from tensorsmith.compiler.ir.build import Operand, all_of, any_of, as_index, select
from tensorsmith.compiler.ir.expr import Binary, Compare, Const, Dim, Expr, Select
from tensorsmith.compiler.ir.polynomial import age
from tensorsmith.compiler.ir.simplify import Simplifier, simplify
from tensorsmith.compiler.ir.sizes import Shape, different_size, format_shape, normal, same_size
from tensorsmith.compiler.lang.define import compute
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.operator import require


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
    for whole, part in ((a, b), (b, a)):
        if set(_contenders(part)) < set(_contenders(whole)):
            return whole
    a_stretches, b_stretches = _may_stretch(a, b), _may_stretch(b, a)
    fits = any_of(a == b, all_of(a_stretches, a == 1), all_of(b_stretches, b == 1))
    require(fits, "cannot broadcast size {} with size {}", a, b)
    if a_stretches and b_stretches:
        # One order and no repeats, so that layer after layer arrives at the same size.
        first, *others = sorted({*_contenders(a), *_contenders(b)}, key=age)
        return normal(reduce(lambda rest, size: select(size == 1, rest, size), others, first))
    if a_stretches or b_stretches:
        return b if a_stretches else a
    return min(a, b, key=lambda size: age(as_index(size))[1:2] if isinstance(size, Expr) else ())


def _contenders(size: Dim) -> list[Expr]:
    """The sizes of which `size` is the broadcast."""
    match size:
        case Select(Compare("==") as test, rest, first) if test is simplify(first == 1):
            return [first, *_contenders(rest)]
    return [as_index(size)]


def _may_stretch(size: Dim, other: Dim) -> bool:
    """Whether `size` can be 1 while `other` is not."""
    if isinstance(size, int) or different_size(size, 1) or _unclamped(size) is _unclamped(other):
        return isinstance(size, int) and size == 1
    polynomial = Simplifier().polynomial(size - 1)
    common = math.gcd(*(factor for atoms, factor in polynomial.terms.items() if atoms))
    return polynomial.offset % common == 0


def _unclamped(size: Dim) -> Dim:
    """A size that is 1 exactly when `size` is."""
    match size:
        case Binary("min", inner, Const(limit)) if limit > 1:
            return _unclamped(inner)
    return size


def broadcast_indices(
    shape: Sequence[Dim], indices: Sequence[Expr], full: Sequence[Dim]
) -> list[Dim]:
    """Where a tensor of `shape` is read for element `indices` of its broadcast to `full`."""

    def source(size: Dim, index: Expr, whole: Dim) -> Dim:
        if same_size(size, whole) or not _may_stretch(size, whole):
            return index
        return 0 if same_size(size, 1) else select(size == 1, 0, index)

    skip = len(full) - len(shape)
    return list(map(source, shape, indices[skip:], full[skip:]))


def broadcast_load(x: Tensor, indices: Sequence[Expr], full: Sequence[Dim]) -> Expr:
    """Element `indices` of the broadcast of `x` to `full`.

    Where only the run decides whether an axis stretches, the case that none does is a plain read.
    """
    skip = len(full) - x.ndim
    general = broadcast_indices(x.shape, indices, full)
    plain = list(general)
    equal = []
    for at, index in enumerate(general):
        if isinstance(index, Expr) and index is not indices[skip + at]:
            plain[at] = indices[skip + at]
            equal.append(x.shape[at] == full[skip + at])
    return select(all_of(*equal), x(*plain), x(*general))


def elementwise(name: str, function: Callable[..., Operand], *operands: Any) -> Tensor:
    """`function` of the matching elements of `operands`. What is no tensor passes as it is."""
    shape = broadcast_shape(*(x.shape for x in operands if isinstance(x, Tensor)))

    def element(*i: Expr) -> Operand:
        return function(
            *(broadcast_load(x, i, shape) if isinstance(x, Tensor) else x for x in operands)
        )

    return compute(shape, element, name)
