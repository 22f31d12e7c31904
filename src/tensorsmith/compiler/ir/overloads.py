"""Python's operators on expressions."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from tensorsmith.common.errors import ArgumentTypeError

if TYPE_CHECKING:
    from tensorsmith.compiler.ir.expr import Expr


@cache
def _builder(name: str) -> Any:
    # The builders make nodes, whose base class is defined here.
    from tensorsmith.compiler.ir import build

    return getattr(build, name)


def _forward(builder: str, *leading: str, swap: bool = False) -> Callable[..., Expr]:
    def method(*operands: Any) -> Expr:
        result: Expr = _builder(builder)(*leading, *(operands[::-1] if swap else operands))
        return result

    return method


def _both_ways(builder: str, op: str) -> tuple[Callable[..., Expr], Callable[..., Expr]]:
    return lambda a, b: _builder(builder)(op, a, b), lambda a, b: _builder(builder)(op, b, a)


class Operators:
    """Gives an expression the operators of a number."""

    __add__, __radd__ = _both_ways("binary", "+")
    __sub__, __rsub__ = _both_ways("binary", "-")
    __mul__, __rmul__ = _both_ways("binary", "*")
    __floordiv__, __rfloordiv__ = _both_ways("binary", "//")
    __mod__, __rmod__ = _both_ways("binary", "mod")
    __and__, __rand__ = _both_ways("binary", "&")
    __or__, __ror__ = _both_ways("binary", "|")
    __xor__, __rxor__ = _both_ways("binary", "^")
    __lshift__, __rlshift__ = _both_ways("binary", "<<")
    __rshift__, __rrshift__ = _both_ways("binary", ">>")
    __truediv__ = _forward("true_divide")
    __rtruediv__ = _forward("true_divide", swap=True)
    __neg__ = _forward("negate")
    __invert__ = _forward("invert")
    __abs__ = _forward("call", "abs")
    __pow__ = _forward("call", "pow")
    __rpow__ = _forward("call", "pow", swap=True)
    __lt__, __gt__ = _both_ways("compare", "<")
    __le__, __ge__ = _both_ways("compare", "<=")
    __eq__ = _forward("compare", "==")  # type: ignore[assignment]
    __ne__ = _forward("compare", "!=")  # type: ignore[assignment]
    __hash__ = object.__hash__
    astype = _forward("cast", swap=True)

    # Makes a NumPy scalar on the left defer to the reflected operators above.
    __array_ufunc__ = None

    def __bool__(self) -> bool:
        raise ArgumentTypeError(
            f"`{self}` has no value until the kernel runs, so Python's if, and, or and not "
            "cannot test it",
            hint="use te.if_then_else, te.all and te.any",
        )
