"""Writes the host's statements for one graph: the model's own, a branch, or the body of a loop."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ShapeError
from tensorsmith.compiler.codegen.library_data import Weights
from tensorsmith.compiler.driver.kernels import KernelTable
from tensorsmith.compiler.graph.arena import ALIGNMENT, Slot, plan_memory
from tensorsmith.compiler.graph.fusion import Group
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.host_nodes import HostOp
from tensorsmith.compiler.graph.layout import Layouts
from tensorsmith.compiler.graph.symbols import NamedSize, roots
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.build import as_condition, as_index, cast, maximum
from tensorsmith.compiler.ir.dtype import FLOAT64, UINT8
from tensorsmith.compiler.ir.expr import ZERO, Dim, Expr, Var
from tensorsmith.compiler.ir.program import Kernel
from tensorsmith.compiler.ir.sizes import format_shape, static_shape
from tensorsmith.compiler.ir.stmt import Allocate, Check, Invoke, Let, Reserve, Stmt, View, block
from tensorsmith.compiler.ir.traverse import free_variables, operands
from tensorsmith.compiler.lang.operations import post_order
from tensorsmith.compiler.ops.movement import copy

# No machine has this much, and sums of many such sizes still fit in an index.
_MOST_BYTES = 1 << 48

# Gives the buffer of a graph's output, and the statement that defines it.
Destination: TypeAlias = Callable[[Value], tuple[Buffer, Stmt]]


class WeightBlock:
    """The constants of a model, one after the other. Equal ones are stored once."""

    def __init__(self, arrays: Iterable[NDArray[Any]]) -> None:
        self.arrays: list[tuple[int, NDArray[Any]]] = []
        self._offsets: dict[int, int] = {}
        alike: dict[Hashable, tuple[int, NDArray[Any]]] = {}
        end = 0
        for array in arrays:
            if id(array) in self._offsets:
                continue
            content = array.reshape(-1).view(np.uint8)
            sample = content.size, content[:: content.size // 256 | 1].tobytes()
            if sample not in alike or alike[sample][1].data != content.data:
                start = -(-end // ALIGNMENT) * ALIGNMENT
                alike[sample], end = (start, content), start + array.nbytes
                self.arrays.append((start, array))
            self._offsets[id(array)] = alike[sample][0]
        self.buffer = Buffer("weights", UINT8, (end,))

    def offset(self, array: NDArray[Any]) -> int:
        return self._offsets[id(array)]


class Host:
    """What all the scopes of one model share. `emit` writes a node that is no kernel."""

    def __init__(
        self,
        graph: Graph,
        layouts: Mapping[Graph, Layouts],
        groups: Mapping[Graph, list[Group]],
        table: KernelTable,
        earlier: Weights,
        emit: Callable[[Scope, Node], None],
        advance: Callable[[int, int], None],
    ) -> None:
        self.table = table
        self.emit = emit
        self.layouts = layouts
        self.groups = groups
        steps = [group for some in groups.values() for group in some]
        # In the order of first use, the weights stream in from memory.
        used = [x.data for group in steps for x in group.inputs if x.data is not None]
        defaults = [x for one in (graph, *graph.siblings) for x in one.defaults.values()]
        self.weights = WeightBlock([*(array for _, array in earlier), *used, *defaults])
        self.blocks = itertools.count()
        done = itertools.count(1)
        self.advance: Callable[[], None] = lambda: advance(next(done), len(steps))

    @cached_property
    def copier(self) -> Kernel:
        """The kernel that takes a source, a destination and a number of bytes. They may start at
        any address: GPU schedules use aligned vectors only for a multiple of their length."""
        graph = Graph()
        graph.output("copy", copy(graph.input("bytes", [None], UINT8)))
        return self.table.kernel_for(Group(graph.nodes), Layouts(graph))


class Scope:
    """`known` are the symbols that have values so far, named sizes among them."""

    def __init__(self, host: Host, graph: Graph, inputs: Sequence[Buffer], known: Set[Var]) -> None:
        self.host = host
        self.known = set(known)
        self._graph = graph
        self._layouts = host.layouts[graph]
        self._buffers = dict(zip(graph.inputs, inputs, strict=True))
        self._plan = plan_memory(host.groups[graph], set(graph.outputs.values()), known)
        self._blocks: defaultdict[int, int] = defaultdict(lambda: next(host.blocks))
        self._statements: list[Stmt] = []
        self._waiting: defaultdict[Var | None, list[tuple[int, Check]]] = defaultdict(list)
        self._waiting[None] = list(enumerate(graph.checks.values()))

    def add(self, *statements: Stmt) -> None:
        """Append `statements`, after the definitions of the named sizes that they use."""

        def missing(exprs: Iterable[Expr]) -> list[NamedSize]:
            variables = free_variables(exprs)
            return [v for v in variables if isinstance(v, NamedSize) and v not in self.known]

        for statement in statements:
            for size in post_order(missing(operands(statement)), lambda v: missing([v.value])):
                self._statements.append(Let(size, size.value))
                self.known.add(size)
            self._statements.append(statement)

    def take(self) -> list[Stmt]:
        """Remove and give the statements so far."""
        taken, self._statements = self._statements, []
        return taken

    def bind(self, values: Iterable[tuple[Var, Expr]]) -> None:
        """Define symbols, and make the checks that wait for no others."""
        woken = self._waiting.pop(None, [])
        for var, value in values:
            self.add(Let(var, value))
            self.known.add(var)
            woken += self._waiting.pop(var, [])
        for position, check in sorted(woken, key=lambda entry: entry[0]):
            if lacking := roots(operands(check)) - self.known:
                self._waiting[free_variables(lacking)[-1]].append((position, check))
            else:
                self.add(check)

    def define(self, value: Value, buffer: Buffer, statement: Stmt) -> None:
        self._buffers[value] = buffer
        self.add(statement)

    def block_of(self, value: Value) -> Expr:
        return as_index(self._blocks[self._plan.blocks[value]])

    def reserve(self, value: Value) -> None:
        """Define the buffer of a value that lives in a block."""
        buffer = self._new_buffer(value)
        self.define(value, buffer, Reserve(buffer, self.block_of(value), ZERO))

    def buffer_of(self, value: Value) -> Buffer:
        value = self._plan.owner(value)
        if value in self._plan.blocks and value not in self._buffers:
            self.reserve(value)
        elif value not in self._buffers:
            buffer, weights = self._new_buffer(value), self.host.weights
            if value.data is not None:
                view = View(buffer, weights.buffer, as_index(weights.offset(value.data)))
            else:
                view = View(buffer, self._arena, self._offsets[self._plan.places[value]])
            self.define(value, buffer, view)
        return self._buffers[value]

    def run(self, destination: Destination) -> None:
        """Write the graph's work. `close` then gives the whole."""
        self.bind(())
        self._guard(self._plan.places)
        self._offsets, end = self._lay_out(self._plan.slots)
        self._arena = Buffer("arena", UINT8, (end,))
        self._before_arena = self.take()
        outputs = set(self._graph.outputs.values())
        for group in self.host.groups[self._graph]:
            if isinstance(group.nodes[-1].definition.results[0].op, HostOp):
                self.host.emit(self, group.nodes[-1])
            elif not group.is_alias:
                written = [self._plan.owner(value) for value in group.outputs]
                self._guard(value for value in written if value not in self._plan.places)
                for value in written:
                    if value in outputs and value not in self._buffers:
                        self.define(value, *destination(value))
                kernel = self.host.table.kernel_for(group, self._layouts)
                tensors = [self.buffer_of(value) for value in (*group.inputs, *group.outputs)]
                self.add(Invoke(kernel.name, (*tensors, *kernel.parameters[len(tensors) :])))
            self.host.advance()

    def close(self) -> Stmt:
        return block(*self._before_arena, Allocate(self._arena, block(*self.take())))

    def _new_buffer(self, value: Value) -> Buffer:
        return Buffer(value.name, value.dtype, self._layouts.stored(value, value.shape))

    def _guard(self, values: Iterable[Value]) -> None:
        """Refuse sizes so large that the arithmetic on them would overflow."""
        for shape, dtype in dict.fromkeys((value.shape, value.dtype) for value in values):
            if (sizes := static_shape(shape)) is None:
                total = math.prod((cast(FLOAT64, as_index(n)) for n in shape), start=dtype.size)
                message = f"a tensor of shape {format_shape(['{}'] * len(shape))} is too large"
                details = tuple(map(as_index, shape))
                self.add(Check(as_condition(total < _MOST_BYTES), "ShapeError", message, details))
            elif math.prod(sizes) * dtype.size >= _MOST_BYTES:
                raise ShapeError(f"a tensor of shape {format_shape(shape)} is too large")

    def _lay_out(self, slots: Sequence[Slot]) -> tuple[list[Expr], Dim]:
        """The offset of each slot, and the size of the arena."""
        offsets: list[Expr] = []
        end: Dim = 0
        for slot in slots:
            offsets.append(as_index(end))
            largest: Dim = max((size for size in slot.sizes if isinstance(size, int)), default=0)
            for size in slot.sizes:
                if isinstance(size, Expr):
                    largest = self._let("bytes", maximum(largest, size))
            end = end + largest
            if isinstance(end, Expr):
                end = self._let("offset", end)
        return offsets, end

    def _let(self, name: str, value: Expr) -> Var:
        self.add(let := Let(Var(name), value))
        return let.var
