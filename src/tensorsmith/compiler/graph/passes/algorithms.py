"""Picks how each convolution and matmul is computed, by rewriting it into other operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.passes.held_weights import (
    is_lookup,
)
from tensorsmith.compiler.graph.passes.packing import Blocking, Matrices
from tensorsmith.compiler.graph.patterns import is_depthwise
from tensorsmith.compiler.graph.rewrite import rewrite
from tensorsmith.compiler.ir.dtype import FLOAT32
from tensorsmith.compiler.ir.sizes import estimate, format_shape, static_shape
from tensorsmith.compiler.ops.convolution import add_bias
from tensorsmith.compiler.ops.paged_attention import paged_attention
from tensorsmith.compiler.ops.validate import per_axis
from tensorsmith.compiler.products.direct import (
    depthwise_conv,
    packed_conv,
)
from tensorsmith.compiler.products.winograd import (
    TILE_SIZES,
    filter_transform,
    transform_filters,
    winograd_conv,
)

# Costs, in multiply-adds at full speed: of bringing one weight from memory, and of transforming
# one point of a Winograd tile for one channel, on the way in or out.
_WEIGHT_COST = 10
_TRANSFORM_COST = 12


def filters_last(weight: Value) -> Any:
    """A convolution's weights in the order taps, channels, filters."""
    return ops.transpose(weight, (*range(2, weight.ndim), 1, 0))


def choose_algorithms(graph: Graph, blocking: Blocking) -> Graph:
    matrices = Matrices(graph, blocking)

    def rule(node: Node, arguments: dict[str, Any]) -> Any:
        if node.operator is ops.conv:
            result = _convolution(node, arguments, blocking)
            return add_bias(result, arguments["bias"]) if arguments["bias"] else result
        if node.operator is ops.matmul:
            return matrices.product(arguments["a"], arguments["b"])
        if node.operator is paged_attention:
            return paged_attention(**arguments | {"width": blocking.panel_bytes // FLOAT32.size})
        return matrices.lookup(**arguments) if is_lookup(node) else None

    return rewrite(graph, rule)


def _convolution(node: Node, arguments: dict[str, Any], blocking: Blocking) -> Any:
    x, weight, groups = arguments["x"], arguments["weight"], arguments["groups"]
    geometry = {name: arguments[name] for name in ("strides", "pads", "dilations")}
    spacings = {n for k in ("strides", "dilations") for n in per_axis(geometry[k], x.ndim - 2, k)}
    fits = groups == 1 and spacings == {1} and static_shape(weight.shape[2:]) == (3, 3)
    allowed = blocking.winograd and x.dtype is FLOAT32 and blocking.weights in (None, "f32")
    if fits and allowed and _is_moderate(weight) and (tile := _chosen_tile(node, weight, blocking)):
        transformed = transform_filters(weight, filter_transform(tile))
        packed = blocking.pack(transformed)
        return winograd_conv(x, *packed, geometry["pads"], tile)
    if is_depthwise(node):
        return depthwise_conv(x, filters_last(weight), **geometry)
    return packed_conv(x, None, *blocking.pack(filters_last(weight), groups), **geometry)


def _is_moderate(weight: Value) -> bool:
    """Whether the transforms keep it finite."""
    return weight.data is not None and bool(np.abs(weight.data).max(initial=0) < 2.0**50)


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
