"""Constant folding, which evaluates each operator's own definition."""

from __future__ import annotations

import math
from typing import Any

from numpy.typing import NDArray

from tensorsmith.errors import originating_in
from tensorsmith.graph.graph import Graph, Node, Value
from tensorsmith.graph.patterns import pattern
from tensorsmith.graph.rewrite import rewrite
from tensorsmith.ir.expr import Axis
from tensorsmith.ir.sizes import static_shape
from tensorsmith.ir.traverse import free_variables
from tensorsmith.lang.evaluate import evaluate
from tensorsmith.lang.tensor import operations, post_order

# A result that is larger than both limits is cheaper to compute at run time than to store.
_SMALL_BYTES = 1 << 20
_MOST_GROWTH = 8


def fold_constants(graph: Graph) -> Graph:
    def rule(node: Node, arguments: dict[str, Any]) -> list[Value] | None:
        return _fold(node, [value for _, value in node.operator.operands(arguments)])

    return rewrite(graph, rule)


def constant_value(value: Value) -> NDArray[Any] | None:
    """The contents of `value`, if only constants go into it."""

    def sources(one: Value) -> tuple[Value, ...]:
        return one.producer.inputs if one.producer else ()

    known: dict[Value, Value] = {}
    for one in post_order([value], sources):
        if one.producer and one not in known:
            folded = _fold(one.producer, [known.get(source, source) for source in sources(one)])
            if folded is None:
                return None
            known.update(zip(one.producer.outputs, folded, strict=True))
    return known.get(value, value).data


def _fold(node: Node, inputs: list[Value]) -> list[Value] | None:
    """The outputs of `node` as constants, if `inputs` are constants and it is worth it."""
    arrays = [value.data for value in inputs if value.data is not None]
    if not inputs or len(arrays) < len(inputs) or not _is_closed(node):
        return None
    sizes = [(static_shape(value.shape) or (), value.dtype.size) for value in node.outputs]
    produced = sum(math.prod(shape) * size for shape, size in sizes)
    if produced > max(_SMALL_BYTES, _MOST_GROWTH * sum(array.nbytes for array in arrays)):
        return None
    definition = node.definition
    with originating_in(node.origin):
        results = evaluate(definition.results, dict(zip(definition.operands, arrays, strict=True)))
    return [inputs[0].graph.shared_constant(result, inputs[0].name) for result in results]


def _is_closed(node: Node) -> bool:
    """Whether the operands alone decide the results: no size is open, and all is expressions."""
    if node.subgraphs or node.definition.checks or pattern(node).is_opaque:
        return False
    for op in operations(node.definition.results):
        exprs = [*op.outputs[0].shape, *getattr(op, "body", ())]
        exprs += [axis.extent for axis in getattr(op, "reduce_axis", ())]
        if not all(isinstance(variable, Axis) for variable in free_variables(exprs)):
            return False
    return True
