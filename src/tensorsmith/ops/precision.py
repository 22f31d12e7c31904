"""16-bit floats are a way to store numbers. Formulas and sums work in float32 and round once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorsmith.ir import build
from tensorsmith.ir.dtype import FLOAT32, DType
from tensorsmith.ir.expr import Expr
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.broadcasting import elementwise
from tensorsmith.ops.validate import common_dtype, require_float


def working_dtype(dtype: DType) -> DType:
    return FLOAT32 if dtype.is_float and dtype.bits < 32 else dtype


def converted(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else elementwise("cast", lambda v: build.cast(dtype, v), x)


def widened(x: Tensor) -> Tensor:
    return converted(x, working_dtype(x.dtype))


def real_function(name: str, formula: Callable[..., Expr], *operands: Tensor | float) -> Tensor:
    """`formula` of the matching elements of float `operands`, in their working type."""
    require_float(*operands)
    dtype = common_dtype(*operands)

    def element(*values: Any) -> Expr:
        return build.cast(dtype, formula(*(build.cast(working_dtype(dtype), v) for v in values)))

    return elementwise(name, element, *operands)
