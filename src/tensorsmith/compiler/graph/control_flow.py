"""Builds control flow: subgraphs that use values from outside, and the nodes that own them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorsmith.common.errors import ArgumentTypeError, ModelError, UnsupportedError
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.host_nodes import Type, branch, draw, repeat
from tensorsmith.compiler.graph.passes.constants import constant_value
from tensorsmith.compiler.graph.rewrite import everywhere, interface_symbols, live_nodes, rewrite
from tensorsmith.compiler.graph.sizing import Sizing
from tensorsmith.compiler.graph.symbolic import elements_of
from tensorsmith.compiler.graph.symbols import roots, scalar_variable
from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.dtype import INDEX
from tensorsmith.compiler.ir.expr import TRUE, ZERO, Dim, Expr, Var
from tensorsmith.compiler.ir.sizes import Shape, larger, same_size, size_variable, static_shape
from tensorsmith.compiler.ir.traverse import free_variables
from tensorsmith.compiler.lang.operations import post_order
from tensorsmith.compiler.ops.operator import Operator

MOST_NESTING = 24

# Given the trip's region, its number and the carried values, a body gives the next carried values
# and then those to stack, and the condition to go on, if there is one.
Body: TypeAlias = Callable[["Region", Var, list[Value]], tuple[Sequence[Value], Value | None]]


class Region:
    """A graph that is being built, perhaps inside that of an `outer` region."""

    def __init__(self, graph: Graph, outer: Region | None = None) -> None:
        self.graph = graph
        self.outer = outer
        self.depth: int = outer.depth + 1 if outer else 0
        self.sizing: Sizing = Sizing(graph, outer.sizing if outer else None)
        # The number of the trip in each loop around it.
        self.counters: tuple[Var, ...] = outer.counters if outer else ()
        self._captured: dict[Value, Value] = {}
        self._constants: dict[Value, Value] = {}

    def inner(self) -> Region:
        if self.depth >= MOST_NESTING:
            raise UnsupportedError(f"control flow is nested more than {MOST_NESTING} deep")
        return Region(self.graph.sibling(), self)

    def capture(self, value: Value) -> Value:
        """`value`, which may belong to any region around this one, as a value of this graph."""
        if value.graph is self.graph or self.outer is None:
            return value
        if value not in self._constants and (data := constant_value(value)) is not None:
            self._constants[value] = self.graph.shared_constant(data, value.name)
        if value in self._constants:
            return self._constants[value]
        if value.elements is not None:
            shape = static_shape(value.shape) or ()
            return self.graph.from_elements(value.elements, shape, value.dtype)
        value = self.outer.capture(value)
        if value not in self._captured:
            self._captured[value] = self._input(value.dtype, value.shape)
            self.sizing.inherit(self._captured[value], self.outer.sizing, value)
        return self._captured[value]

    def model_inputs(self, value: Value) -> list[str]:
        """The names of the model's inputs whose contents go into `value`."""
        sources = set(post_order([value], lambda x: x.producer.inputs if x.producer else ()))
        if self.outer is None:
            return [x.name for x in self.graph.inputs if x in sources]
        outside = (outer for outer, inner in self._captured.items() if inner in sources)
        return list(dict.fromkeys(name for x in outside for name in self.outer.model_inputs(x)))

    def fresh_seed(self) -> Value:
        """A number that is another each time that this graph runs."""
        symbol = scalar_variable(self.sizing.fresh_name(), INDEX)
        arguments, label = draw.bind(symbol), self.graph.label
        self.graph.add(Node(draw, arguments, draw.define(arguments), (), label, (), (symbol,)))
        return self.graph.from_elements([symbol], (), "int64")

    def branch(
        self, condition: Expr, sides: Sequence[Region], results: Sequence[Sequence[Value]]
    ) -> list[Value]:
        """The `results` of the first of `sides` if `condition` holds, else those of the second."""
        pairs = list(zip(*results, strict=True))
        merged = [self._common(sides, pair) for pair in pairs]
        pairs = [pair for pair, same in zip(pairs, merged, strict=True) if same is None]
        if not pairs:
            return [same for same in merged if same]
        binds: dict[tuple[Dim, Dim], Var] = {}
        types = [self._either(a, b, binds) for a, b in pairs]
        operands = list(dict.fromkeys(value for side in sides for value in side._captured))
        for at, side in enumerate(sides):
            side.graph.inputs = [side._stand_in(value) for value in operands]
            side._finish([pair[at] for pair in pairs])
        outputs = iter(self._add(branch, sides, [*binds.values()], operands, condition, types))
        return [same or next(outputs) for same in merged]

    def loop(
        self, limit: Dim | None, begins: Expr, initial: Sequence[Value], body: Body
    ) -> list[Value]:
        """Run `body` at most `limit` times, if `begins` holds and until it says to stop.

        Gives the last carried values, and then the other results of all trips, stacked.
        """
        stop = None if limit is None else as_index(limit)
        counter = Var(self.sizing.fresh_name(), INDEX, ZERO, stop)
        shapes, binds = [x.shape for x in initial], list[Var]()
        while True:
            # Sizes count as constant from trip to trip until the body shows otherwise.
            trip = self.inner()
            trip.counters += (counter,)
            carried = [trip._input(x.dtype, s) for x, s in zip(initial, shapes, strict=True)]
            results, again = body(trip, counter, carried)
            known = len(binds)
            shapes = [self._widen(x, y, binds) for x, y in zip(carried, results, strict=False)]
            if len(binds) == known:
                break
        flag = again and elements_of(again)
        stops = again is not None and not (flag and flag[0] is TRUE)
        if limit is None and not stops:
            raise ModelError("it has no trip count and its condition stays true, so it never ends")
        local = {counter, *binds, *(var for node in trip.graph.nodes for var in node.binds)}
        types: list[Type] = [(x.dtype, x.shape) for x in carried]
        if stacked := results[len(initial) :]:
            may_end_early = stops or begins is not TRUE
            trips = self._bind(binds) if limit is None or may_end_early else larger(limit, 0)
            for x in stacked:
                row = (self._bind(binds) if roots([size]) & local else size for size in x.shape)
                types.append((x.dtype, (trips, *row)))
        trip._finish([*results, *([again] if again and stops else [])])
        operands = [*initial, *trip._captured]
        arguments = operands, counter, stop, begins, len(initial), types
        return list(self._add(repeat, [trip], binds, *arguments))

    def _input(self, dtype: Any, shape: Shape) -> Value:
        self.graph.inputs.append(Value(self.graph, "outer", dtype, shape))
        return self.graph.inputs[-1]

    def _stand_in(self, value: Value) -> Value:
        return self._captured.get(value) or Value(self.graph, "outer", value.dtype, value.shape)

    def _finish(self, results: Sequence[Value]) -> None:
        for at, value in enumerate(self.graph.inputs):
            value.name = f"outer{at}"
        self.graph.outputs = {f"result{at}": value for at, value in enumerate(results)}

    def _bind(self, binds: list[Var]) -> Var:
        binds.append(size_variable(self.sizing.fresh_name()))
        return binds[-1]

    def _common(self, sides: Sequence[Region], pair: Sequence[Value]) -> Value | None:
        """The value of this graph that both sides give, if they give the same."""
        a, b = pair
        x, y = elements_of(a), elements_of(b)
        alike = x is not None and y is not None and (a.dtype, a.shape) == (b.dtype, b.shape)
        if alike and all(p is q for p, q in zip(x or (), y or (), strict=True)):
            return self.graph.from_elements(x or (), static_shape(a.shape) or (), a.dtype)
        for outer, inner in sides[0]._captured.items():
            if inner is a and sides[1]._captured.get(outer) is b:
                return outer
        return None

    def _either(self, a: Value, b: Value, binds: dict[tuple[Dim, Dim], Var]) -> Type:
        _require_same_kind(a, b, "the two branches give")
        shape: list[Dim] = []
        for x, y in zip(a.shape, b.shape, strict=True):
            if same_size(x, y):
                shape.append(x)
            else:
                shape.append(binds.setdefault((x, y), size_variable(self.sizing.fresh_name())))
        return a.dtype, tuple(shape)

    def _widen(self, before: Value, after: Value, binds: list[Var]) -> Shape:
        _require_same_kind(before, after, "a trip of the loop takes and gives")
        varying = set[Dim](binds)
        return tuple(
            x if x in varying or same_size(x, y) else self._bind(binds)
            for x, y in zip(before.shape, after.shape, strict=True)
        )

    def _add(
        self, operator: Operator, inner: Sequence[Region], binds: list[Var], *args: Any
    ) -> tuple[Value, ...]:
        graphs = tuple(region.graph for region in inner)
        uses = free_variables(var for graph in graphs for var in _symbols(graph))
        arguments = operator.bind(*args, uses)
        inputs, label = tuple(arguments["operands"]), self.graph.label
        node = Node(
            operator, arguments, operator.define(arguments), inputs, label, graphs, tuple(binds)
        )
        return self.graph.add(node)


def with_fixed_seeds(graph: Graph) -> Graph:
    """A copy whose random numbers are the same in every call, so that runs can be compared."""

    def fix(one: Graph) -> Graph:
        copy = rewrite(one)
        for node in copy.nodes:
            if node.operator is draw:
                node.arguments["fresh"] = False
        return copy

    return everywhere(fix, graph)


def _require_same_kind(a: Value, b: Value, what: str) -> None:
    if a.dtype != b.dtype:
        raise ArgumentTypeError(f"{what} different types, {a.dtype} and {b.dtype}")
    if a.ndim != b.ndim:
        raise UnsupportedError(
            f"{what} different ranks, {a.ndim} and {b.ndim}",
            hint="decide it with `shapes=` or `constants=` (--shape, --constant)",
        )


def _symbols(graph: Graph) -> set[Var]:
    """The symbols that `graph` uses and does not bind."""
    nodes = live_nodes(graph)
    used = interface_symbols(graph) | roots(v for node in nodes for v in node.definition.symbols)
    return used.difference(var for node in nodes for var in node.binds)
