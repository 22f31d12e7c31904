"""Writes quantisation into a graph, as the pairs that the compiler folds into integer kernels."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.patterns import is_view
from tensorsmith.compiler.graph.rewrite import rewrite, users
from tensorsmith.compiler.ir.dtype import UINT8
from tensorsmith.compiler.ops.logic import where
from tensorsmith.compiler.ops.quantization import centre, dequantize, quantize, requantize
from tensorsmith.compiler.products.instructions import LARGEST_REACH
from tensorsmith.measure.comparison import Arrays
from tensorsmith.quantize.calibration import SMALLEST_SCALE, Calibration, Grid
from tensorsmith.quantize.quantizable import Layer

_LARGEST_LEVEL = 127


@dataclass(frozen=True)
class Rounded:
    """`levels` has the shape of the model's weights. Rounding adds `drift` to the mean results."""

    levels: NDArray[np.int8]
    scales: NDArray[np.float32]
    drift: NDArray[np.float32]


def round_weights(layer: Layer, means: NDArray[Any] | None) -> Rounded:
    """The steps are as fine as they can be without saturating the layer's instruction."""
    weights, dot = np.ascontiguousarray(layer.weights), layer.dot
    largest = np.abs(weights).max(tuple(range(weights.ndim - 1)))
    scales = np.maximum(largest / _LARGEST_LEVEL, dot.reach(weights) / LARGEST_REACH)
    scales = np.maximum(scales, SMALLEST_SCALE).astype(np.float32)
    levels = np.rint(weights / scales)
    # Weights that are all rounded up can pass the limit together.
    while (over := dot.reach(levels) > LARGEST_REACH).any():
        scales[over] *= 1.01
        levels[..., over] = np.rint(weights[..., over] / scales[over])

    *_, depth, columns = weights.shape
    errors = (levels * scales - weights).reshape(-1, depth, layer.groups, columns // layer.groups)
    means = np.zeros(layer.groups * depth) if means is None else means
    drift = np.einsum("dgc,gd->gc", errors.sum(0), means.reshape(layer.groups, depth))
    rank = weights.ndim
    restored = levels.transpose(rank - 1, rank - 2, *range(rank - 2)) if layer.is_conv else levels
    return Rounded(restored.astype(np.int8, order="C"), scales, drift.ravel().astype(np.float32))


class Insertion:
    """Makes the versions of a float `graph` in which some of its `layers` are quantised."""

    def __init__(self, graph: Graph, layers: Sequence[Layer], calibration: Calibration) -> None:
        self._graph = graph
        self._layers = {layer.node: layer for layer in layers}
        self._grids = calibration.grids
        self._weights = {
            layer: round_weights(layer, calibration.means.get(layer)) for layer in layers
        }
        self._readers = users(graph)
        prefix = "/" * max(len(value.name) for value in graph.inputs)
        switched = (*layers, *self._stored_as_levels(layers))
        self._switch_names = {thing: f"{prefix}{at}" for at, thing in enumerate(switched)}

    def fixed(self, chosen: Collection[Layer]) -> Graph:
        return self._rewritten(chosen, switchable=False)

    def switchable(self, candidates: Collection[Layer]) -> Graph:
        """A graph with both forms of each of `candidates`, and inputs that choose between them."""
        return self._rewritten(candidates, switchable=True)

    def switches(self, graph: Graph, chosen: Collection[Layer]) -> Arrays:
        """The inputs with which the `switchable` graph computes what `fixed(chosen)` does."""
        on, present = {*chosen, *self._stored_as_levels(chosen)}, {x.name for x in graph.inputs}
        names = self._switch_names.items()
        return {name: np.array(thing in on) for thing, name in names if name in present}

    def _rewritten(self, chosen: Collection[Layer], *, switchable: bool) -> Graph:
        new, stored = self._graph.sibling(), self._stored_as_levels(chosen)

        def either(thing: Layer | Value, quantized: Value, plain: Any) -> Any:
            if not switchable:
                return quantized
            return where(new.input(self._switch_names[thing], (), "bool"), quantized, plain)

        def rule(node: Node, arguments: dict[str, Any]) -> Any:
            layer, output = self._layers.get(node), node.outputs[0]
            if layer not in chosen and output not in stored:
                return None
            result = node.operator(**arguments)
            if layer is not None and layer in chosen:
                grid, weights = self._grids.get(layer.input), self._weights[layer]
                result = either(layer, _quantized_layer(layer, arguments, grid, weights), result)
            if output in stored:
                result = either(output, _on_grid(result, stored[output]), result)
            return result

        return rewrite(self._graph, rule, new)

    def _stored_as_levels(self, chosen: Collection[Layer]) -> Mapping[Value, Grid]:
        """The activations that are quantised as soon as they are made, for all their readers.

        Between convolutions that halves the traffic of a residual. A transformer's residuals are
        too sensitive for it.
        """
        stored: dict[Value, Grid] = {}
        quantized = {layer.node for layer in chosen if not layer.by_rows}
        for layer in (layer for layer in chosen if not layer.by_rows):
            value, readers = layer.input, self._readers[layer.input]
            others = [reader for reader in readers if reader not in quantized]
            if others and not (layer.is_conv and all(map(_is_addition, others))):
                continue
            while (node := value.producer) and len(node.outputs) == 1 and not node.subgraphs:
                stored[value] = self._grids[layer.input]
                moves = is_view(node) or node.operator is ops.max_pool
                if not moves or len(node.inputs) > 1 or len(self._readers[node.inputs[0]]) > 1:
                    break
                (value,) = node.inputs
        return stored


def _is_addition(reader: Node | None) -> bool:
    return reader is not None and reader.operator is ops.add


def _on_grid(x: Value, grid: Grid) -> Any:
    scale, zero = np.array(grid.scale, np.float32), np.array(grid.zero, np.uint8)
    return dequantize(quantize(x, scale, zero, "uint8"), scale, zero)


def _quantized_layer(
    layer: Layer, arguments: dict[str, Any], grid: Grid | None, rounded: Rounded
) -> Any:
    x, weight, *bias = (value for _, value in layer.node.operator.operands(arguments))
    levels = x.graph.shared_constant(rounded.levels, weight.name)
    shift = (bias[0].data if bias else 0) - rounded.drift
    if grid is None or layer.by_rows:
        return _product_by_rows(x, levels) * rounded.scales + shift
    x, weight = _on_grid(x, grid), dequantize(levels, rounded.scales, axis=int(not layer.is_conv))
    if layer.is_conv:
        return ops.conv(**{**arguments, "x": x, "weight": weight, "bias": shift})
    return x @ weight + shift


def _product_by_rows(x: Value, levels: Value) -> Any:
    """A row with a NaN or an infinity has that for its scale, and spoils only its own results."""
    scale = ops.maximum(ops.max(ops.abs(x), -1, keepdims=True) / _LARGEST_LEVEL, SMALLEST_SCALE)
    zero = np.array(_LARGEST_LEVEL + 1, np.uint8)
    rounded = requantize(x, 1 / scale, zero, UINT8, UINT8.limits)
    return ops.cast(centre(rounded, zero) @ centre(levels, None), x.dtype) * scale
