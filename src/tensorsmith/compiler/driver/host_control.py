"""The host's statements for the nodes that are no kernels: reads, seeds, branches and loops."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from tensorsmith.compiler.driver.host_scope import Scope
from tensorsmith.compiler.graph import host_nodes
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.build import all_of, any_of, as_index, cast
from tensorsmith.compiler.ir.dtype import BOOL, INDEX, INT64, UINT8
from tensorsmith.compiler.ir.expr import ZERO, Call, Dim, Expr, Load, Var
from tensorsmith.compiler.ir.intrinsics import FRESH_SEED
from tensorsmith.compiler.ir.stmt import Check, If, Invoke, Reserve, Store, View, While, verbatim


def emit_host_node(scope: Scope, node: Node) -> None:
    emitters = {
        host_nodes.read: _read,
        host_nodes.draw: _draw,
        host_nodes.branch: _branch,
        host_nodes.repeat: _repeat,
    }
    emitters[node.operator](scope, node)


def _read(scope: Scope, node: Node) -> None:
    vector = scope.buffer_of(node.inputs[0])
    elements = (Load(vector, (as_index(at),)) for at in range(len(node.binds)))
    scope.bind((var, cast(var.dtype, x)) for var, x in zip(node.binds, elements, strict=True))


def _draw(scope: Scope, node: Node) -> None:
    fixed = as_index(zlib.crc32(node.binds[0].name.encode()))
    seed = Call(INDEX, FRESH_SEED, ()) if node.arguments["fresh"] else fixed
    scope.bind([(node.binds[0], seed)])


class _Registers:
    """Symbols that a nested scope assigns, kept in memory until they can be defined."""

    def __init__(self, scope: Scope, symbols: Sequence[Var]) -> None:
        self._places: dict[Dim, Expr] = {var: as_index(at) for at, var in enumerate(symbols)}
        self._buffer = Buffer("registers", INT64, (len(symbols),))
        scope.add(Reserve(self._buffer, as_index(next(scope.host.blocks)), ZERO))

    def __contains__(self, size: Dim) -> bool:
        return size in self._places

    def load(self, var: Dim) -> Expr:
        return as_index(Load(self._buffer, (self._places[var],)))

    def assign(self, scope: Scope, targets: Sequence[Dim], values: Sequence[Dim]) -> None:
        """Give each of `targets` that is one of the symbols the value beside it."""
        for target, value in zip(targets, values, strict=True):
            if target in self:
                scope.add(Store(self._buffer, (self._places[target],), cast(INT64, value)))

    def finish(self, scope: Scope, node: Node) -> None:
        scope.bind((var, self.load(var)) for var in node.binds)
        for value in node.outputs:
            scope.reserve(value)


def _run_into(inner: Scope, graph: Graph, blocks: Sequence[Expr]) -> list[Value]:
    """Write the work of a subgraph that leaves its outputs in `blocks`, and give those outputs."""
    places = dict(zip(graph.outputs.values(), blocks, strict=True))

    def destination(value: Value) -> tuple[Buffer, Reserve]:
        buffer = Buffer(value.name, value.dtype, value.shape)
        return buffer, Reserve(buffer, places[value], ZERO)

    inner.run(destination)
    return list(places)


def _branch(scope: Scope, node: Node) -> None:
    inputs = [scope.buffer_of(value) for value in node.inputs]
    registers = _Registers(scope, node.binds)
    sides = []
    for graph in node.subgraphs:
        inner = Scope(scope.host, graph, inputs, scope.known)
        results = _run_into(inner, graph, [scope.block_of(value) for value in node.outputs])
        for output, result in zip(node.outputs, results, strict=True):
            registers.assign(inner, output.shape, result.shape)
        sides.append(inner.close())
    scope.add(If(node.arguments["condition"], *sides))
    registers.finish(scope, node)


def _repeat(scope: Scope, node: Node) -> None:
    (graph,), host = node.subgraphs, scope.host
    counter, limit, count = (node.arguments[name] for name in ("counter", "limit", "carried"))
    carried, stacks = node.outputs[:count], node.outputs[count:]
    going = Var("going")
    registers = _Registers(scope, [*node.binds, counter, going])
    registers.assign(scope, node.binds, [0] * len(node.binds))
    registers.assign(scope, [counter, going], [0, node.arguments["begins"]])
    inputs = [scope.buffer_of(value) for value in node.inputs]
    for output, initial, buffer in zip(carried, node.inputs, inputs, strict=False):
        _copy(scope, buffer, initial, scope.block_of(output))
        registers.assign(scope, output.shape, initial.shape)

    varying = [var for var in node.binds if any(var in set(x.shape) for x in carried)]
    current = [Buffer("carried", x.dtype, x.shape) for x in carried]
    inner = Scope(host, graph, [*current, *inputs[count:]], {*scope.known, counter, *varying})
    inner.bind((var, registers.load(var)) for var in (counter, *varying))
    for buffer, output in zip(current, carried, strict=True):
        inner.add(Reserve(buffer, scope.block_of(output), ZERO))
    results = _run_into(inner, graph, [as_index(next(host.blocks)) for _ in graph.outputs])
    for output, result in zip(carried, results, strict=False):
        _copy(inner, inner.buffer_of(result), result, scope.block_of(output))
        registers.assign(inner, output.shape, result.shape)
    for stack, row in zip(stacks, results[count:], strict=False):
        for size, found in zip(stack.shape[1:], row.shape, strict=True):
            if size in registers:
                inner.add(_same_as_before(node, counter, registers.load(size), as_index(found)))
        _copy(inner, inner.buffer_of(row), row, scope.block_of(stack), after=counter)
        registers.assign(inner, stack.shape, [counter + 1, *row.shape])
    for flag in results[len(node.outputs) :]:
        again = Buffer("again", BOOL, (1,))
        inner.add(View(again, inner.buffer_of(flag), ZERO))
        registers.assign(inner, [going], [Load(again, (ZERO,))])
    registers.assign(inner, [counter], [counter + 1])

    unfinished = True if limit is None else registers.load(counter) < limit
    scope.add(While(all_of(registers.load(going) != 0, unfinished), inner.close()))
    registers.finish(scope, node)


def _same_as_before(node: Node, counter: Var, before: Expr, found: Expr) -> Check:
    message = f"{verbatim(node.origin)}: cannot stack results of size {{}} and of size {{}}"
    return Check(any_of(counter == 0, before == found), "ShapeError", message, (before, found))


def _copy(scope: Scope, source: Buffer, value: Value, block: Expr, after: Dim = 0) -> None:
    """Copy `value`, which `source` holds, into `block`, behind `after` others of its size."""
    size = as_index(Buffer(value.name, value.dtype, value.shape).nbytes)
    whole = Buffer("block", UINT8, (size * (after + 1),))
    given, place = Buffer("source", UINT8, (size,)), Buffer("place", UINT8, (size,))
    scope.add(
        Reserve(whole, block, size * after),
        View(given, source, ZERO),
        View(place, whole, size * after),
        Invoke(scope.host.copier.name, (given, place, size)),
    )
