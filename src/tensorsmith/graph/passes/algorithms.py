"""Picks how each convolution and matmul is computed, by rewriting it into other operators."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tensorsmith import ops
from tensorsmith.choices import Decisions
from tensorsmith.graph.graph import Graph, Node, Value
from tensorsmith.graph.patterns import is_depthwise
from tensorsmith.graph.rewrite import rewrite
from tensorsmith.ir.dtype import FLOAT32
from tensorsmith.ir.sizes import estimate, format_shape, static_shape
from tensorsmith.lang.dots import Dot
from tensorsmith.ops.convolution import add_bias
from tensorsmith.ops.packed import depthwise_conv, pack_panels, packed_conv, packed_matmul
from tensorsmith.ops.precision import working_dtype
from tensorsmith.ops.validate import per_axis
from tensorsmith.ops.winograd import TILE_SIZES, filter_transform, transform_filters, winograd_conv

# Costs, in multiply-adds at full speed: of bringing one weight from memory, and of transforming
# one point of a Winograd tile for one channel, on the way in or out.
_WEIGHT_COST = 10
_TRANSFORM_COST = 12


@dataclass(frozen=True)
class Blocking:
    """What the target's schedules want of the graph. A panel is one row of a register tile."""

    panel_bytes: int
    winograd: bool = True
    decisions: Decisions = field(default_factory=Decisions)
    dots: tuple[Dot, ...] = ()  # the ways to multiply small integers

    def pack(self, weight: Value, groups: int = 1) -> Value:
        width = self.panel_bytes // working_dtype(weight.dtype).size
        if isinstance(columns := weight.shape[-1], int):
            width = min(width, 1 << max(columns // groups - 1, 0).bit_length())
        panels: Value = pack_panels(weight, width, groups)
        return panels


def choose_algorithms(graph: Graph, blocking: Blocking) -> Graph:
    def rule(node: Node, arguments: dict[str, Any]) -> Any:
        if node.operator is ops.conv:
            result = _convolution(node, arguments, blocking)
            return add_bias(result, arguments["bias"]) if arguments["bias"] else result
        if node.operator is ops.matmul:
            a, b = arguments["a"], arguments["b"]
            if b.ndim == 2 and b.data is not None:
                return packed_matmul(a, blocking.pack(b), b.shape[1])
        return None

    return rewrite(graph, rule)


def _convolution(node: Node, arguments: dict[str, Any], blocking: Blocking) -> Any:
    x, weight, groups = arguments["x"], arguments["weight"], arguments["groups"]
    geometry = {name: arguments[name] for name in ("strides", "pads", "dilations")}
    filters, rank = weight.shape[0], x.ndim - 2
    spacings = {
        step for name in ("strides", "dilations") for step in per_axis(geometry[name], rank, name)
    }
    fits = groups == 1 and spacings == {1} and static_shape(weight.shape[2:]) == (3, 3)
    allowed = blocking.winograd and x.dtype is FLOAT32 and weight.data is not None
    if fits and allowed and (tile := _chosen_tile(node, weight, blocking)):
        panels = blocking.pack(transform_filters(weight, filter_transform(tile)))
        return winograd_conv(x, panels, filters, geometry["pads"], tile)
    filters_last = ops.transpose(weight, (*range(2, x.ndim), 1, 0))
    if is_depthwise(node):
        return depthwise_conv(x, filters_last, **geometry)
    return packed_conv(x, blocking.pack(filters_last, groups), filters, **geometry)


def algorithm_key(node: Node) -> str:
    """Names a convolution to the tuner, and is the same for the operator that replaces it."""
    return f"{format_shape(node.inputs[0].shape)} to {format_shape(node.outputs[0].shape)}"


def _chosen_tile(node: Node, weight: Value, blocking: Blocking) -> int:
    """The side of a Winograd tile, or 0 for the direct convolution."""
    default = _winograd_tile(weight, node.outputs[0]) or 0
    choices = blocking.decisions.about(algorithm_key(node))
    return choices.pick("winograd tile", default, (0, *TILE_SIZES))


def _winograd_tile(weight: Value, result: Value) -> int | None:
    """The tile size that should be fastest, or None if the direct convolution should be."""
    filters, channels = map(estimate, weight.shape[:2])
    images, height, width = estimate(result.shape[0], 1), *map(estimate, result.shape[2:])

    def cost(tile: int | None) -> int:
        if tile is None:
            return 9 * filters * channels * max(images * height * width, _WEIGHT_COST)
        tiles = images * -(-height // tile) * -(-width // tile)
        transforms = tiles * (filters + channels) * _TRANSFORM_COST
        return (tile + 2) ** 2 * (filters * channels * max(tiles, _WEIGHT_COST) + transforms)

    return min((None, *TILE_SIZES), key=cost)
