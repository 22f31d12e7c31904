"""Spreads a burst of prefetches over the loops that follow it.

A core has room for a few dozen outstanding misses, so it stalls on a long burst just as it would on
the loads themselves. One or two in each step of the innermost loops overlap with the arithmetic.
"""

from __future__ import annotations

from dataclasses import replace

from tensorsmith.ir.build import as_index
from tensorsmith.ir.expr import ZERO, Const, Expr, Var
from tensorsmith.ir.simplify import Simplifier, simplify
from tensorsmith.ir.stmt import Allocate, Block, For, If, Prefetch, Stmt, block
from tensorsmith.ir.traverse import bodies, map_bodies, rewrite_stmt, substitute

_CACHE_LINE = 64
_MOST_PER_STEP = 4


def spread_prefetches(root: Stmt) -> Stmt:
    """`root` has flat buffers, and its loops are not yet unrolled or vectorized."""

    def rule(stmt: Stmt) -> Stmt:
        statements = bodies(stmt) if isinstance(stmt, Block) else ()
        for at in reversed(range(len(statements))):
            if (spread := _spread(statements[at], block(*statements[at + 1 :]))) is not None:
                return block(*statements[:at], spread)
        return stmt

    return rewrite_stmt(root, rule)


def _spread(burst: Stmt, rest: Stmt) -> Stmt | None:
    run = _contiguous_run(burst)
    steps = _steps(rest) if run else 0
    if run is None or not steps:
        return None
    first, elements = run
    stride = -(-elements // steps)
    count = -(-stride * first.buffer.dtype.size // _CACHE_LINE)
    if count > _MOST_PER_STEP:
        return None

    def insert(stmt: Stmt, step: Expr) -> Stmt:
        """Add prefetches to `stmt`, whose first step has the number `step`."""
        match stmt:
            case For(var, _, body, "serial") if _steps(stmt):
                if inner := _steps(body):
                    return replace(stmt, body=insert(body, step + var * inner))
                start = first.indices[0] + (step + var) * stride
                offsets = (simplify(start + stride * at // count) for at in range(count))
                return replace(
                    stmt, body=block(*(Prefetch(first.buffer, (i,)) for i in offsets), body)
                )
            case Block(statements):
                parts = []
                for statement in statements:
                    parts.append(insert(statement, step))
                    step += _steps(statement)
                return block(*parts)
            case Allocate() | If():
                return map_bodies(stmt, lambda body: insert(body, step))
        return stmt

    return insert(rest, ZERO)


def _steps(stmt: Stmt) -> int:
    """How often the innermost serial loops of constant extent run their bodies."""
    match stmt:
        case For(_, Const(int(extent)), body, "serial"):
            return extent * max(_steps(body), 1)
        case Block() | Allocate():
            return sum(map(_steps, bodies(stmt)))
        case If():
            return max(map(_steps, bodies(stmt)))
    return 0


def _contiguous_run(stmt: Stmt) -> tuple[Prefetch, int] | None:
    """The first prefetch of a nest of them, and how many adjacent elements the nest covers."""
    loops: list[tuple[Var, int]] = []
    while isinstance(stmt, For) and isinstance(stmt.extent, Const):
        loops.append((stmt.var, int(stmt.extent.value)))
        stmt = stmt.body
    if not loops or not isinstance(stmt, Prefetch):
        return None
    index, elements = stmt.indices[0], _CACHE_LINE // stmt.buffer.dtype.size
    for var, extent in reversed(loops):
        if Simplifier().polynomial(index).linear_in(var)[0].constant != elements:
            return None
        index, elements = substitute(index, {var: as_index(0)}), elements * extent
    return Prefetch(stmt.buffer, (index,)), elements
