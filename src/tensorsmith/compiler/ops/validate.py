"""Checks of operands and attributes that many operators share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, ShapeError
from tensorsmith.compiler.ir.dtype import DType
from tensorsmith.compiler.ir.sizes import Shape, format_shape
from tensorsmith.compiler.lang.operations import Tensor

T = TypeVar("T")


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


def require_rank(x: Shaped, what: str, least: int, most: float | None = None) -> None:
    most = least if most is None else most
    if not least <= len(x.shape) <= most:
        wanted = least if least == most else f"at least {least}" if least else f"at most {most}"
        raise ShapeError(f"{what} has shape {format_shape(x.shape)}, expected {wanted} axes")


def common_dtype(*operands: object) -> DType:
    """The one type of all the tensors in `operands`. Operators never promote silently."""
    dtypes = list(dict.fromkeys(x.dtype for x in operands if isinstance(x, Tensor)))
    if len(dtypes) != 1:
        raise ArgumentTypeError(
            f"the operands must have one dtype, got {' and '.join(dtypes) or 'no tensor'}",
            hint="convert with ops.cast, or .astype for an array",
        )
    return dtypes[0]


def require_float(*operands: object) -> None:
    if not (dtype := common_dtype(*operands)).is_float:
        raise ArgumentTypeError(f"the operands must be floats, got {dtype}")


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def normal_axes(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """`axes` counted from the front. None means all."""
    given = range(rank) if axes is None else axes if isinstance(axes, Sequence) else [axes]
    result = tuple(normal_axis(axis, rank) for axis in given)
    if len(set(result)) < len(result):
        raise ArgumentError(f"the axes {tuple(given)} name one twice")
    return result


def replaced(items: Sequence[T], at: int, *new: T) -> tuple[T, ...]:
    """`items` with `new` in place of the one at position `at`."""
    return (*items[:at], *new, *items[at + 1 :])


def per_axis(value: int | Sequence[int], count: int, what: str, least: int = 1) -> tuple[int, ...]:
    """One integer for each of `count` axes, given one for each or one for all."""
    values = tuple(value) if isinstance(value, Sequence | np.ndarray) else (value,) * count
    if len(values) != count or not all(
        isinstance(v, int | np.integer) and v >= least for v in values
    ):
        raise ArgumentError(f"{what} must be {count} integers from {least} up, got {value!r}")
    return tuple(map(int, values))
