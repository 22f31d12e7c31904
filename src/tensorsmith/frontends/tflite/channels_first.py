"""Removes the transposes between convolutions.

TensorFlow has channels last, and our operators have them first, so each converter transposes there
and back. Moving every transpose past the operators that follow it makes the pairs meet and cancel.
The passes then see the graph that they know, and the layout is channels last again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.rewrite import rewrite
from tensorsmith.compiler.ops import activations, logic, pointwise, reductions
from tensorsmith.compiler.ops.quantization import dequantize, quantize
from tensorsmith.compiler.ops.slicing import strided_slice
from tensorsmith.compiler.ops.validate import normal_axes

_ELEMENTWISE = {module.__name__ for module in (activations, logic, pointwise)}
_REDUCTIONS = (reductions.mean, reductions.sum, reductions.max, reductions.min)


def _to_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def _to_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def channels_first(x: Value) -> Value:
    result: Value = _before(x) or ops.transpose(x, _to_first(x.ndim))
    return result


def channels_last(x: Value) -> Value:
    result: Value = ops.transpose(x, _to_last(x.ndim))
    return result


def _before(x: Value) -> Value | None:
    """What `channels_last` made `x` of, if it did."""
    node = x.producer
    if node and node.operator is ops.transpose and x.ndim > 3:
        return node.inputs[0] if tuple(node.arguments["axes"]) == _to_last(x.ndim) else None
    return None


def keep_channels_first(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(node: Node, arguments: dict[str, Any]) -> Value | None:
    operator = node.operator
    operands: list[Value] = [value for _, value in operator.operands(arguments)]
    rank = max((x.ndim for x in operands), default=0)
    if not any(x.ndim == rank and not x.is_constant and _before(x) for x in operands):
        return None
    if operator is ops.transpose:
        return _before(operands[0]) if tuple(arguments["axes"]) == _to_first(rank) else None
    if (changes := _changes(node, operands, rank)) is None:
        return None
    moved = [
        channels_first(ops.reshape(x, (*[1] * (rank - x.ndim), *x.shape)) if x.ndim < rank else x)
        if x.ndim
        else x
        for x in operands
    ]
    result: Value = operator(**operator.with_operands(arguments, moved) | changes)
    return channels_last(result) if result.ndim == rank else result


def _changes(node: Node, operands: Sequence[Value], rank: int) -> dict[str, Any] | None:
    """The attributes with which the node works on channels that are first, if it can."""
    operator, arguments, places = node.operator, node.arguments, _to_last(rank)
    if operator.function.__module__ in _ELEMENTWISE or operator is ops.cast:
        return {} if node.outputs[0].ndim == rank else None
    if operator in (quantize, dequantize):
        return None if any(table.ndim for table in operands[1:]) else {}
    if operator in (ops.concatenate, strided_slice):
        return {"axis": places[arguments["axis"]]}
    if operator is ops.pad:
        return {"widths": [arguments["widths"][axis] for axis in _to_first(rank)]}
    if operator in _REDUCTIONS:
        axes = [places[axis] for axis in normal_axes(arguments["axis"], rank)]
        kept = [axis for axis in places if axis not in axes]
        return {"axis": sorted(axes)} if arguments["keepdims"] or kept == sorted(kept) else None
    return None
