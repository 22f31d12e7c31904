"""Operators that have no operand. A graph applies them with `graph.call`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsmith.compiler.ir.build import Operand, as_expr, cast, choose
from tensorsmith.compiler.ir.dtype import as_dtype
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.sizes import ravel
from tensorsmith.compiler.lang.define import compute
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.operator import operator


@operator
def full(shape: Sequence[Dim], value: Operand, dtype: Any = "float32") -> Tensor:
    """`value` in every element."""
    return compute(shape, lambda *_: cast(dtype, value), "full")


@operator
def arange(count: Dim, start: Operand = 0, step: Operand = 1, dtype: Any = "int64") -> Tensor:
    """`start, start + step, ...`: `count` elements."""
    dtype = as_dtype(dtype)

    def element(index: Expr) -> Expr:
        if not dtype.is_float:
            return cast(dtype, as_expr(start) + index * step)
        exact = "float64" if dtype.bits == 64 else "float32"
        return cast(dtype, cast(exact, start) + cast(exact, index) * cast(exact, step))

    return compute((count,), element, "arange")


@operator
def eye(rows: Dim, columns: Dim, offset: Dim = 0, dtype: Any = "float32") -> Tensor:
    """Ones on the diagonal that lies `offset` above the main one, and zeros elsewhere."""
    return compute((rows, columns), lambda i, j: cast(dtype, j - i == offset), "eye")


@operator
def from_elements(elements: Sequence[Expr], shape: Sequence[int], dtype: Any) -> Tensor:
    """The tensor that holds `elements` in row-major order."""
    options = [cast(dtype, element) for element in elements]
    return compute(shape, lambda *i: choose(ravel(i, shape), options), "elements")
