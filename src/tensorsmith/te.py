"""Tensor expressions: say what to compute, then schedule how."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorsmith.ir import build
from tensorsmith.ir.build import Operand, const
from tensorsmith.ir.expr import Expr
from tensorsmith.lang import reducers
from tensorsmith.lang.define import compute, placeholder, reduce_axis, var
from tensorsmith.lang.loops import Loops
from tensorsmith.lang.reducers import comm_reducer
from tensorsmith.lang.schedule import Schedule, create_schedule
from tensorsmith.lang.stage import Stage
from tensorsmith.lang.tensor import Tensor
from tensorsmith.schedules.auto import auto_schedule

__all__ = [
    "Loops",
    "Schedule",
    "Stage",
    "Tensor",
    "abs",
    "all",
    "any",
    "auto_schedule",
    "comm_reducer",
    "compute",
    "const",
    "create_schedule",
    "exp",
    "if_then_else",
    "log",
    "max",
    "min",
    "placeholder",
    "reduce_axis",
    "sqrt",
    "sum",
    "tanh",
    "var",
]


def if_then_else(cond: Operand, t: Operand, f: Operand) -> Expr:
    """`t` where `cond` holds, else `f`. The side that is not picked is not evaluated."""
    return build.select(cond, t, f)


def _extreme(
    reducer: reducers.CommReducer, pair: Callable[[Any, Any], Expr]
) -> Callable[..., Expr]:
    def function(expr: Operand, axis: Any, where: Any = None) -> Expr:
        """Of `expr` over the reduction `axis` or, given two values, of those. NaN wins."""
        reduces = isinstance(axis, list | tuple) or getattr(axis, "is_reduction", False)
        return reducer(expr, axis, where) if reduces else pair(expr, axis)

    return function


def _unary(name: str) -> Callable[[Operand], Expr]:
    def function(x: Operand) -> Expr:
        return build.call(name, x)

    function.__name__ = function.__qualname__ = name
    return function


sum = reducers.sum_over
min = _extreme(reducers.min_over, build.minimum)
max = _extreme(reducers.max_over, build.maximum)
all = build.all_of
any = build.any_of
abs = _unary("abs")
exp = _unary("exp")
log = _unary("log")
sqrt = _unary("sqrt")
tanh = _unary("tanh")
