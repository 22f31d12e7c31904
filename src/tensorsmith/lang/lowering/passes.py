"""The small passes over loops."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorsmith.ir.build import call, cast, select
from tensorsmith.ir.dtype import FLOAT32, INDEX
from tensorsmith.ir.expr import Binary, Call, Const, Expr, Load
from tensorsmith.ir.simplify import Simplifier
from tensorsmith.ir.sizes import ravel
from tensorsmith.ir.stmt import Stmt
from tensorsmith.ir.traverse import map_accesses, map_exprs, rewriter


def _root(x: Expr) -> Expr:
    """`pow` differs from `sqrt` at -0 and -inf."""
    return select(x == -math.inf, math.inf, abs(call("sqrt", x)))


_POWERS: dict[float, Callable[[Expr], Expr]] = {
    -2: lambda x: (1 / x) * (1 / x),
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / _root(x),
    0.5: _root,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}


def flatten(stmt: Stmt) -> Stmt:
    """Give every access a single offset in place of its indices."""
    return map_accesses(
        stmt, lambda load: Load(load.buffer, (ravel(load.indices, load.buffer.shape),))
    )


def expand_powers(stmt: Stmt) -> Stmt:
    """Multiply, or take a root, in place of calling `pow` with a small constant."""

    def rule(expr: Expr) -> Expr:
        match expr:
            case Call(dtype, "pow", (x, Const(exponent))) if exponent in _POWERS:
                return cast(dtype, _POWERS[exponent](cast(FLOAT32, x) if dtype.is_half else x))
        return expr

    return map_exprs(stmt, rewriter(rule))


def truncate_divisions(stmt: Stmt, simplify: Simplifier) -> Stmt:
    """Use the machine's division where it floors anyway. The simplifier cannot read the result."""
    done: dict[Expr, Expr] = {}

    def rewrite(expr: Expr) -> Expr:
        if expr not in done:
            result = expr.with_children([rewrite(child) for child in expr.children])
            match expr:
                case Binary("//" | "mod" as op, a, Const(d)) if expr.dtype is INDEX and d > 0:
                    if simplify.interval(a)[0] >= 0:
                        result = Binary("/" if op == "//" else "%", *result.children)
            done[expr] = result
        return done[expr]

    return map_exprs(stmt, rewrite)
