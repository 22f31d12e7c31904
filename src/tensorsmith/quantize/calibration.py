"""Runs the float model on the calibration data, to learn what each layer is given."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.driver.compile import compile  # noqa: A004
from tensorsmith.driver.module import Progress
from tensorsmith.errors import ArgumentError, originating_in
from tensorsmith.graph.graph import Graph, Value
from tensorsmith.quantize.data import Batch
from tensorsmith.quantize.layers import Layer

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
    """`means` has the mean of each input channel, and `outputs` the model's for each batch."""

    grids: Mapping[Value, Grid]
    means: Mapping[Layer, NDArray[Any]]
    outputs: Sequence[Batch]


def calibrate(
    graph: Graph, layers: Sequence[Layer], batches: Sequence[Batch], progress: Progress
) -> Calibration:
    """The first pass finds each activation's range, and the second how it is spread over that."""
    tapped = {layer.input: layer.name for layer in reversed(layers)}
    observer = compile(_with_taps(graph, list(tapped)))

    def observations(stage: str) -> Iterator[tuple[Batch, dict[Value, NDArray[Any]]]]:
        for at, batch in enumerate(batches):
            progress(stage, at, len(batches))
            with originating_in(f"calibration batch {at}"):
                results = list(observer.run(batch).values())
            seen = dict(zip(tapped, results[len(graph.outputs) :], strict=True))
            yield dict(zip(graph.outputs, results, strict=False)), seen

    ranges, outputs = dict.fromkeys(tapped, (0.0, 0.0)), []
    totals: dict[Layer, Any] = dict.fromkeys(layers, 0.0)
    counts = dict.fromkeys(layers, 0)
    for results, seen in observations("measuring ranges"):
        outputs.append(results)
        for value, array in seen.items():
            low, high = ranges[value]
            ranges[value] = float(array.min(initial=low)), float(array.max(initial=high))
            if not np.isfinite(ranges[value]).all():
                raise ArgumentError(
                    f"the calibration data gives the layer {tapped[value]!r} a NaN or an infinity"
                )
        for layer in layers:
            array = seen[layer.input]
            others = tuple(at for at in range(array.ndim) if at != layer.channel_axis)
            totals[layer] += array.sum(others).astype(np.float64)
            counts[layer] += array.size // array.shape[layer.channel_axis]

    histograms = {value: np.zeros(_BINS) for value in tapped}
    for _, seen in observations("measuring distributions"):
        for value, array in seen.items():
            histograms[value] += _histogram(array, *ranges[value])
    return Calibration(
        {value: _best_grid(histograms[value], *ranges[value]) for value in tapped},
        {layer: totals[layer] / max(counts[layer], 1) for layer in layers},
        outputs,
    )


def _with_taps(graph: Graph, values: Sequence[Value]) -> Graph:
    """A copy of `graph` that gives `values` after its own outputs."""
    tapped = copy.copy(graph)
    tapped.outputs = {str(at): x for at, x in enumerate((*graph.outputs.values(), *values))}
    return tapped


def _histogram(array: NDArray[Any], low: float, high: float) -> NDArray[Any]:
    """Zeros are left out, since every grid has them exactly."""
    factor = (_BINS - 1) / max(high - low, SMALLEST_SCALE)
    bins = (array.ravel() * np.float32(factor) - np.float32(low * factor - 0.5)).astype(np.intp)
    counts = np.bincount(bins, minlength=_BINS)
    counts[int(-np.float32(low * factor - 0.5))] -= array.size - np.count_nonzero(array)
    return counts


def _best_grid(counts: NDArray[Any], low: float, high: float) -> Grid:
    """Clip rare extremes, as far as the finer steps repay it in squared error."""
    centres, shares = np.linspace(low, high, _BINS), np.linspace(1, 0.05, 96)[:, None]
    below = np.minimum(centres - low * shares, 0) ** 2 @ counts
    above = np.maximum(centres - high * shares, 0) ** 2 @ counts
    steps = (high * shares.T - low * shares) / _LEVELS
    errors = below[:, None] + above + counts.sum() * steps**2 / 12
    first, last = np.unravel_index(errors.argmin(), errors.shape)
    scale = max(float(steps[first, last]), SMALLEST_SCALE)
    return Grid(scale, round(-low * float(shares[first, 0]) / scale))
