"""Conversions between types. 16-bit floats only store: formulas and sums work in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from tensorsmith.compiler.ir import build
from tensorsmith.compiler.ir.dtype import FLOAT32, DType, as_dtype
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.broadcasting import elementwise
from tensorsmith.compiler.ops.operator import operator
from tensorsmith.compiler.ops.validate import common_dtype, require_float


class _Typed(Protocol):
    @property
    def dtype(self) -> DType: ...


# A tensor, or a graph's value.
_Operand = TypeVar("_Operand", bound=_Typed)


def working_dtype(dtype: DType) -> DType:
    dtype = as_dtype(dtype)
    return FLOAT32 if dtype.is_float and dtype.bits < 32 else dtype


@operator
def cast(x: Tensor, dtype: Any) -> Tensor:
    """`x` converted to `dtype`. Floats round toward zero and saturate, and NaN becomes 0."""
    return elementwise("cast", lambda v: build.cast(dtype, v), x)


def converted(x: _Operand, dtype: DType) -> _Operand:
    """`cast`, unless there is nothing to do."""
    return x if x.dtype == dtype else cast(x, dtype)


def widened(x: _Operand) -> _Operand:
    return converted(x, working_dtype(x.dtype))


def real_function(name: str, formula: Callable[..., Expr], *operands: Tensor | float) -> Tensor:
    """`formula` of the matching elements of float `operands`, in their working type."""
    require_float(*operands)
    dtype = common_dtype(*operands)

    def element(*values: Any) -> Expr:
        return build.cast(dtype, formula(*(build.cast(working_dtype(dtype), v) for v in values)))

    return elementwise(name, element, *operands)
