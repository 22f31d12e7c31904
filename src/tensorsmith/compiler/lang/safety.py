"""Keeps every read inside its tensor and every integer divisor away from zero.

This looks at definitions, where proofs are easy, and schedules then preserve it. What cannot be
proved is checked at run time: once on entry if the index is affine, otherwise at each use.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from tensorsmith.common.errors import BoundsError
from tensorsmith.compiler.ir.bounds import Span, is_affine, span_of
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.build import all_of, any_of, as_index, logical_not, select, zero
from tensorsmith.compiler.ir.expr import TRUE, ZERO, Axis, Binary, Checked, Dim, Expr, Load, Select
from tensorsmith.compiler.ir.semantics import DIVISIONS
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.sizes import same_size
from tensorsmith.compiler.ir.stmt import Check, fill, verbatim
from tensorsmith.compiler.ir.traverse import loads, map_children, rewriter, swapper, walk
from tensorsmith.compiler.lang.operations import ComputeOp


def certain_loads(*roots: Expr) -> Iterator[Load]:
    """The loads that are evaluated whenever `roots` are."""
    pending, seen = list(roots), set(roots)
    while pending:
        expr = pending.pop()
        if isinstance(expr, Load):
            yield expr
        for child in (expr.condition,) if isinstance(expr, Select) else expr.children:
            if child.reads_memory and child not in seen:
                seen.add(child)
                pending.append(child)


def read_only_if(op: ComputeOp, buffers: Container[Buffer]) -> Expr | None:
    """A test of data that `op` always makes, and without which it reads none of `buffers`."""
    certain = {load for load in certain_loads(*op.body) if load.buffer not in buffers}
    for choice in walk(*op.body):
        if isinstance(choice, Select) and (read := loads(choice.condition)) and {*read} <= certain:
            test = choice.condition
            for wanted, other in (test, choice.otherwise), (logical_not(test), choice.then):
                rest = map(swapper({choice: other}), op.body)
                if not any(load.buffer in buffers for load in loads(*rest)):
                    return wanted
    return None


def _plainly_inside(index: Expr, size: Dim, simplify: Simplifier) -> bool:
    """Most indices need no proof."""
    if isinstance(index, Axis) and index.start is ZERO and index.stop is as_index(size):
        return True
    low, high = simplify.interval(index)
    return low >= 0 and isinstance(size, int) and high < size


def _exact_spans(op: ComputeOp, simplify: Simplifier) -> Iterator[tuple[Load, int, Span]]:
    """The doubtful spans that `op` reads from end to end, unless one of its axes is empty."""
    axes = {*op.axis, *op.reduce_axis}
    if all((as_index(a.extent) + a.first).variables.isdisjoint(axes) for a in op.reduce_axis):
        for load in certain_loads(*op.body):
            for at, index in enumerate(load.indices):
                if _plainly_inside(index, load.buffer.shape[at], simplify):
                    continue
                if is_affine(index, axes, simplify) and (span := span_of(index, axes, simplify)):
                    yield load, at, span


def _describe(load: Load, at: int) -> str:
    name = verbatim(load.buffer.name)
    return f"index {{}} is out of range for axis {at} of {name}, which has size {{}}"


def refuse_static_overruns(op: ComputeOp) -> None:
    simplify = Simplifier()
    if any(same_size(axis.extent, 0) for axis in (*op.axis, *op.reduce_axis)):
        return
    for load, at, span in _exact_spans(op, simplify):
        size = load.buffer.shape[at]
        for index in (span.first, span.last):
            if simplify.proves(index < 0) or simplify.proves(index >= size):
                problem = fill(_describe(load, at), (index, size))
                raise BoundsError(f"{op.name} reads {load}: {problem}")


def protect(op: ComputeOp, simplify: Simplifier) -> tuple[tuple[Expr, ...], list[Check]]:
    """The body of `op` with run-time checks where it needs them, and the checks to make first."""
    axes: Sequence[Axis] = (*op.axis, *op.reduce_axis)
    running = all_of(*(as_index(axis.extent) > 0 for axis in axes))
    inside = simplify.assuming(running)
    checks: list[Check] = []
    covered: set[tuple[Load, int]] = set()
    for load, at, span in _exact_spans(op, inside):
        covered.add((load, at))
        size = as_index(load.buffer.shape[at])
        for index, test in ((span.first, span.first >= 0), (span.last, span.last < size)):
            if not inside.proves(test):
                condition = simplify(any_of(logical_not(running), test))
                checks.append(Check(condition, "IndexError", _describe(load, at), (index, size)))
    return tuple(map(Protector(inside, covered), op.body)), checks


class Protector:
    """Wraps the indices and divisors of an expression that `simplify` cannot prove harmless."""

    def __init__(self, simplify: Simplifier, covered: set[tuple[Load, int]] | None = None) -> None:
        self._simplify = simplify
        self._covered = covered or set()
        self._done: dict[Expr, Expr] = {}

    def __call__(self, expr: Expr) -> Expr:
        if expr not in self._done:
            self._done[expr] = self._protect(expr)
        return self._done[expr]

    def _protect(self, expr: Expr) -> Expr:
        if isinstance(expr, Select):
            holds, fails = map(self._where, self._simplify.branches(expr.condition))
            return Select(self(expr.condition), holds(expr.then), fails(expr.otherwise))
        if isinstance(expr, Load):
            return Load(expr.buffer, tuple(self._index(expr, at) for at in range(expr.buffer.ndim)))
        match expr := map_children(expr, self):
            case Binary(op, dividend, divisor) if op in DIVISIONS and expr.dtype.is_integer:
                if not self._simplify.proves(divisor != 0):
                    message = "integer division by zero"
                    divisor = Checked(divisor, divisor != 0, "ZeroDivisionError", message, ())
                return Binary(op, dividend, divisor)
        return expr

    def _where(self, simplify: Simplifier) -> Protector:
        return self if simplify is self._simplify else Protector(simplify, self._covered)

    def _index(self, load: Load, at: int) -> Expr:
        index = self(load.indices[at])
        if (load, at) in self._covered:
            return index
        return _if_inside(index, load, at, index, self._simplify)


def _inside(index: Expr, size: Dim, simplify: Simplifier) -> Expr:
    if _plainly_inside(index, size, simplify):
        return TRUE
    test = simplify(Binary("&", index >= 0, index < size))
    if test is TRUE or index.reads_memory:
        return test
    # A quotient by an open size can be bounded only once the taps beside it are out of the way.
    taps = {var for var in index.variables if isinstance(var, Axis) and var.is_reduction}
    span = span_of(index, taps, simplify) if taps else None
    return TRUE if span and simplify.proves(all_of(span.first >= 0, span.last < size)) else test


def _if_inside(value: Expr, load: Load, at: int, index: Expr, simplify: Simplifier) -> Expr:
    size = as_index(load.buffer.shape[at])
    if (test := _inside(index, size, simplify)) is TRUE:
        return value
    return Checked(value, test, "IndexError", _describe(load, at), (index, size))


def checked_like(value: Expr, load: Load, simplify: Simplifier) -> Expr:
    """`value`, failing wherever `load` would be out of range."""
    for at, index in enumerate(load.indices):
        value = _if_inside(value, load, at, index, simplify)
    return value


def never_failing(expr: Expr, simplify: Simplifier) -> Expr:
    """`expr` wherever it can be evaluated, and some harmless value elsewhere."""

    def rule(expr: Expr) -> Expr:
        match expr:
            case Checked(value):
                return value
            case Load(buffer, indices):
                tests = (
                    _inside(i, n, simplify) for i, n in zip(indices, buffer.shape, strict=True)
                )
                return select(all_of(*tests), expr, zero(expr.dtype))
            case Binary(op, dividend, divisor) if op in DIVISIONS and expr.dtype.is_integer:
                return Binary(op, dividend, select(simplify(divisor != 0), divisor, 1))
        return expr

    return rewriter(rule)(expr)
