"""The small passes over loops."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from tensorsmith.compiler.ir.build import all_of, as_index, call, cast, select
from tensorsmith.compiler.ir.dtype import FLOAT32, INDEX, INT64
from tensorsmith.compiler.ir.expr import Binary, BinaryOp, Call, Checked, Const, Expr, Load, Var
from tensorsmith.compiler.ir.program import Kernel
from tensorsmith.compiler.ir.semantics import DIVISIONS
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.sizes import ravel
from tensorsmith.compiler.ir.stmt import NOTHING, For, Let, Prefetch, Stmt, block, verbatim
from tensorsmith.compiler.ir.traverse import (
    ExprMap,
    map_accesses,
    map_bodies,
    map_exprs,
    rebuilder,
    rewrite_stmt,
    rewriter,
    walk_exprs,
    walk_stmt,
)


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
_TRUNCATING: dict[BinaryOp, BinaryOp] = {"//": "/", "mod": "%"}


def flatten(stmt: Stmt, simplify: ExprMap = lambda index: index) -> Stmt:
    """Give every access a single offset in place of its indices."""
    return map_accesses(
        stmt, lambda load: Load(load.buffer, (simplify(ravel(load.indices, load.buffer.shape)),))
    )


def drop_prefetches(root: Stmt) -> Stmt:
    return rewrite_stmt(root, lambda stmt: NOTHING if isinstance(stmt, Prefetch) else stmt)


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

    def rule(old: Expr, new: Expr) -> Expr:
        if not (isinstance(old, Binary) and old.op in _TRUNCATING and old.dtype is INDEX):
            return new
        floors = all(simplify.interval(operand)[0] >= 0 for operand in old.children)
        return Binary(_TRUNCATING[old.op], *new.children) if floors else new

    return map_exprs(stmt, rebuilder(rule, enter=lambda expr: bool(expr.children)))


def hoist_divisions(root: Stmt) -> Stmt:
    """Move divisions by open sizes out of the loops that do not change them.

    The C compiler leaves them where they are, since a division might trap. Ours cannot: a divisor
    that must be checked is a `Checked`, which stays in place.
    """
    return _hoist(root) if any(map(_is_slow_division, walk_exprs(root))) else root


def _is_slow_division(expr: Expr) -> bool:
    if not isinstance(expr, Binary) or expr.dtype is not INDEX or expr.reads_memory:
        return False
    return expr.op in DIVISIONS and not isinstance(expr.right, Const)


def _hoist(stmt: Stmt) -> Stmt:
    if not isinstance(stmt, For) or stmt.kind == "parallel":
        return map_bodies(stmt, _hoist)
    changing = {inner.var for inner in walk_stmt(stmt) if isinstance(inner, For | Let)}
    lets: list[Let] = []

    def rule(old: Expr, new: Expr) -> Expr:
        if not (old.variables.isdisjoint(changing) and _is_slow_division(old)):
            return new
        lets.append(Let(Var("part"), new))
        return lets[-1].var

    name = rebuilder(rule, enter=lambda expr: bool(expr.children))
    loop = map_bodies(stmt, lambda body: hoist_divisions(map_exprs(body, name)))
    return block(*lets, loop)


def check_accesses(kernel: Kernel) -> Kernel:
    """The debug build, which trusts no proof: it fails with the tensor and the index at the first
    access that is out of range."""
    return replace(kernel, body=map_accesses(drop_prefetches(kernel.body), _checked))


def _checked(load: Load) -> Load:
    if not load.indices:
        return load
    shape = tuple(map(as_index, load.buffer.shape))
    slots = ", ".join(["{}"] * len(shape))
    message = f"{verbatim(load.buffer.name)}[{slots}] is out of range for the sizes [{slots}]"
    inside = all_of(*map(_within, load.indices, shape))
    first = Checked(load.indices[0], inside, "IndexError", message, (*load.indices, *shape))
    return Load(load.buffer, (first, *load.indices[1:]))


def _within(index: Expr, size: Expr) -> Expr:
    # The simplifier reasons only about indices, so it cannot remove a comparison of data.
    position = cast(INT64, index)
    return Binary("&", position >= 0, position < cast(INT64, size))
