"""Gathers the constant factors around a batched product into one, on its result.

Exporters scale attention's queries and keys apart. That costs a pass over each, and the keys are
the whole cache. On the result, the factor is part of the product's epilogue.
"""

from __future__ import annotations

from typing import Any

from tensorsmith import ops
from tensorsmith.graph.graph import Graph, Node, Value
from tensorsmith.graph.patterns import is_batched_product, number_in
from tensorsmith.graph.rewrite import rewrite
from tensorsmith.ir.dtype import FLOAT32

# A factor beyond these may be there to keep the product from overflowing or underflowing.
_SMALLEST, _LARGEST = 2.0**-8, 1.0


def gather_scales(graph: Graph) -> Graph:
    def rule(node: Node, arguments: dict[str, Any]) -> Any:
        if is_batched_product(node) and node.inputs[1].data is None:
            (a, left), (b, right) = (unscaled(arguments[name]) for name in "ab")
            return None if left == right == 1 else ops.matmul(a, b) * (left * right)
        x, outer = _scaling(node, arguments) or (None, 1)
        product, inner = unscaled(x) if x else (None, 1)
        if product and product.producer and is_batched_product(product.producer):
            return product * (inner * outer)
        return None

    return rewrite(graph, rule)


def unscaled(x: Value) -> tuple[Value, float]:
    """`x` as a value times a moderate constant, which may be 1."""
    return (x.producer and _scaling(x.producer, x.producer.arguments)) or (x, 1)


def _scaling(node: Node, arguments: dict[str, Any]) -> tuple[Value, float] | None:
    """`(x, factor)`, if the node computes `x * factor` for a moderate constant."""
    if node.operator not in (ops.multiply, ops.divide) or node.outputs[0].dtype is not FLOAT32:
        return None
    x, other = arguments["a"], arguments["b"]
    if node.operator is ops.multiply and number_in(other) is None:
        x, other = other, x
    number = number_in(other)
    if not number or not isinstance(x, Value):
        return None
    # The product may also convert integers, or add axes.
    if x.dtype is not FLOAT32 or x.ndim != node.outputs[0].ndim:
        return None
    factor = number if node.operator is ops.multiply else 1 / number
    return (x, factor) if _SMALLEST <= abs(factor) <= _LARGEST else None
