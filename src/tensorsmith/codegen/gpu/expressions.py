"""Prints expressions as device code, in which an index has 32 bits wherever it provably fits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorsmith.codegen.c_expr import ADDITIVE, MULTIPLICATIVE, UNARY, ExprPrinter, Lines
from tensorsmith.codegen.c_support import Support
from tensorsmith.ir.dtype import INDEX, INT32, DType, as_dtype
from tensorsmith.ir.expr import Binary, Checked, Const, Expr, Var
from tensorsmith.ir.names import Names
from tensorsmith.ir.simplify import Simplifier

# Given a failure's kind, its message and the text of its details: the statement that reports it.
Report: TypeAlias = Callable[[str, str, Sequence[str]], str]

_LARGEST_NARROW = 2**31 - 1


def width(expr: Expr, simplify: Simplifier) -> DType:
    """The type in which device code holds `expr`."""
    if expr.dtype is INDEX and max(map(abs, simplify.interval(expr))) <= _LARGEST_NARROW:
        return INT32
    return expr.dtype


class DeviceExprPrinter(ExprPrinter):
    def __init__(
        self,
        support: Support,
        names: Names,
        out: Lines,
        roots: Sequence[Expr],
        simplify: Simplifier,
        report: Report,
    ) -> None:
        super().__init__(support, names, out, roots)
        self._simplify = simplify
        self._report = report

    def temporary(self, like: Expr, text: str) -> str:
        return super().temporary(Var("like", width(like, self._simplify)), text)

    def check(self, condition: Expr, failure: str, message: str, details: Sequence[Expr]) -> None:
        test = self(condition, UNARY)
        self._out.add(f"if (!{test}) {self._report(failure, message, list(map(self, details)))}")

    def _is_narrow(self, *indices: Expr) -> bool:
        return all(width(index, self._simplify) is INT32 for index in indices)

    def _render(self, expr: Expr) -> tuple[str, int]:
        if expr.dtype is not INDEX or isinstance(expr, Const | Var | Checked):
            return super()._render(expr)
        text, level = super()._render(expr)
        is_done_narrow = isinstance(expr, Binary) and self._is_narrow(*expr.children)
        if self._is_narrow(expr) and not is_done_narrow:
            return f"(int32_t)({text})", UNARY
        return text, level

    def _binary(self, expr: Binary) -> tuple[str, int]:
        op, left, right = expr.op, expr.left, expr.right
        if expr.dtype is not INDEX or op in ("&", "|", "^", "<<", ">>"):
            return super()._binary(expr)
        dtype = INT32 if self._is_narrow(expr, left, right) else INDEX
        if op in ("//", "mod") and min(self._simplify.interval(x)[0] for x in (left, right)) >= 0:
            return self._unsigned_division(expr, dtype), UNARY
        if op not in ("+", "-", "*"):
            return self._apply(self._support.binary(op, dtype), [left, right])
        level = MULTIPLICATIVE if op == "*" else ADDITIVE
        widens = dtype is INDEX and self._is_narrow(left, right)
        first = f"(int64_t){self(left, UNARY)}" if widens else self(left, level)
        return f"{first} {op} {self(right, level + 1)}", level

    def _unsigned_division(self, expr: Binary, dtype: DType) -> str:
        """This is cheaper than a signed one, and rounds down as well."""
        unsigned, op = as_dtype(f"uint{dtype.bits}"), "/" if expr.op == "//" else "%"
        if isinstance(expr.right, Const) and expr.right.value:
            dividend = f"({self._support.type(unsigned)}){self(expr.left, UNARY)}"
            text = f"({dividend} {op} {self(expr.right)})"
        else:
            text = self._apply(self._support.binary(op, unsigned), expr.children)[0]
        return f"({self._support.type(dtype)}){text}"
