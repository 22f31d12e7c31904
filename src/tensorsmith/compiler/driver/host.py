"""The host program of a model: it checks sizes, carves up the arena, and calls the kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tensorsmith.compiler.codegen.library_data import Weights
from tensorsmith.compiler.driver.host_control import emit_host_node
from tensorsmith.compiler.driver.host_scope import Host, Scope
from tensorsmith.compiler.driver.kernels import KernelTable
from tensorsmith.compiler.driver.signature import bind_sizes
from tensorsmith.compiler.graph.fusion import Group
from tensorsmith.compiler.graph.graph import Graph
from tensorsmith.compiler.graph.layout import Layouts
from tensorsmith.compiler.graph.symbols import roots
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.program import Entry, Program
from tensorsmith.compiler.ir.stmt import Output


def host_program(
    graph: Graph,
    layouts: Mapping[Graph, Layouts],
    groups: Mapping[Graph, list[Group]],
    table: KernelTable,
    earlier: Weights,
    advance: Callable[[int, int], None],
) -> tuple[Program, Weights]:
    """The program, and its weights after the `earlier` ones, which it may share."""
    host = Host(graph, layouts, groups, table, earlier, emit_host_node, advance)
    entries = tuple(_entry(host, function) for function in (graph, *graph.siblings))
    return Program(entries, table.kernels, host.weights.buffer), host.weights.arrays


def _entry(host: Host, graph: Graph) -> Entry:
    inputs = [Buffer(value.name, value.dtype, value.shape) for value in graph.inputs]
    outputs = {v: Buffer(name, v.dtype, v.shape) for name, v in graph.outputs.items()}
    known = roots(size for buffer in inputs for size in buffer.shape)
    scope = Scope(host, graph, inputs, known)
    scope.add(*bind_sizes(inputs, ()))
    scope.bind(())
    for value, buffer in outputs.items():
        if roots(value.shape) <= known:
            scope.define(value, buffer, Output(buffer))
    prologue = scope.take()
    scope.run(lambda value: (outputs[value], Output(outputs[value])))
    written = tuple(outputs.values())
    defaults = {
        buffer: (host.weights.offset(array), array.shape)
        for buffer in inputs
        if (array := graph.defaults.get(buffer.name)) is not None
    }
    named = {buffer.name: buffer for buffer in inputs}
    state = {named[name]: outputs[graph.outputs[result]] for name, result in graph.state.items()}
    changed = (group.takes_place[0].name for group in host.groups[graph] if group.takes_place)
    in_place = tuple(named[name] for name in dict.fromkeys(changed))
    parameters, body = (*inputs, *written), scope.close()
    orders = ((named[x.name], host.layouts[graph].order(x)) for x in graph.inputs)
    carried = state, in_place, {buffer: order[0] for buffer, order in orders if order and order[0]}
    return Entry(graph.name, parameters, written, body, tuple(prologue), defaults, *carried)
