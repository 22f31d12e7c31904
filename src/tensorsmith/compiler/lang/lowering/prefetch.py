"""Makes a burst of prefetches for a later iteration, and spreads it over the loops that follow.

A core has room for a few dozen outstanding misses, so it stalls on a long burst just as it would on
the loads themselves. A few in each step of the innermost loops overlap with the arithmetic.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from tensorsmith.common.target import CACHE_LINE
from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.expr import ZERO, Binary, Const, Dim, Expr, Var
from tensorsmith.compiler.ir.simplify import Simplifier, simplify
from tensorsmith.compiler.ir.sizes import (
    ceil_divide,
    estimate,
    larger,
    normal,
    product,
    same_size,
    smaller,
    unravel,
)
from tensorsmith.compiler.ir.stmt import (
    NOTHING,
    Allocate,
    Block,
    For,
    If,
    Let,
    Prefetch,
    Stmt,
    block,
)
from tensorsmith.compiler.ir.traverse import bodies, map_bodies, rewrite_stmt, substitute, walk
from tensorsmith.compiler.lang.lowering.demand import Demand, Region, whole
from tensorsmith.compiler.lang.lowering.storage import capacity
from tensorsmith.compiler.lang.operations import Tensor

# As many lines as one step of the widest register tile reads.
_MOST_PER_STEP, _MOST_RUNS = 16, 4
# An open loop gets enough prefetches to reach every line in this many trips. With fewer, it
# fetches only the first lines, which the processor follows up better than scattered ones.
_OPEN_TRIPS, _FEWEST_PER_OPEN_STEP = 4, 2


def prefetches_for(tensor: Tensor, demand: Demand, var: Expr, ahead: int) -> Stmt:
    """One prefetch per cache line of what the iteration `ahead` of this one reads of `tensor`.

    Neighbouring iterations that would all fetch the same lines take a part each.
    """
    if not isinstance(var, Var) or not demand.is_read([tensor]):
        return NOTHING
    region = demand.region([tensor], whole(tensor), clamp=False)
    steps = [1] * (tensor.ndim - 1) + [CACHE_LINE // tensor.dtype.size]
    # Where data decides the place, the region is all that an index could be.
    if any(estimate(span.extent) >= 1 << 31 for span in region):
        return NOTHING
    # Only a burst of constant length can be spread, and fetching too much is harmless.
    sizes = (capacity(span.extent, Simplifier()) for span in region)
    counts = [as_index(ceil_divide(size, n)) for size, n in zip(sizes, steps, strict=False)]
    parts = math.gcd(_repeats(region, var), ahead)
    extents = counts if parts == 1 else [as_index(ceil_divide(product(counts), parts))]
    loops = [Var("line", start=ZERO, stop=extent) for extent in extents]
    lines = loops if parts == 1 else unravel(var % parts * extents[0] + loops[0], counts)
    indices = tuple(
        substitute(span.first, {var: var + ahead}) + line * step
        for span, line, step in zip(region, lines, steps, strict=False)
    )
    stmt: Stmt = Prefetch(tensor, indices)
    for loop, extent in zip(reversed(loops), reversed(extents), strict=True):
        stmt = For(loop, extent, stmt)
    return stmt


def _repeats(region: Region, var: Var) -> int:
    """For how many iterations of `var` in a row `region` stays in its place."""
    firsts = [span.first for span in region]
    divisors = [1] if any(first is var for first in firsts) else []
    for expr in walk(*firsts):
        match expr:
            case Binary("//", dividend, Const(int(divisor))) if dividend is var:
                divisors.append(divisor)
            case _ if any(child is var for child in expr.children):
                return 1
    return math.gcd(*divisors) or 1


def spread_prefetches(root: Stmt) -> Stmt:
    """`root` has flat buffers, and its loops are not yet unrolled or vectorized."""

    def rule(stmt: Stmt) -> Stmt:
        statements = bodies(stmt) if isinstance(stmt, Block) else ()
        for at in reversed(range(len(statements))):
            runs = _contiguous_runs(statements[at])
            if runs and (spread := _spread(*runs, block(*statements[at + 1 :]))) is not None:
                return block(*statements[:at], spread)
        return stmt

    return rewrite_stmt(root, rule)


def _spread(firsts: list[Prefetch], elements: int, rest: Stmt) -> Stmt | None:
    if same_size(steps := _steps(rest), 0):
        return None
    stride = ceil_divide(elements, larger(steps, 1))
    line, most = CACHE_LINE // firsts[0].buffer.dtype.size, _MOST_PER_STEP // len(firsts)
    planned = -(-elements // max(estimate(_steps(rest, _OPEN_TRIPS)), 1))
    count = -(-planned // line)
    lets = []
    if not isinstance(stride, int):
        count = min(max(count, _FEWEST_PER_OPEN_STEP), most)
        lets.append(Let(Var("stride"), as_index(smaller(stride, count * line))))
        stride = lets[0].var
    if count > most:
        return None

    def insert(stmt: Stmt, step: Expr) -> Stmt:
        """Add prefetches to `stmt`, whose first step has the number `step`."""
        match stmt:
            case For(var, _, body, "serial") if not same_size(_steps(stmt), 0):
                if not same_size(inner := _steps(body), 0):
                    return replace(stmt, body=insert(body, step + var * inner))
                offsets = [(step + var) * stride + stride * at // count for at in range(count)]
                lines = (
                    Prefetch(first.buffer, (simplify(first.indices[0] + offset),))
                    for first in firsts
                    for offset in offsets
                )
                return replace(stmt, body=block(*lines, body))
            case Block(statements):
                parts = []
                for statement in statements:
                    parts.append(insert(statement, step))
                    step += _steps(statement)
                return block(*parts)
            case Allocate() | If():
                return map_bodies(stmt, lambda body: insert(body, step))
        return stmt

    return block(*lets, insert(rest, ZERO))


def _steps(stmt: Stmt, open_trips: int | None = None) -> Dim:
    """About how often the innermost serial loops of constant extent run their bodies.

    `open_trips` stands in for the extent of each open loop.
    """
    steps = partial(_steps, open_trips=open_trips)
    match stmt:
        case For(var, extent, body, "serial") if not extent.reads_memory:
            inner = steps(body)
            if same_size(inner, 0):
                return normal(extent) if isinstance(extent, Const) else 0
            trips = extent if isinstance(extent, Const) or open_trips is None else open_trips
            return 0 if var in as_index(inner).variables else normal(trips * inner)
        case Block(statements) if any(isinstance(s, Let) for s in statements):
            total = sum(map(steps, statements))
            return total if isinstance(total, int) else 0
        case Block() | Allocate():
            return normal(sum(map(steps, bodies(stmt))))
        case If(_, then, otherwise):
            return larger(steps(then), steps(otherwise))
    return 0


def _contiguous_runs(stmt: Stmt) -> tuple[list[Prefetch], int] | None:
    """The first prefetch of each run of adjacent elements in a nest of them, and a run's length."""
    loops: list[tuple[Var, int]] = []
    while isinstance(stmt, For) and isinstance(stmt.extent, Const):
        loops.append((stmt.var, int(stmt.extent.value)))
        stmt = stmt.body
    if not loops or not isinstance(stmt, Prefetch):
        return None
    index, elements = stmt.indices[0], CACHE_LINE // stmt.buffer.dtype.size
    while loops and Simplifier().polynomial(index).linear_in(loops[-1][0])[0].constant == elements:
        var, extent = loops.pop()
        index, elements = substitute(index, {var: as_index(0)}), elements * extent
    if math.prod(extent for _, extent in loops) > _MOST_RUNS:
        return None
    starts = [index]
    for var, extent in loops:
        starts = [
            substitute(start, {var: as_index(at)}) for start in starts for at in range(extent)
        ]
    return [Prefetch(stmt.buffer, (start,)) for start in starts], elements
