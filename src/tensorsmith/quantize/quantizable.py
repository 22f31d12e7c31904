"""The layers that can be quantised, and what each should gain by it."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.passes.integer_products import columns_last
from tensorsmith.compiler.graph.passes.packing import Blocking
from tensorsmith.compiler.graph.patterns import is_depthwise
from tensorsmith.compiler.ir.dtype import FLOAT32, INT8
from tensorsmith.compiler.ir.sizes import estimate
from tensorsmith.compiler.ops.validate import per_axis
from tensorsmith.compiler.products.instructions import Instruction, cheapest_first

# Costs, in float multiply-adds at full speed: of bringing one byte of weights from memory, and of
# converting one activation on the way in or out.
_BYTE_COST = 2.5
_CONVERSION_COST = 4
# How many times faster than the direct convolution Winograd's is, its transforms included.
_WINOGRAD_GAIN = 2.2
_DEEPEST = 1 << 16  # Longer sums could pass 32 bits.


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution or a matmul with constant weights, and the `dot` that would multiply them.

    One that goes `by_rows` finds a scale for each row of its input in each call.
    """

    name: str
    node: Node
    dot: Instruction
    panel_width: int
    by_rows: bool

    @property
    def input(self) -> Value:
        return self.node.inputs[0]

    @property
    def is_conv(self) -> bool:
        return self.node.operator is ops.conv

    @property
    def channel_axis(self) -> int:
        """The axis of the input that is summed over, and of the result that has the columns."""
        return 1 if self.is_conv else self.input.ndim - 1

    @property
    def groups(self) -> int:
        return int(self.node.arguments.get("groups", 1))

    @property
    def weights(self) -> NDArray[Any]:
        """In the order taps, steps, columns."""
        return columns_last(self.node, np.asarray(self.node.inputs[1].data))

    @property
    def gain(self) -> float:
        """About how much time int8 saves, in float multiply-adds. It may be negative."""
        *kernel, depth, columns = self.weights.shape
        given, made = _elements(self.input), _elements(self.node.outputs[0])
        conversions = (given + made) * _CONVERSION_COST
        if is_depthwise(self.node):
            # It has no sum for an instruction to take, but spares its neighbours their floats.
            return conversions
        rows, count = made / columns, self.weights.size
        floats = count * max(rows / (_WINOGRAD_GAIN if self._suits_winograd else 1), 4 * _BYTE_COST)
        width = self.panel_width if self.groups > 1 else 1
        stored = -(-columns // self.groups // width) * width * self.groups * math.prod(kernel)
        integers = stored * max(rows * self.dot.cost(depth), depth * _BYTE_COST)
        return float(floats - integers - conversions)

    @property
    def _suits_winograd(self) -> bool:
        *kernel, depth, _ = self.weights.shape
        if kernel != [3, 3] or self.groups > 1 or depth < self.panel_width:
            return False
        names = ("strides", "dilations")
        return all(per_axis(self.node.arguments[name], 2, name) == (1, 1) for name in names)


def find_layers(graph: Graph, blocking: Blocking, *, has_data: bool = True) -> list[Layer]:
    """In running order. A name that several would share gets a number."""
    nodes = [node for node in graph.nodes if _is_layer(node)]
    names = [node.label or node.operator.name for node in nodes]
    totals, seen = Counter(names), Counter[str]()
    dots = [dot for dot in blocking.dots if dot.right is INT8]
    layers = []
    for name, node in zip(names, nodes, strict=True):
        seen[name] += 1
        depth = node.inputs[1].shape[1 if node.operator is ops.conv else 0]
        usable = [dot for dot in dots if dot.run == 1] if is_depthwise(node) else dots
        dot = cheapest_first(usable, estimate(depth))[0]
        unique = name if totals[name] == 1 else f"{name}#{seen[name]}"
        # The tokens of a sequence differ too much in size for one scale.
        by_rows = node.operator is ops.matmul and (node.inputs[0].ndim > 2 or not has_data)
        layers.append(Layer(unique, node, dot, blocking.tile_bytes // FLOAT32.size, by_rows))
    return layers


def _is_layer(node: Node) -> bool:
    if node.operator not in (ops.conv, ops.matmul):
        return False
    x, weight, *bias = node.inputs
    if x.dtype is not FLOAT32 or weight.data is None or any(one.data is None for one in bias):
        return False
    is_matrix = node.operator is ops.conv or (weight.ndim == 2 and len(weight.data) < _DEEPEST)
    return is_matrix and bool(weight.data.size and np.isfinite(weight.data).all())


def _elements(value: Value) -> int:
    """An open batch counts as 1."""
    first, *rest = value.shape or (1,)
    return max(estimate(first, 1) * math.prod(map(estimate, rest)), 1)
