"""Turns vectorized loops into explicit vectors of the target's width.

A loop of any extent becomes whole vectors, then narrower ones, then scalars. What has no vector
form, such as a gather or a load that a condition protects, is done lane by lane.
"""

from __future__ import annotations

from dataclasses import replace

from tensorsmith.compiler.ir.build import all_of, as_index, conjuncts, logical_not
from tensorsmith.compiler.ir.dtype import INDEX
from tensorsmith.compiler.ir.expr import (
    FALSE,
    ONE,
    ZERO,
    Binary,
    Broadcast,
    Call,
    Checked,
    Compare,
    Const,
    Expr,
    Load,
    Pack,
    Ramp,
    Select,
    Var,
)
from tensorsmith.compiler.ir.semantics import DIVISIONS
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.simplify_loops import simplify_loops
from tensorsmith.compiler.ir.stmt import Block, For, If, Let, Prefetch, Stmt, Store, block
from tensorsmith.compiler.ir.traverse import map_bodies, map_children, operands, walk, walk_stmt
from tensorsmith.compiler.lang.safety import certain_loads

# Up to this many vectors are written out, so that a small array of them can live in registers.
_UNROLLED_VECTORS = 8
# Long chains of arithmetic overlap only if several registers go through them side by side.
_LONG_CHAINS = ("erf", "erf_plus_one", "exp_below_zero", "tanh", "sigmoid")
_INTERLEAVED = 4


class _NoVectorFormError(Exception):
    pass


def vectorize(stmt: Stmt, vector_bytes: int, simplify: Simplifier) -> Stmt:
    def inside(body: Stmt, where: Simplifier = simplify) -> Stmt:
        return vectorize(body, vector_bytes, where)

    match stmt:
        case If(condition, then, otherwise):
            holds, fails = simplify.branches(condition)
            return If(condition, inside(then, holds), inside(otherwise, fails))
        case For(kind="unrolled", body=body) if _gains_nothing_unrolled(stmt):
            return replace(stmt, kind="serial", body=inside(body))
        case For(kind="vectorized", body=body):
            # Of nested vectorized loops, the innermost gets the lanes.
            if any(isinstance(s, For) and s.kind == "vectorized" for s in walk_stmt(body)):
                return replace(stmt, kind="serial", body=inside(body))
            return _in_vectors(stmt, _lanes(stmt, vector_bytes), simplify)
    return map_bodies(stmt, inside)


def _gains_nothing_unrolled(loop: For) -> bool:
    """Whether each copy would only be another loop of unknown length, with no table to fold."""
    inner = list(walk_stmt(loop.body))
    rows = [s for s in inner if isinstance(s, For) and s.kind == "vectorized"]
    if not rows or any(loop.var in s.extent.variables or not _ends_at_run_time(s) for s in rows):
        return False
    return not _tests(loop)


def _ends_at_run_time(loop: For) -> bool:
    """Whether an open size decides how many steps do the work, by the extent or by a test."""
    ends = (var.stop for test in _tests(loop) for var in test.variables)
    return not all(isinstance(end, Const) for end in (loop.extent, *ends))


def _tests(loop: For) -> list[Expr]:
    """What the body asks of the loop's position."""
    tests = (e for e in _exprs(loop) if isinstance(e, Compare) and loop.var in e.variables)
    return [test for test in tests if not test.reads_memory]


def _exprs(loop: For) -> list[Expr]:
    return list(walk(*(expr for stmt in walk_stmt(loop.body) for expr in operands(stmt))))


