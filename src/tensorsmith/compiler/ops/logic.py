"""Comparisons, choices, and operations on booleans and bits. Operands broadcast."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorsmith.common.errors import ArgumentTypeError
from tensorsmith.compiler.ir import build
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.broadcasting import elementwise
from tensorsmith.compiler.ops.operator import Operator, operator
from tensorsmith.compiler.ops.validate import common_dtype


def _binary(name: str, formula: Callable[[Any, Any], Expr], meaning: str) -> Operator:
    def function(a: Tensor | float, b: Tensor | float) -> Tensor:
        common_dtype(a, b)
        return elementwise(name, formula, a, b)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning
    return operator(function)


equal = _binary("equal", lambda a, b: a == b, "`a == b`.")
not_equal = _binary("not_equal", lambda a, b: a != b, "`a != b`.")
less = _binary("less", lambda a, b: a < b, "`a < b`.")
less_equal = _binary("less_equal", lambda a, b: a <= b, "`a <= b`.")
greater = _binary("greater", lambda a, b: a > b, "`a > b`.")
greater_equal = _binary("greater_equal", lambda a, b: a >= b, "`a >= b`.")
bitwise_and = _binary("bitwise_and", lambda a, b: a & b, "`a & b`, of integers or booleans.")
bitwise_or = _binary("bitwise_or", lambda a, b: a | b, "`a | b`, of integers or booleans.")
bitwise_xor = _binary("bitwise_xor", lambda a, b: a ^ b, "`a ^ b`, of integers or booleans.")
shift_left = _binary("shift_left", lambda a, b: a << b, "`a << b`. Bits that leave are lost.")
shift_right = _binary("shift_right", lambda a, b: a >> b, "`a >> b`, which keeps the sign.")


@operator
def invert(x: Tensor) -> Tensor:
    """`~x`: every bit of an integer flipped, or the opposite of a boolean."""
    if x.dtype.is_float:
        raise ArgumentTypeError(f"the operand must be integers or booleans, got {x.dtype}")
    return elementwise("invert", build.invert, x)


@operator
def where(condition: Tensor, then: Tensor | float, otherwise: Tensor | float) -> Tensor:
    """`then` where `condition` holds, else `otherwise`."""
    if isinstance(then, Tensor) or isinstance(otherwise, Tensor):
        common_dtype(then, otherwise)
    return elementwise("where", build.select, condition, then, otherwise)


@operator
def is_nan(x: Tensor) -> Tensor:
    """Whether `x` is NaN."""
    return elementwise("is_nan", lambda v: v != v, x)


@operator
def is_inf(x: Tensor, negative: bool = True, positive: bool = True) -> Tensor:
    """Whether `x` is an infinity of one of the signs asked for."""
    signs = [-1] * negative + [1] * positive if x.dtype.is_float else []
    return elementwise(
        "is_inf", lambda v: build.any_of(*(v == sign * float("inf") for sign in signs)), x
    )
