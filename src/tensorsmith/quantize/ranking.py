"""Which layers to give up, for a quantised model to stray less."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from tensorsmith.compiler.driver.compile_model import compile  # noqa: A004
from tensorsmith.compiler.driver.options import Progress
from tensorsmith.compiler.graph.control_flow import with_fixed_seeds
from tensorsmith.measure.comparison import Arrays, overall_errors
from tensorsmith.quantize.insertion import Insertion
from tensorsmith.quantize.quantizable import Layer

# Each layer is tried alone on this many batches.
_RANKING_BATCHES = 4


def rank_by_harm(
    insertion: Insertion,
    candidates: Sequence[Layer],
    batches: Sequence[Arrays],
    expected: Sequence[Arrays],
    limit: float,
    progress: Progress,
) -> tuple[list[Layer], int]:
    """`candidates`, from the one that does most harm for the time that it saves, and how many of
    the first to leave in float32 for an error within `limit`."""
    graph = insertion.switchable(candidates)
    module = compile(with_fixed_seeds(graph))

    def error(chosen: Sequence[Layer], count: int | None = None) -> float:
        switches = insertion.switches(graph, chosen)
        found = (module.run(batch | switches) for batch in batches[:count])
        return max(overall_errors(found, expected[:count]).values())

    harm = {}
    for at, layer in enumerate(candidates):
        progress("trying each layer", at, len(candidates))
        harm[layer] = error([layer], _RANKING_BATCHES) ** 2 / layer.gain
    ranked = sorted(candidates, key=harm.__getitem__, reverse=True)
    progress("choosing layers", 0, 1)
    count = bisect.bisect(range(len(ranked)), False, 1, key=lambda n: error(ranked[n:]) <= limit)
    return ranked, count
