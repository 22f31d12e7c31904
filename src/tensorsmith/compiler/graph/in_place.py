"""Finds the state that a function can change where it lies, at the cost of what it writes."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.compiler.graph.arena import lifetimes
from tensorsmith.compiler.graph.fusion import Group
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.compiler.graph.places import join, place_of
from tensorsmith.compiler.ir.sizes import same_shape
from tensorsmith.compiler.lang.operations import LoopOp


def update_in_place(graph: Graph, groups: Sequence[Group]) -> None:
    """Mark the groups that lead from a state's input to its output, if each only changes parts of
    what it is given, and is the last to read that."""
    owners, last_use = lifetimes(groups)
    makers = {value: group for group in groups for value in group.outputs}
    given_out = set(graph.outputs.values())
    for name, result in graph.state.items():
        chain, value = [], graph.outputs[result]
        if (node := value.producer) and node.operator is join and not place_of(node.inputs[0]):
            makers[value].takes_place = node.inputs[0], value
            continue
        while value in makers and (changed := _changed_by(group := makers[value])):
            reads = [x for x in group.nodes[0].inputs if owners.get(x, x) is changed]
            if last_use.get(changed) is not group or len(reads) > 1 or changed in given_out:
                break
            if not same_shape(value.shape, graph.outputs[result].shape):
                break
            chain.append(group)
            value = changed
        if value in graph.inputs and value.name == name:
            for group in chain:
                group.takes_place = value, graph.outputs[result]


def _changed_by(group: Group) -> Value | None:
    node = group.nodes[0]
    op = node.definition.results[0].op
    if len(group.nodes) > 1 or not isinstance(op, LoopOp) or len(op.outputs) > 1:
        return None
    pairs = zip(node.inputs, node.definition.operands, strict=True)
    return next((value for value, operand in pairs if operand is op.source), None)
