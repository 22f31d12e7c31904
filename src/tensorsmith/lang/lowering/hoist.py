"""Moves divisions by open sizes out of the loops that do not change them.

The C compiler leaves them where they are, since a division might trap. Ours cannot: a divisor that
must be checked is a `Checked`, which stays in place.
"""

from __future__ import annotations

from tensorsmith.ir.dtype import INDEX
from tensorsmith.ir.expr import Binary, Const, Expr, Var
from tensorsmith.ir.semantics import DIVISIONS
from tensorsmith.ir.stmt import For, Let, Stmt, block
from tensorsmith.ir.traverse import map_bodies, map_children, map_exprs, operands, walk, walk_stmt


def hoist_divisions(root: Stmt) -> Stmt:
    exprs = walk(*(expr for stmt in walk_stmt(root) for expr in operands(stmt)))
    return _hoist(root) if any(map(_is_slow_division, exprs)) else root


def _is_slow_division(expr: Expr) -> bool:
    if not isinstance(expr, Binary) or expr.dtype is not INDEX or expr.reads_memory:
        return False
    return expr.op in DIVISIONS and not isinstance(expr.right, Const)


def _hoist(stmt: Stmt) -> Stmt:
    if not isinstance(stmt, For) or stmt.kind == "parallel":
        return map_bodies(stmt, _hoist)
    changing = {inner.var for inner in walk_stmt(stmt) if isinstance(inner, For | Let)}
    lets: list[Let] = []
    done: dict[Expr, Expr] = {}

    def name(expr: Expr) -> Expr:
        if expr not in done:
            done[expr] = map_children(expr, name)
            if _is_slow_division(expr) and expr.variables.isdisjoint(changing):
                lets.append(Let(Var("part"), done[expr]))
                done[expr] = lets[-1].var
        return done[expr]

    loop = map_bodies(stmt, lambda body: _hoist(map_exprs(body, name)))
    return block(*lets, loop)
