"""Picks how each convolution and matmul is computed, by rewriting it into other operators."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorsmith import ops
from tensorsmith.graph.graph import Graph, Node, Value
from tensorsmith.graph.rewrite import rewrite
from tensorsmith.ir.dtype import FLOAT32
from tensorsmith.ir.sizes import estimate, static_shape
from tensorsmith.ops.convolution import add_bias
from tensorsmith.ops.packed import pack_panels, packed_conv, packed_matmul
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

    def panel_width(self, weight: Value) -> int:
        return self.panel_bytes // weight.dtype.size


def choose_algorithms(graph: Graph, blocking: Blocking) -> Graph:
    def rule(node: Node, arguments: dict[str, Any]) -> Value | None:
        if node.operator is ops.conv and arguments["groups"] == 1:
            result = _convolution(node, arguments, blocking)
            return add_bias(result, arguments["bias"]) if arguments["bias"] else result  # type: ignore[no-any-return]
        if (
            node.operator is ops.matmul
            and arguments["b"].ndim == 2
            and arguments["b"].data is not None
        ):
            a, b = arguments["a"], arguments["b"]
            return packed_matmul(a, pack_panels(b, blocking.panel_width(b)), b.shape[1])  # type: ignore[no-any-return]
        return None

    return rewrite(graph, rule)


def _convolution(node: Node, arguments: dict[str, Any], blocking: Blocking) -> Any:
    x, weight, strides, pads, dilations = (
        arguments[name] for name in ("x", "weight", "strides", "pads", "dilations")
    )
    filters, width = weight.shape[0], blocking.panel_width(weight)
    steps = {
        *per_axis(strides, x.ndim - 2, "strides"),
        *per_axis(dilations, x.ndim - 2, "dilations"),
    }
    fits = steps == {1} and static_shape(weight.shape[2:]) == (3, 3) and x.dtype is FLOAT32
    if blocking.winograd and fits and weight.data is not None:
        if tile := _winograd_tile(weight, node.outputs[0]):
            panels = pack_panels(transform_filters(weight, filter_transform(tile)), width)
            return winograd_conv(x, panels, filters, pads, tile)
    panels = pack_panels(ops.transpose(weight, (*range(2, x.ndim), 1, 0)), width)
    return packed_conv(x, panels, filters, strides, pads, dilations)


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
