"""The small passes over loops."""

from __future__ import annotations

from tensorsmith.ir.dtype import INDEX
from tensorsmith.ir.expr import Binary, Const, Expr, Load
from tensorsmith.ir.simplify import Simplifier
from tensorsmith.ir.sizes import ravel
from tensorsmith.ir.stmt import Stmt
from tensorsmith.ir.traverse import map_accesses, map_exprs


def flatten(stmt: Stmt) -> Stmt:
    """Give every access a single offset in place of its indices."""
    return map_accesses(
        stmt, lambda load: Load(load.buffer, (ravel(load.indices, load.buffer.shape),))
    )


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
