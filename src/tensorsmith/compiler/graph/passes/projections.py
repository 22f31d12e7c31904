"""Merges the projections of one tensor, such as attention's queries, keys and values, into one.

That is one kernel in place of three, with three times the tasks. The parts become views of its
result, so only projections that are read through views anyway are merged.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.passes.scales import unscaled
from tensorsmith.compiler.graph.patterns import is_batched_product, is_view
from tensorsmith.compiler.graph.rewrite import rewrite, users
from tensorsmith.compiler.ir.sizes import estimate, product
from tensorsmith.compiler.ops.slicing import narrow

# More rows hide the cost of starting a kernel. They are then faster apart, since each core makes
# just the heads that it goes on to attend with.
_MOST_ROWS = 64


@dataclass(frozen=True, eq=False)
class _Projection:
    """`x @ weight + bias`, which `last` gives. A factor on that is in both."""

    first: Node
    last: Node
    weight: NDArray[Any]
    bias: NDArray[Any]


def merge_projections(graph: Graph) -> Graph:
    readers = users(graph)
    families = [
        family
        for value, nodes in readers.items()
        if len(family := [p for n in nodes if n and (p := _projection(n, value, readers))]) > 1
    ]
    leaders = {family[0].first: family for family in families}
    parts: dict[Node, Value] = {}

    def rule(node: Node, arguments: dict[str, Any]) -> Value | None:
        if family := leaders.get(node):
            x = arguments["a"]
            weight, bias = (
                x.graph.shared_constant(np.concatenate(arrays, -1))
                for arrays in ([p.weight for p in family], [p.bias for p in family])
            )
            merged, start = x @ weight + bias, 0
            for projection in family:
                parts[projection.last] = narrow(merged, -1, start, projection.bias.size)
                start += projection.bias.size
        return parts.get(node)

    return rewrite(graph, rule) if families else graph


def _projection(
    node: Node, x: Value, readers: Mapping[Value, Sequence[Node | None]]
) -> _Projection | None:
    def sole_reader(node: Node) -> Node | None:
        first, *others = readers[node.outputs[0]]
        return None if others else first

    if node.operator is not ops.matmul or node.inputs[0] is not x or not x.dtype.is_float:
        return None
    weight = node.inputs[1].data
    if weight is None or weight.ndim != 2 or estimate(product(x.shape[:-1]), 128) > _MOST_ROWS:
        return None
    last, bias, user = node, np.zeros(weight.shape[1], weight.dtype), sole_reader(node)
    if user and user.operator is ops.add:
        addends = [v.data for v in user.inputs if v.data is not None and v.shape == bias.shape]
        if addends:
            last, bias, user = user, addends[0], sole_reader(user)
    source, factor = unscaled(user.outputs[0]) if user else (None, 1)
    if user and source is last.outputs[0]:
        last, weight, bias, user = user, weight * factor, bias * factor, sole_reader(user)
    while user and is_view(user):
        user = sole_reader(user)
    return _Projection(node, last, weight, bias) if user and is_batched_product(user) else None
