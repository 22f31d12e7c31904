"""Runs an operator's own definition on small tensors whose elements are expressions.

This is how shape arithmetic ends at import. Signed integers of 32 and 64 bits are held as indices,
which the simplifier can reason about, and every other type as it is.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.build import Operand, all_of, as_expr, as_index, cast, const, select
from tensorsmith.compiler.ir.dtype import BOOL, INDEX, INT32, INT64, DType
from tensorsmith.compiler.ir.expr import (
    TRUE,
    Binary,
    Call,
    Cast,
    Checked,
    Compare,
    Const,
    Expr,
    Load,
    Reduce,
    Select,
    Var,
)
from tensorsmith.compiler.ir.semantics import DIVISIONS, fold_constants
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.sizes import Shape, static_shape
from tensorsmith.compiler.ir.stmt import Check
from tensorsmith.compiler.ir.traverse import walk
from tensorsmith.compiler.lang.evaluate import evaluate
from tensorsmith.compiler.lang.operations import ComputeOp, operations
from tensorsmith.compiler.ops.operator import Definition

MOST_ELEMENTS = 64
_MOST_STEPS = 256
# An element that grows beyond this many nodes is left to a kernel.
_LARGEST_ELEMENT = 200

Elements: TypeAlias = tuple[Expr, ...]
Known: TypeAlias = tuple[Elements, tuple[int, ...], DType]


class Source(Protocol):
    dtype: DType
    shape: Shape
    data: NDArray[Any] | None
    elements: Elements | None


def held_as(dtype: DType) -> DType:
    return INDEX if dtype in (INT32, INT64) else dtype


def as_element(value: Operand, dtype: DType) -> Expr:
    return cast(held_as(dtype), value)


def as_array(elements: Sequence[Expr], dtype: DType) -> NDArray[Any] | None:
    values = [element.value for element in elements if isinstance(element, Const)]
    if len(values) < len(elements):
        return None
    return np.array(values, held_as(dtype).numpy).astype(dtype.numpy)


def is_small(shape: Shape) -> bool:
    sizes = static_shape(shape)
    return sizes is not None and math.prod(sizes) <= MOST_ELEMENTS


def elements_of(value: Source) -> Elements | None:
    """The elements of a small value that is constant or follows from sizes."""
    if value.data is None or value.data.size > MOST_ELEMENTS:
        return value.elements
    return constant_elements(value.data, value.dtype)


def constant_elements(array: NDArray[Any], dtype: DType) -> Elements:
    numbers = array.astype(np.float64) if dtype.is_float else array
    return tuple(Const(number, held_as(dtype)) for number in numbers.ravel().tolist())


def steps(definition: Definition) -> float:
    """How many points its largest stage has, those of reductions included."""
    largest: float = 0
    for op in operations(definition.results):
        if isinstance(op, ComputeOp):
            extents = static_shape([axis.extent for axis in (*op.axis, *op.reduce_axis)])
            largest = max(largest, math.inf if extents is None else math.prod(extents))
        elif not op.is_placeholder:
            return math.inf
    return largest


def propagate(
    definition: Definition, inputs: Sequence[Source]
) -> tuple[list[Known] | None, list[Check]]:
    """The results of `definition`, if they are small and follow from what is known of `inputs`."""
    if any(x.data is None and x.elements is None for x in inputs) or not is_tractable(definition):
        return None, []
    arrays = [x.data for x in inputs if x.data is not None]
    results: Sequence[Elements] | None
    checks: list[Check] = []
    if len(arrays) == len(inputs) and not definition.symbols:
        values = evaluate(definition.results, dict(zip(definition.operands, arrays, strict=True)))
        results = [
            constant_elements(v, x.dtype) for v, x in zip(values, definition.results, strict=True)
        ]
    else:
        results, checks = interpret(definition, [elements_of(x) or () for x in inputs])
    if results is None:
        return None, []
    pairs = zip(results, definition.results, strict=True)
    return [(elements, static_shape(x.shape) or (), x.dtype) for elements, x in pairs], checks


def is_tractable(definition: Definition) -> bool:
    tensors = (*definition.operands, *definition.results)
    return all(is_small(x.shape) for x in tensors) and steps(definition) <= _MOST_STEPS


def interpret(
    definition: Definition, operands: Sequence[Elements]
) -> tuple[list[Elements] | None, list[Check]]:
    """The results of a tractable `definition`, or None, and the checks on which they rest."""
    interpreter = _Interpreter(dict(zip(definition.operands, operands, strict=True)))
    try:
        for op in operations(definition.results):
            if isinstance(op, ComputeOp):
                interpreter.run(op)
    except _NeedsKernel:
        return None, []
    return [interpreter.tensors[result] for result in definition.results], interpreter.checks


class _NeedsKernel(Exception):
    """An element cannot be said as a plain expression."""


class _Interpreter:
    def __init__(self, tensors: Mapping[Buffer, Elements]) -> None:
        self.tensors = dict(tensors)
        self.checks: list[Check] = []
        self._simplify = Simplifier()
        self._undecided = 0

    def run(self, op: ComputeOp) -> None:
        rows = [self._row(op, point) for point in self._points(op.axis, {})]
        for at, tensor in enumerate(op.outputs):
            self.tensors[tensor] = tuple(row[at] for row in rows)
        if any(len(list(walk(*row))) > _LARGEST_ELEMENT for row in rows):
            raise _NeedsKernel

    def _points(self, axes: Sequence[Any], outer: dict[Expr, Expr]) -> list[dict[Expr, Expr]]:
        points = itertools.product(*(range(axis.extent) for axis in axes))
        firsts = [self._value(axis.first, dict(outer)) for axis in axes]
        return [
            outer | {a: self._simplify(f + i) for a, f, i in zip(axes, firsts, point, strict=True)}
            for point in points
        ]

    def _row(self, op: ComputeOp, known: dict[Expr, Expr]) -> list[Expr]:
        if not isinstance(reduction := op.body[0], Reduce):
            return [self._value(value, known) for value in op.body]
        reducer = reduction.reducer
        state = [self._value(identity, {}) for identity in reducer.identities]
        for point in self._points(reduction.axes, known):
            step = [self._value(source, point) for source in reduction.sources]
            sides = dict[Expr, Expr](zip(reducer.left + reducer.right, state + step, strict=True))
            state = [self._value(result, sides) for result in reducer.results]
        return state

    def _value(self, expr: Expr, known: dict[Expr, Expr]) -> Expr:
        if expr not in known:
            known[expr] = self._simplify(self._evaluate(expr, known))
        return known[expr]

    def _evaluate(self, expr: Expr, known: dict[Expr, Expr]) -> Expr:
        match expr:
            case Const() | Var():
                return as_element(expr, expr.dtype)
            case Select(condition, then, otherwise):
                test = self._value(condition, known)
                if isinstance(test, Const):
                    return self._value(then if test.value else otherwise, known)
                self._undecided += 1
                sides = self._value(then, known), self._value(otherwise, known)
                self._undecided -= 1
                return Select(test, *sides)
            case Checked(value, condition, failure, message, details):
                shown = tuple(self._value(detail, known) for detail in details)
                self._require(Check(self._value(condition, known), failure, message, shown))
                return self._value(value, known)
        operands = [self._value(child, known) for child in expr.children]
        if isinstance(expr, Load):
            return self._load(expr.buffer, operands)
        if all(isinstance(operand, Const) for operand in operands):
            # Constants wrap around in their own type.
            typed = [cast(c.dtype, x) for c, x in zip(expr.children, operands, strict=True)]
            if isinstance(folded := fold_constants(expr.with_children(typed)), Const):
                return as_element(folded, expr.dtype)
        return self._arithmetic(expr, operands)

    def _require(self, check: Check) -> None:
        if check.condition is not TRUE:
            if self._undecided or isinstance(check.condition, Const):
                raise _NeedsKernel
            self.checks.append(check)

    def _load(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        position = 0
        for index, size in zip(indices, static_shape(buffer.shape) or (), strict=True):
            if not isinstance(index, Const) or not 0 <= index.value < size:
                raise _NeedsKernel
            position = position * size + int(index.value)
        return self.tensors[buffer][position]

    def _arithmetic(self, expr: Expr, operands: list[Expr]) -> Expr:
        match expr, operands:
            case Cast(dtype), [x]:
                return self._cast(dtype, x)
            case Binary(op), [a, b] if op in DIVISIONS and a.dtype.is_integer:
                nonzero = self._simplify(b != 0)
                self._require(Check(nonzero, "ZeroDivisionError", "integer division by zero"))
                if op in ("/", "%") and a.dtype is INDEX:
                    quotient = self._truncated(a, b)
                    return quotient if op == "/" else a - quotient * b
            case Compare(op), [a, b]:
                left, right = whole_number(a), whole_number(b)
                if left is not None and right is not None:
                    return Compare(op, left, right)
            case Call(_, "abs"), [x] if x.dtype is INDEX:
                return select(x < 0, -x, x)
            case Call(dtype, "floor" | "ceil" as function), [x] if ratio := _ratio(x):
                top, bottom = ratio
                return cast(dtype, (top if function == "floor" else top + bottom - 1) // bottom)
            case Call(), _:
                typed = [cast(c.dtype, x) for c, x in zip(expr.children, operands, strict=True)]
                return as_element(expr.with_children(typed), expr.dtype)
        return expr.with_children(operands)

    def _truncated(self, a: Expr, b: Expr) -> Expr:
        if self._simplify.proves(all_of(a >= 0, b >= 0)):
            return a // b
        quotient, rest = self._simplify(a // b), self._simplify(a % b)
        if self._simplify.proves(rest == 0):
            return quotient
        if self._simplify.proves(b >= 0):
            return select(a >= 0, quotient, -(-a // b))
        return Binary("/", a, b)

    def _cast(self, dtype: DType, x: Expr) -> Expr:
        if held_as(dtype) is not INDEX:
            return x != 0 if dtype is BOOL and x.dtype is INDEX else cast(dtype, x)
        if ratio := _ratio(x):
            x = self._truncated(ratio[0], as_index(ratio[1]))
        elif x.dtype is BOOL:
            return select(x, 1, 0)
        elif x.dtype is not INDEX:
            return cast(INDEX, cast(dtype, x) if dtype is INT32 else x)
        if dtype is INT32:
            fits = self._simplify(all_of(x >= dtype.limits[0], x <= dtype.limits[1]))
            self._require(Check(fits, "ShapeError", "the size {} does not fit in int32", (x,)))
        return x


def whole_number(x: Expr) -> Expr | None:
    """The float `x` as an index, if it is one exactly."""
    ratio = _ratio(x)
    return ratio[0] if ratio and ratio[1] == 1 else None


def _ratio(x: Expr, *, rounded: bool = True) -> tuple[Expr, int] | None:
    """The float `x` as an index over a positive integer, where float arithmetic is exact for sizes
    below 2**24. The last step may be `rounded`, as that never crosses a whole number."""
    if not x.dtype.is_float or x.dtype.bits < 32:
        return None
    match x:
        case Cast(_, value):
            return (value, 1) if value.dtype is INDEX else _ratio(value, rounded=rounded)
        case Const(value) if abs(value) < 1 << 24 and (value * 256) % 1 == 0:
            fraction = Fraction(value)
            return as_expr(fraction.numerator), fraction.denominator
        case Binary(op, left, right):
            a, b = _ratio(left, rounded=False), _ratio(right, rounded=False)
            if a is None or b is None:
                return None
            match op, b[0]:
                case "+" | "-" | "min" | "max", _:
                    return Binary(op, a[0] * b[1], b[0] * a[1]), a[1] * b[1]
                case "*", _:
                    return a[0] * b[0], a[1] * b[1]
                case "/", Const(int(d)) if d > 0 and (rounded or d.bit_count() == 1):
                    return a[0] * const(b[1]), a[1] * d
    return None
