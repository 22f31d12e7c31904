"""The host program of a model: it checks sizes, carves up the arena, and calls the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from tensorsmith.driver.kernels import KernelTable
from tensorsmith.driver.signature import bind_sizes
from tensorsmith.graph.fusion import Group
from tensorsmith.graph.graph import Graph, Value
from tensorsmith.graph.layout import Layouts
from tensorsmith.graph.memory import ALIGNMENT, Plan, plan_memory
from tensorsmith.graph.rewrite import live_nodes
from tensorsmith.ir.buffer import Buffer
from tensorsmith.ir.build import as_index
from tensorsmith.ir.dtype import UINT8
from tensorsmith.ir.expr import Dim, Expr, Var
from tensorsmith.ir.program import Entry, Program
from tensorsmith.ir.sizes import normal
from tensorsmith.ir.stmt import Allocate, Check, Invoke, Let, Output, Stmt, View, block, verbatim


class WeightBlock:
    """The constants of a model, one after the other in the order in which kernels first use them."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.offsets: dict[Value, int] = {}
        self.arrays: list[tuple[int, NDArray[Any]]] = []
        end = 0
        for value in (value for group in groups for value in group.inputs):
            if value.data is not None and value not in self.offsets:
                self.offsets[value] = start = -(-end // ALIGNMENT) * ALIGNMENT
                self.arrays.append((start, value.data))
                end = start + value.data.nbytes
        self.buffer = Buffer("weights", UINT8, (end,))


def host_program(
    graph: Graph,
    groups: Sequence[Group],
    layouts: Layouts,
    checks: Sequence[Check],
    table: KernelTable,
    advance: Callable[[int, int], None],
) -> tuple[Program, WeightBlock]:
    weights = WeightBlock(groups)
    inputs = {value: Buffer(value.name, value.dtype, value.shape) for value in graph.inputs}
    outputs = {v: Buffer(name, v.dtype, v.shape) for name, v in graph.outputs.items()}
    plan = plan_memory(groups, outputs.keys())
    offsets, arena, definitions = _lay_out_arena(plan)
    buffers = inputs | outputs
    body: list[Stmt] = []

    def buffer_of(value: Value) -> Buffer:
        value = plan.owner(value)
        if value not in buffers:
            buffers[value] = Buffer(value.name, value.dtype, layouts.stored(value, value.shape))
            if value in weights.offsets:
                body.append(View(buffers[value], weights.buffer, as_index(weights.offsets[value])))
            else:
                body.append(View(buffers[value], arena, offsets[plan.places[value]]))
        return buffers[value]

    for done, group in enumerate(groups, start=1):
        if not group.is_alias:
            kernel = table.kernel_for(group, layouts)
            tensors = [buffer_of(value) for value in (*group.inputs, *group.outputs)]
            body.append(Invoke(kernel.name, (*tensors, *kernel.parameters[len(tensors) :])))
        advance(done, len(groups))

    parameters, written = (*inputs.values(), *outputs.values()), tuple(outputs.values())
    prologue = (*bind_sizes(parameters, written), *checks, *map(Output, written))
    main = block(*definitions, Allocate(arena, block(*body)))
    entry = Entry("main", parameters, written, main, prologue)
    return Program((entry,), table.kernels, weights.buffer), weights


def _lay_out_arena(plan: Plan) -> tuple[list[Expr], Buffer, list[Stmt]]:
    """The offset of each slot, the arena, and the statements that compute the offsets at entry."""
    offsets: list[Expr] = []
    definitions: list[Stmt] = []
    end: Dim = 0
    for size in plan.slots:
        offsets.append(as_index(end))
        end = normal(end + size)
        if isinstance(end, Expr):
            definitions.append(let := Let(Var("offset"), end))
            end = let.var
    return offsets, Buffer("arena", UINT8, (end,)), definitions


def requirements(graph: Graph) -> list[Check]:
    """What the operators could not prove of their sizes, each condition once.

    Take them before any pass runs, since a rewrite may drop the node that stated one.
    """
    checks: dict[Expr, Check] = {}
    for node in live_nodes(graph):
        for check in node.definition.checks:
            message = f"{verbatim(node.origin)}: {check.message}"
            checks.setdefault(check.condition, replace(check, message=message))
    return list(checks.values())
