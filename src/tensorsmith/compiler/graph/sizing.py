"""Turns the contents of a graph's values into sizes, be they constant, symbolic or data."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Sequence
from typing import TypeAlias

from tensorsmith.common.errors import ShapeError, UnsupportedError
from tensorsmith.compiler.graph import symbolic
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.host_nodes import read
from tensorsmith.compiler.graph.passes.constants import constant_value
from tensorsmith.compiler.graph.patterns import pattern
from tensorsmith.compiler.graph.symbols import NamedSize, name_size, scalar_variable
from tensorsmith.compiler.ir.build import (
    as_condition,
    as_index,
    call,
    cast,
    maximum,
    minimum,
    select,
)
from tensorsmith.compiler.ir.dtype import FLOAT32, FLOAT64, INDEX, DType
from tensorsmith.compiler.ir.expr import FALSE, TRUE, Const, Dim, Expr, Select, Var
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.sizes import format_shape, same_size, static_shape
from tensorsmith.compiler.ir.stmt import Check, fill
from tensorsmith.compiler.ir.traverse import walk
from tensorsmith.compiler.lang.operations import post_order
from tensorsmith.compiler.ops import selection
from tensorsmith.compiler.ops.creation import arange
from tensorsmith.compiler.ops.movement import reshape
from tensorsmith.compiler.ops.slicing import strided_slice
from tensorsmith.compiler.ops.validate import normal_axis

Scalar: TypeAlias = "int | float | Expr"

_MOST_READ = 1024
_ENDLESS = 10**9
# Each fact slows every proof, and each node of a size slows every kernel that has it.
_MOST_FACTS = 24
_LARGEST_UNNAMED = 40


class Sizing:
    """What is known of the scalars of `graph`. A subgraph's starts from its `outer` one."""

    def __init__(self, graph: Graph, outer: Sizing | None = None) -> None:
        self.graph = graph
        self.simplify: Simplifier = outer.simplify if outer else Simplifier()
        self._facts: set[Expr] = set(outer._facts) if outer else set()
        self._names: ChainMap[Expr, NamedSize] = outer._names.new_child() if outer else ChainMap()
        self._serials: itertools.count[int] = outer._serials if outer else itertools.count(1)
        self._elements: dict[Value, symbolic.Elements] = {}

    def fresh_name(self) -> str:
        """A name for a symbol, which is unlike those that exporters give to open sizes."""
        return f"?{next(self._serials)}"

    def shape(self, x: Value, start: int | None = None, stop: int | None = None) -> Value:
        """The sizes of `x` as a vector."""
        sizes = x.shape[start:stop]
        for size in sizes:
            self.assume(as_index(size) >= 0)
        return self.graph.from_elements(sizes, (len(sizes),), "int64")

    def scalars(self, value: Value) -> list[Scalar]:
        """The elements of `value` in row-major order: numbers if constant, else expressions.

        Those of integer tensors are indices. What depends on data is read at run time.
        """
        shape = static_shape(value.shape)
        if shape is None:
            raise UnsupportedError(
                f"the number of sizes in a tensor of shape {format_shape(value.shape)} is open",
                hint="fix it with `shapes=` or --shape",
            )
        if math.prod(shape) > _MOST_READ:
            raise UnsupportedError(
                f"{math.prod(shape)} sizes are more than {_MOST_READ}, the limit"
            )
        # Tracing small arithmetic back keeps its constants, and relates sizes of one origin.
        for one in post_order([value], self._traceable_sources):
            if one not in self._elements:
                self._elements[one] = self._trace(one)
        exprs = (as_index(x) if x.dtype.is_integer else x for x in self._elements[value])
        return [x.value if isinstance(x, Const) else x for x in map(self.simplify, exprs)]

    def sizes(self, value: Value) -> list[Dim]:
        """The elements of the integer tensor `value`, none of which may be negative."""
        return [self.size(as_index(scalar)) for scalar in self.scalars(value)]

    def size(self, size: Dim) -> Dim:
        """`size`, checked not to be negative, in a form that is fit for a shape."""
        size = self.simplify.size(size)
        self.require(size >= 0, "a size cannot be negative, got {}", size)
        if isinstance(size, int) or _is_plain(size):
            return size
        if size not in self._names:
            self._names[size] = name_size(self.fresh_name(), size)
        return self._names[size]

    def slice(self, x: Value, axis: int, start: Dim, stop: Dim, step: Dim = 1) -> Value:
        """`x[start:stop:step]` along `axis`. Bounds may count from the end, and are clamped."""
        size = x.shape[normal_axis(axis, x.ndim)]
        self.assume(as_index(size) >= 0)
        self.require(step != 0, "the step of a slice cannot be 0")
        forward = self.decide(as_condition(step > 0))
        if isinstance(step, Expr) or abs(step) >= _ENDLESS:
            # A step beyond the size takes one element as well, and cannot overflow.
            longest = maximum(size, 1)
            step = self.simplify.size(minimum(maximum(step, -longest), longest))
        last = select(forward, size, size - 1)
        first = self._clamp(start, size, 0, last)
        end = self._clamp(stop, size, select(forward, 0, -1), last)
        span, stride = select(forward, end - first, first - end), select(forward, step, -step)
        count = self.size(maximum((span - 1) // self.size(maximum(stride, 1)) + 1, 0))
        if same_size(count, size) and same_size(step, 1):
            return x
        result: Value = strided_slice(x, axis, self.size(maximum(first, 0)), count, step)
        return result

    def arange(self, start: Scalar, stop: Scalar, step: Scalar, dtype: DType) -> Value:
        """`start, start + step, ...` up to `stop`."""
        self.require(step != 0, "the step of a range cannot be 0")
        wide = FLOAT64 if dtype is FLOAT64 else FLOAT32 if dtype.is_float else INDEX
        a, b, c = (cast(wide, x) for x in (start, stop, step))
        whole = [x if x.dtype is INDEX else symbolic.whole_number(x) for x in (a, b, c)]
        match whole:
            case [Expr() as a, Expr() as b, Expr() as c]:
                span, stride = select(c > 0, b - a, a - b), maximum(select(c > 0, c, -c), 1)
                count = (span - 1) // stride + 1
            case _:
                count = cast(INDEX, call("ceil", cast(FLOAT64, b - a) / cast(FLOAT64, c)))
        result: Value = self.graph.call(arange, self.size(maximum(count, 0)), start, step, dtype)
        return result

    def nonzero(self, x: Value) -> Value:
        """The indices of the elements of `x` that are not zero: a row for each axis."""
        (count,) = self.sizes(selection.count_nonzero(x))
        result: Value = selection.nonzero(x, count)
        return result

    def require(self, condition: Expr | bool, message: str, *details: Dim) -> None:
        """Refuse now if `condition` is provably false, else check it unless it is proved."""
        test = self.decide(as_condition(condition))
        if test is FALSE:
            raise ShapeError(fill(message, details))
        if test is not TRUE:
            check = Check(test, "ShapeError", message, tuple(map(as_index, details)))
            self.graph.check(check, repr(self.graph.label) if self.graph.label else "")

    def assume(self, condition: Expr) -> None:
        """Note a `condition` that holds wherever this graph runs."""
        condition = self.decide(condition)
        if not isinstance(condition, Const):
            self._facts.add(condition)
            if len(self._facts) <= _MOST_FACTS:
                self.simplify = self.simplify.assuming(condition)

    def decide(self, condition: Expr) -> Expr:
        test = self.simplify(condition)
        if test in self._facts:
            return TRUE
        return FALSE if self._facts and self.simplify(~test) in self._facts else test

    def inherit(self, value: Value, outer: Sizing, original: Value) -> None:
        """Note that `value` is `original`, whose elements `outer` may have read already."""
        if original in outer._elements:
            self._elements[value] = outer._elements[original]

    def _clamp(self, bound: Dim, size: Dim, lowest: Dim, highest: Dim) -> Dim:
        endless = _ENDLESS if isinstance(size, Expr) else size + 1
        if isinstance(bound, int) and abs(bound) >= endless:
            # Exporters say "to the end" with some huge number.
            if abs(bound) < 1 << 62:
                self.require(size < abs(bound), "the size {} is too large to slice", size)
            return highest if bound > 0 else self.simplify.size(minimum(lowest, highest))
        position = self.simplify(select(bound < 0, bound + size, bound))
        return self.simplify.size(minimum(maximum(position, lowest), highest))

    def _traceable_sources(self, value: Value) -> Sequence[Value]:
        node = value.producer
        if node is None or value in self._elements or value.is_constant:
            return ()
        is_arithmetic = symbolic.is_tractable(node.definition) and pattern(node).formula
        return node.inputs if is_arithmetic else ()

    def _trace(self, value: Value) -> symbolic.Elements:
        if value.elements is not None:
            return value.elements
        if (data := constant_value(value)) is not None:
            return symbolic.constant_elements(data, value.dtype)
        if (node := value.producer) and self._traceable_sources(value):
            operands = [self._elements[x] for x in node.inputs]
            results, checks = symbolic.interpret(node.definition, operands)
            if results is not None:
                for check in checks:
                    self.graph.check(check, node.origin)
                return results[node.outputs.index(value)]
        return self._read(value)

    def _read(self, value: Value) -> symbolic.Elements:
        count, dtype = math.prod(static_shape(value.shape) or ()), symbolic.held_as(value.dtype)
        symbols = tuple(scalar_variable(self.fresh_name(), dtype) for _ in range(count))
        vector = value if value.ndim == 1 else reshape(value, (count,))
        arguments = read.bind(vector, symbols)
        definition = read.define(arguments)
        self.graph.add(Node(read, arguments, definition, (vector,), self.graph.label, (), symbols))
        return symbols


def _is_plain(size: Expr) -> bool:
    """Whether it is short arithmetic on other sizes."""
    parts = list(walk(size))
    if len(parts) > _LARGEST_UNNAMED:
        return False
    if any(part.dtype is not INDEX and part.dtype.kind != "bool" for part in parts):
        return False
    return not depends_on_signs(size)


def depends_on_signs(scalar: Scalar) -> bool:
    """Whether `scalar` comes from a number that may well be negative, unlike a size."""
    simplify = Simplifier()
    for part in walk(scalar) if isinstance(scalar, Expr) else ():
        if isinstance(part, Select) and part.dtype is INDEX:
            if any(isinstance(side, Const) and side.value < 0 for side in part.children[1:]):
                return True
        elif isinstance(part, Var) and (part.dtype is not INDEX or simplify.interval(part)[0] < 0):
            return True
    return False
