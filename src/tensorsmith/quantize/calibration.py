"""Runs the float model on the calibration data, to learn what each layer is given."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorsmith.common.errors import ArgumentError, originating_in
from tensorsmith.compiler.driver.compile_model import compile  # noqa: A004
from tensorsmith.compiler.driver.options import Progress
from tensorsmith.compiler.graph.control_flow import with_fixed_seeds
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.measure.comparison import Array, Arrays
from tensorsmith.quantize.quantizable import Layer

_BINS = 2048
_LEVELS = 255
# Below this, the inverse of a scale or its product with another would leave float32.
SMALLEST_SCALE = 2.0**-60


@dataclass(frozen=True)
class Grid:
    """The real numbers `(level - zero) * scale`, for the levels of uint8."""

    scale: float
    zero: int


@dataclass(frozen=True)
class Calibration:
    """`means` has the mean of each input channel."""

    grids: Mapping[Value, Grid]
    means: Mapping[Layer, Array]


def calibrate(
    graph: Graph,
    layers: Sequence[Layer],
    batches: Sequence[Arrays],
    held_out: Sequence[Arrays],
    progress: Progress,
) -> Calibration:
    """The first pass finds each activation's range, and the second how it is spread over that.

    `held_out` is only checked to be valid.
    """
    tapped = {layer.input: layer.name for layer in reversed(layers)}
    observer = compile(with_fixed_seeds(_with_taps(graph, list(tapped))))

    def observe(batch: Arrays) -> dict[Value, Array]:
        with originating_in("the calibration data"):
            seen = dict(zip(tapped, observer.run(batch).values(), strict=True))
        for value, array in seen.items():
            if not np.isfinite(array).all():
                raise ArgumentError(
                    f"the calibration data gives the layer {tapped[value]!r} a NaN or an infinity"
                )
        return seen

    def observations(stage: str) -> Iterator[dict[Value, Array]]:
        for at, batch in enumerate(batches):
            progress(stage, at, len(batches))
            yield observe(batch)

    for batch in held_out:
        observe(batch)
    ranges = dict.fromkeys(tapped, (0.0, 0.0))
    totals: dict[Layer, Any] = dict.fromkeys(layers, 0.0)
    counts = dict.fromkeys(layers, 0)
    for seen in observations("measuring ranges"):
        for value, array in seen.items():
            low, high = ranges[value]
            ranges[value] = float(array.min(initial=low)), float(array.max(initial=high))
        for layer in layers:
            array = seen[layer.input]
            others = tuple(at for at in range(array.ndim) if at != layer.channel_axis)
            totals[layer] += array.sum(others).astype(np.float64)
            counts[layer] += array.size // array.shape[layer.channel_axis]

    histograms = {value: np.zeros(_BINS) for value in tapped}
    for seen in observations("measuring distributions"):
        for value, array in seen.items():
            histograms[value] += _histogram(array, *ranges[value])
    return Calibration(
        {value: _best_grid(histograms[value], *ranges[value]) for value in tapped},
        {layer: totals[layer] / max(counts[layer], 1) for layer in layers},
    )


def _with_taps(graph: Graph, values: Sequence[Value]) -> Graph:
    """A copy of `graph` that gives `values` as its outputs."""
    tapped = copy.copy(graph)
    tapped.outputs = {str(at): x for at, x in enumerate(values)}
    return tapped


def _histogram(array: Array, low: float, high: float) -> Array:
    """Zeros are left out, since every grid has them exactly."""
    factor = (_BINS - 1) / max(high - low, SMALLEST_SCALE)
    bins = (array.ravel() * np.float32(factor) - np.float32(low * factor - 0.5)).astype(np.intp)
    counts = np.bincount(bins, minlength=_BINS)
    counts[int(-np.float32(low * factor - 0.5))] -= array.size - np.count_nonzero(array)
    return counts


def _best_grid(counts: Array, low: float, high: float) -> Grid:
    """Clip rare extremes, as far as the finer steps repay it in squared error."""
    centres, shares = np.linspace(low, high, _BINS), np.linspace(1, 0.05, 96)[:, None]
    below = np.minimum(centres - low * shares, 0) ** 2 @ counts
    above = np.maximum(centres - high * shares, 0) ** 2 @ counts
    steps = (high * shares.T - low * shares) / _LEVELS
    errors = below[:, None] + above + counts.sum() * steps**2 / 12
    first, last = np.unravel_index(errors.argmin(), errors.shape)
    scale = max(float(steps[first, last]), SMALLEST_SCALE)
    return Grid(scale, round(-low * float(shares[first, 0]) / scale))
