"""The threads that share one result of a reduction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorsmith.ir.expr import Axis
from tensorsmith.lang.stage import Stage
from tensorsmith.schedules.gpu.grid import (
    BLOCK_THREADS,
    ENOUGH_THREADS,
    SECTOR,
    THREAD_X,
    THREAD_Y,
    merge,
    power_of_two,
    spread,
)

# With fewer steps than this for each thread, merging their results would take the most time.
_FEWEST_STEPS = 4


@dataclass(frozen=True)
class Team:
    """`size` threads to a result. They are `adjacent` if what they reduce is so in memory.
    Otherwise neighbouring threads have neighbouring results."""

    size: int
    adjacent: bool
    teams: int  # in a block

    @staticmethod
    def choose(results: int, steps: int, warp: int, *, adjacent: bool) -> Team:
        useful = power_of_two(steps // _FEWEST_STEPS)
        wanted = power_of_two(ENOUGH_THREADS // max(results, 1))
        if adjacent:
            size = min(useful, max(wanted, warp), BLOCK_THREADS)
        else:
            size = min(useful, wanted, BLOCK_THREADS // min(power_of_two(results), SECTOR))
        size = size if size >= _FEWEST_STEPS else 1
        return Team(size, adjacent and size > 1, min(BLOCK_THREADS // size, power_of_two(results)))

    def assign(self, stage: Stage, results: Sequence[Axis]) -> Axis:
        """Give each step of the loops `results` to one team. Returns the loop over teams."""
        return spread(stage, merge(stage, results), self.teams, x=not self.adjacent)

    def share(self, stage: Stage, loops: Sequence[Axis]) -> None:
        """Deal the steps of `loops` out to the members, in turn."""
        if self.size > 1:
            _, member = stage.split(merge(stage, loops), self.size, peel=False)
            stage.bind(member, THREAD_X if self.adjacent else THREAD_Y)