def _lanes(loop: For, vector_bytes: int) -> int:
    """As many lanes as one register holds of the widest data in `loop`, or as several do."""
    exprs = _exprs(loop)
    widest = max((expr.dtype.size for expr in exprs if expr.dtype is not INDEX), default=4)
    lanes = max(vector_bytes // widest, 1)
    waits = any(isinstance(expr, Call) and expr.function in _LONG_CHAINS for expr in exprs)
    waits |= any(_is_rational(expr) for expr in exprs)
    return lanes * _INTERLEAVED if waits and isinstance(loop.extent, Const) else lanes


def _is_rational(expr: Expr) -> bool:
    """Whether `expr` divides by a polynomial in Horner's form, which is a long chain too."""
    match expr:
        case Binary("/", _, Binary("+", Binary("*", Binary("+")), Const())):
            return expr.dtype.is_float
    return False


def _in_vectors(loop: For, lanes: int, simplify: Simplifier) -> Stmt:
    def vector(first: Expr, width: int) -> Stmt:
        lane = Var("lane", start=ZERO, stop=as_index(width))
        body = simplify_loops(loop.body, simplify.binding(loop.var, first + lane))
        try:
            return _Widener(lane, width, simplify).stmt(body) if width > 1 else body
        except _NoVectorFormError:
            return For(lane, as_index(width), body)

    def repeat(first: Expr, count: Expr, width: int) -> Stmt:
        count = simplify(count)
        if isinstance(count, Const) and count.value <= most:
            return block(*(vector(first + at * width, width) for at in range(int(count.value))))
        step = Var(loop.var.name, start=ZERO, stop=count)
        return For(step, count, vector(first + step * width, width))

    extent, most = loop.extent, 1 if _ends_at_run_time(loop) else _UNROLLED_VECTORS
    widths = [lanes >> shift for shift in range(lanes.bit_length())]
    parts, left = [], extent
    for width in widths if isinstance(extent, Const) else dict.fromkeys([lanes, 1]):
        parts.append(repeat(extent - left, left // width, width))
        left = extent % width
    return block(*parts) if simplify.proves(extent >= 0) else If(extent > 0, block(*parts))


class _Widener:
    """Rewrites code for one value of `lane` into code for all of them at once."""

    def __init__(self, lane: Var, lanes: int, simplify: Simplifier) -> None:
        self._lane = lane
        self._lanes = lanes
        self._simplify = simplify
        self._vectors: dict[Var, Var] = {}
        self._certain: set[Load] = set()
        self._done: dict[Expr, Expr] = {}

    def _varies(self, expr: Expr) -> bool:
        return self._lane in expr.variables or not expr.variables.isdisjoint(self._vectors)

    def stmt(self, stmt: Stmt) -> Stmt:
        self._certain, self._done = set(certain_loads(*operands(stmt))), {}
        match stmt:
            case Block():
                return map_bodies(stmt, self.stmt)
            case For(extent=extent) if not self._varies(extent) and stmt.kind != "parallel":
                return map_bodies(stmt, self.stmt)
            case If(condition) if not self._varies(condition):
                return map_bodies(stmt, self.stmt)
            case If(condition, then) if (everywhere := self._everywhere(condition)) is not FALSE:
                self._require_scalars(*(e for s in walk_stmt(stmt) for e in operands(s)))
                return If(everywhere, self.stmt(then), For(self._lane, as_index(self._lanes), stmt))
            case Let(_, value) if not self._varies(value):
                return stmt
            case Let(var, value):
                widened = self.expr(value)
                self._vectors[var] = Var(var.name, widened.dtype)
                return Let(self._vectors[var], widened)
            case Store(buffer, (index,), value) if self._varies(index):
                if (ramp := self._ramp(index)) is not None:
                    return Store(buffer, (ramp,), self.expr(value))
            case Prefetch(buffer, (index,)):
                return Prefetch(buffer, (self._at(index, 0),))
        raise _NoVectorFormError

    def expr(self, expr: Expr) -> Expr:
        if expr not in self._done:
            widened = self._widen(expr) if self._varies(expr) else Broadcast(expr, self._lanes)
            self._done[expr] = widened
        return self._done[expr]

    def _widen(self, expr: Expr) -> Expr:
        if expr.dtype is INDEX and (ramp := self._ramp(expr)) is not None:
            return ramp
        match expr:
            case Var():
                return self._vectors[expr]
            case Load(buffer, (index,)) if (ramp := self._ramp(index)) is not None:
                return Load(buffer, (ramp,)) if ramp.stride is ONE else self._by_lane(expr)
            case Load() | Checked():
                return self._by_lane(expr)
            case Select(condition, then, otherwise) if not self._varies(condition):
                return Select(condition, self.expr(then), self.expr(otherwise))
            case Select() if not all(map(self._harmless, walk(expr.then, expr.otherwise))):
                return self._protected(expr)
        return map_children(expr, self.expr)

    def _protected(self, select: Select) -> Expr:
        """Vectors where all lanes take one side, and single lanes where they differ."""
        result = self._by_lane(select)
        sides = (logical_not(select.condition), select.otherwise), (select.condition, select.then)
        for condition, side in sides:
            if (everywhere := self._everywhere(condition)) is not FALSE:
                result = Select(everywhere, self.expr(side), result)
        return result

    def _harmless(self, expr: Expr) -> bool:
        """Whether `expr` may be evaluated in lanes that do not need it."""
        if isinstance(expr, Load) and expr not in self._certain:
            (index,) = expr.indices
            return self._simplify.proves(all_of(index >= 0, index < expr.buffer.elements))
        if isinstance(expr, Binary) and expr.op in DIVISIONS and expr.dtype is INDEX:
            return self._simplify.proves(expr.right != 0)
        return not isinstance(expr, Checked)

    def _everywhere(self, condition: Expr) -> Expr:
        """A test that `condition` holds in all lanes. A linear one is tested at both ends."""
        for part in conjuncts(condition):
            ordering = isinstance(part, Compare) and part.op in ("<", "<=")
            linear = ordering and all(self._ramp(side) is not None for side in part.children)
            if self._varies(part) and not linear:
                return FALSE
        return self._simplify(all_of(self._at(condition, 0), self._at(condition, self._lanes - 1)))

    def _ramp(self, index: Expr) -> Ramp | None:
        if index.dtype is not INDEX or not index.variables.isdisjoint(self._vectors):
            return None
        stride, base = (p.to_expr() for p in self._simplify.polynomial(index).linear_in(self._lane))
        return (
            None if self._varies(stride) or self._varies(base) else Ramp(base, stride, self._lanes)
        )

    def _require_scalars(self, *exprs: Expr) -> None:
        if any(not expr.variables.isdisjoint(self._vectors) for expr in exprs):
            raise _NoVectorFormError

    def _at(self, expr: Expr, lane: int) -> Expr:
        self._require_scalars(expr)
        return self._simplify.binding(self._lane, as_index(lane))(expr)

    def _by_lane(self, expr: Expr) -> Expr:
        return Pack(tuple(self._at(expr, lane) for lane in range(self._lanes)))
