"""Constant folding, which evaluates each operator's own definition."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

from numpy.typing import NDArray

from tensorsmith.common.errors import originating_in
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.patterns import pattern
from tensorsmith.compiler.graph.rewrite import rewrite
from tensorsmith.compiler.graph.symbolic import steps
from tensorsmith.compiler.ir.sizes import static_shape
from tensorsmith.compiler.lang.evaluate import evaluate
from tensorsmith.compiler.lang.operations import LoopOp, Tensor, operations, post_order

# A result that is larger than both limits is cheaper to compute at run time than to store.
_SMALL_BYTES = 1 << 20
_MOST_GROWTH = 8
# Evaluation may hold all the steps of a reduction in memory at once.
_MOST_STEPS = 1 << 24
_MOST_STEPS_PER_BYTE = 32
# Explicit loops are evaluated a statement at a time.
_MOST_INTERPRETED_BYTES = 2048


def fold_constants(graph: Graph, but: Container[Node] = ()) -> Graph:
    def rule(node: Node, arguments: dict[str, Any]) -> list[Value] | None:
        operands = [value for _, value in node.operator.operands(arguments)]
        results = None if node in but else _fold(node, [value.data for value in operands])
        if results is None:
            return None
        name = operands[0].name if operands else node.operator.name
        return [new.shared_constant(result, name) for result in results]

    new = graph.sibling()
    return rewrite(graph, rule, new)


def constant_value(value: Value) -> NDArray[Any] | None:
    """The contents of `value`, if only constants go into it."""

    def sources(one: Value) -> tuple[Value, ...]:
        return one.producer.inputs if one.producer else ()

    if not value.is_constant:
        return None
    known: dict[Value, NDArray[Any]] = {}
    for one in post_order([value], sources):
        if one.producer and one not in known:
            folded = _fold(one.producer, [known.get(x, x.data) for x in sources(one)])
            if folded is None:
                return None
            known.update(zip(one.producer.outputs, folded, strict=True))
    return known.get(value, value.data)


def _fold(node: Node, inputs: list[NDArray[Any] | None]) -> list[NDArray[Any]] | None:
    """The outputs of `node`, if all its `inputs` are there and folding is worth it."""
    arrays, definition = [array for array in inputs if array is not None], node.definition
    if len(arrays) < len(inputs) or definition.symbols:
        return None
    given = sum(array.nbytes for array in arrays)
    produced = sum(map(_bytes, definition.results))
    if produced > max(_SMALL_BYTES, _MOST_GROWTH * given):
        return None
    if pattern(node).is_opaque:
        calls = any(
            isinstance(op, LoopOp) and op.calls_host for op in operations(definition.results)
        )
        if calls or given + produced > _MOST_INTERPRETED_BYTES:
            return None
    elif steps(definition) > max(_MOST_STEPS, _MOST_STEPS_PER_BYTE * given):
        return None
    with originating_in(node.origin):
        return evaluate(definition.results, dict(zip(definition.operands, arrays, strict=True)))


def _bytes(tensor: Tensor) -> int:
    return math.prod(static_shape(tensor.shape) or ()) * tensor.dtype.size
