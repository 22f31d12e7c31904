"""Rounds a layer's weights to int8, with a scale for each output channel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.lang.dots import LARGEST_REACH
from tensorsmith.quantize.calibration import SMALLEST_SCALE
from tensorsmith.quantize.layers import Layer

_LARGEST_LEVEL = 127


@dataclass(frozen=True)
class Rounded:
    """`levels` has the shape of the model's weights. Rounding adds `drift` to the mean results."""

    levels: NDArray[np.int8]
    scales: NDArray[np.float32]
    drift: NDArray[np.float32]


def round_weights(layer: Layer, means: NDArray[Any]) -> Rounded:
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
    drift = np.einsum("dgc,gd->gc", errors.sum(0), means.reshape(layer.groups, depth))
    rank = weights.ndim
    restored = levels.transpose(rank - 1, rank - 2, *range(rank - 2)) if layer.is_conv else levels
    return Rounded(restored.astype(np.int8, order="C"), scales, drift.ravel().astype(np.float32))
