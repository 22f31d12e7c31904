"""The numbers that CPU schedules derive from a processor."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from tensorsmith.common.target import Processor
from tensorsmith.compiler.choices import Choices
from tensorsmith.compiler.ir.dtype import DType
from tensorsmith.compiler.ir.expr import Axis, Dim
from tensorsmith.compiler.ir.sizes import estimate

MANY_CORES = 32
# Loops are fused until they have this many iterations.
ENOUGH_TASKS = 4 * MANY_CORES
# With fewer element operations than this, waking other threads costs more than it saves.
PARALLEL_WORK = 1 << 14
# Two multiply-add units with a latency of four cycles need this many independent sums.
_BUSY_ACCUMULATORS = 8
# Each row takes an address register.
_MOST_ROWS = 10


@dataclass(frozen=True)
class Machine:
    """A schedule for one that `has_many_cores` gives up some speed for more tasks. Afterwards,
    `task_counts` are those of the loops that would."""

    processor: Processor
    choices: Choices = field(default_factory=Choices)
    has_many_cores: bool = False
    task_counts: list[int] = field(default_factory=list)

    def lacks_tasks(self, count: Dim) -> bool:
        if not isinstance(count, int) or count >= MANY_CORES:
            return False
        self.task_counts.append(count)
        return self.has_many_cores

    def lanes(self, dtype: DType) -> int:
        return self.processor.vector_bytes // dtype.size

    @property
    def tile_vectors(self) -> int:
        """The width of a register tile of six rows, which loads least for its multiplications."""
        return self.processor.registers // 8

    @property
    def tile_bytes(self) -> int:
        return self.tile_vectors * self.processor.vector_bytes

    def tile_rows(self, rows: Dim, vectors: int | None = None, *, taller: bool = False) -> int:
        """A register tile is as tall as registers allow, unless that leaves a thin tail. A narrow
        one may be `taller` than the widest could."""
        vectors = vectors or self.tile_vectors
        tallest = (self.processor.registers - 1) // self.tile_vectors - 1
        if vectors < self.tile_vectors and (taller or vectors == 1):
            tallest = _MOST_ROWS if taller and isinstance(rows, int) else _BUSY_ACCUMULATORS
        if not isinstance(rows, int):
            return self.choices.pick("tile rows", tallest, range(3, tallest))

        def cycles(height: int) -> float:
            busy = max(height * vectors, _BUSY_ACCUMULATORS)
            return busy + 0.25 * vectors if height else 0

        def total(height: int) -> float:
            return rows // height * cycles(height) + cycles(rows % height)

        best = min(range(tallest, 0, -1), key=total)
        return self.choices.pick("tile rows", best, range(3, min(tallest, rows) + 1))


def volume(axes: Iterable[Axis]) -> int:
    """About how many iterations `axes` make together."""
    return math.prod(estimate(axis.extent) for axis in axes)
