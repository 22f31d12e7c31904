"""The functions on expressions that users call, named as in TVM."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsmith.common.errors import ArgumentTypeError
from tensorsmith.compiler.ir import build
from tensorsmith.compiler.ir.build import Operand, as_expr, binary, call, cast, const
from tensorsmith.compiler.ir.dtype import DType, as_dtype
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.lang.reducers import CommReducer

_ROUNDINGS = ("floor", "ceil", "trunc", "round")


def unary(name: str) -> Callable[[Operand], Expr]:
    """The function of one argument that C and NumPy know as `name`."""

    def function(x: Operand) -> Expr:
        value = as_expr(x)
        return value if name in _ROUNDINGS and not value.dtype.is_float else call(name, value)

    function.__name__ = function.__qualname__ = name
    return function


def extreme(reducer: CommReducer) -> Callable[..., Expr]:
    def function(expr: Operand, axis: Any, where: Any = None) -> Expr:
        """Of `expr` over the reduction `axis` or, given two values, of those. NaN wins."""
        reduces = isinstance(axis, list | tuple) or getattr(axis, "is_reduction", False)
        result: Expr = reducer(expr, axis, where) if reduces else reducer.combine(expr, axis)
        return result

    function.__name__ = function.__qualname__ = reducer.name
    return function


def if_then_else(cond: Operand, t: Operand, f: Operand) -> Expr:
    """`t` where `cond` holds, else `f`. The side that is not picked is not evaluated."""
    return build.select(cond, t, f)


def power(x: Operand, y: Operand) -> Expr:
    return call("pow", x, y)


def atan2(y: Operand, x: Operand) -> Expr:
    return call("atan2", y, x)


def rsqrt(x: Operand) -> Expr:
    return 1 / call("sqrt", x)


def truncdiv(a: Operand, b: Operand) -> Expr:
    """The quotient rounded toward zero, as in C. `//` rounds down."""
    quotient = binary("/", a, b)
    return call("trunc", quotient) if quotient.dtype.is_float else quotient


def truncmod(a: Operand, b: Operand) -> Expr:
    """The remainder with the sign of `a`, as in C. `%` has the sign of `b`."""
    return binary("%", a, b)


def isnan(x: Operand) -> Expr:
    value = as_expr(x)
    return value != value if value.dtype.is_float else const(False)


def isinf(x: Operand) -> Expr:
    value = as_expr(x)
    return abs(value) == math.inf if value.dtype.is_float else const(False)


def isfinite(x: Operand) -> Expr:
    value = as_expr(x)
    return abs(value) < math.inf if value.dtype.is_float else const(True)


def popcount(x: Operand) -> Expr:
    """How many bits of the integer `x` are set."""
    value = as_expr(x)
    if not value.dtype.is_integer:
        raise ArgumentTypeError(f"popcount needs an integer, got {value.dtype}")
    width = value.dtype.bits
    bits, ones = cast(f"uint{width}", value), 2**width - 1
    # Sums of pairs of bits, of nibbles and of bytes, then of all bytes in the highest.
    bits -= (bits >> 1) & ones // 3
    bits = (bits & ones // 5) + ((bits >> 2) & ones // 5)
    bits = (bits + (bits >> 4)) & ones // 17
    return cast(value.dtype.stored, bits * (ones // 255) >> width - 8)


def min_value(dtype: Any) -> Expr:
    """The lowest finite value of a type."""
    return _limit(as_dtype(dtype), 0)


def max_value(dtype: Any) -> Expr:
    """The highest finite value of a type."""
    return _limit(as_dtype(dtype), 1)


def _limit(dtype: DType, end: int) -> Expr:
    limit = np.array(dtype.limits[end], dtype.numpy)
    return const(
        float(np.nextafter(limit, np.zeros_like(limit))) if dtype.is_float else limit.item(), dtype
    )
