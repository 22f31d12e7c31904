"""The host program of a model: it checks sizes, carves up the arena, and calls the kernels."""

from __future__ import annotations

from collections.abc import Callable

from tensorsmith.driver.host_control import emit_host_node
from tensorsmith.driver.host_scope import Host, Scope, WeightBlock
from tensorsmith.driver.kernels import KernelTable
from tensorsmith.driver.signature import bind_sizes
from tensorsmith.graph.graph import Graph
from tensorsmith.graph.symbols import roots
from tensorsmith.ir.buffer import Buffer
from tensorsmith.ir.program import Entry, Program
from tensorsmith.ir.stmt import Output


def host_program(
    graph: Graph, table: KernelTable, advance: Callable[[int, int], None]
) -> tuple[Program, WeightBlock]:
    host = Host(graph, table, emit_host_node, advance)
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
    entry = Entry("main", (*inputs, *written), written, scope.close(), tuple(prologue), defaults)
    return Program((entry,), table.kernels, host.weights.buffer), host.weights
