"""How far a quantised model strays, and which layers to give up for it to stray less."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.driver.compile import compile  # noqa: A004
from tensorsmith.driver.module import Progress
from tensorsmith.quantize.data import Batch
from tensorsmith.quantize.insertion import Insertion
from tensorsmith.quantize.layers import Layer

# Each layer is tried alone on this many batches.
_RANKING_BATCHES = 4


def output_errors(
    run: Callable[[Batch], Batch], batches: Sequence[Batch], expected: Sequence[Batch]
) -> dict[str, float]:
    """For floats, the root mean square of the error over that of the values. For other types,
    the share of the elements that differ."""
    sums = {name: np.zeros(2) for name in expected[0]}
    for batch, wanted in zip(batches, expected, strict=True):
        for name, found in run(batch).items():
            sums[name] += _error_and_size(found, wanted[name])
    shares = {
        name: error / size if size else float(error > 0) for name, (error, size) in sums.items()
    }
    is_real = {name: _is_real(array) for name, array in expected[0].items()}
    return {name: math.sqrt(x) if is_real[name] else float(x) for name, x in shares.items()}


def _is_real(array: NDArray[Any]) -> bool:
    return array.dtype.kind not in "iub"


def _error_and_size(found: NDArray[Any], wanted: NDArray[Any]) -> tuple[float, float]:
    """An output that changed its shape, or is no longer finite, counts as wholly wrong."""
    is_alike = found.shape == wanted.shape
    if not _is_real(wanted):
        return int(np.count_nonzero(found != wanted)) if is_alike else wanted.size, wanted.size
    counted = np.isfinite(wanted)
    values = wanted[counted].astype(np.float64)
    size = float(values @ values)
    if not is_alike or not np.isfinite(found[counted]).all():
        return size, size
    differences = found[counted].astype(np.float64) - values
    return float(differences @ differences), size


def rank_by_harm(
    insertion: Insertion,
    candidates: Sequence[Layer],
    batches: Sequence[Batch],
    expected: Sequence[Batch],
    limit: float,
    progress: Progress,
) -> tuple[list[Layer], int]:
    """`candidates`, from the one that does most harm for the time that it saves, and how many of
    the first to leave in float32 for an error within `limit`."""
    graph = insertion.switchable(candidates)
    module = compile(graph)

    def error(chosen: Sequence[Layer], count: int | None = None) -> float:
        switches = insertion.switches(graph, chosen)
        errors = output_errors(
            lambda batch: module.run(batch | switches), batches[:count], expected[:count]
        )
        return max(errors.values())

    harm = {}
    for at, layer in enumerate(candidates):
        progress("trying each layer", at, len(candidates))
        harm[layer] = error([layer], _RANKING_BATCHES) ** 2 / layer.gain
    ranked = sorted(candidates, key=harm.__getitem__, reverse=True)
    progress("choosing layers", 0, 1)
    count = bisect.bisect(range(len(ranked)), False, 1, key=lambda n: error(ranked[n:]) <= limit)
    return ranked, count
