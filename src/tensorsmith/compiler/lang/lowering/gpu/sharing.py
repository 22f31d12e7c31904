"""Which stages the threads of a block compute together, and which each has to itself."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsmith.compiler.ir.expr import Axis
from tensorsmith.compiler.lang.lowering.placement import Placement
from tensorsmith.compiler.lang.stage import Stage


def hosts(stage: Stage) -> Iterator[tuple[Stage, Axis]]:
    """The loops that `stage` is computed in, the innermost host first."""
    while stage.site:
        yield stage.site
        stage = stage.site[0]


def thread_loops(stage: Stage) -> dict[Axis, str]:
    """The loops of `stage` that are bound to a threadIdx, with their tags."""
    return {a: t.tag for a, t in stage.threads.items() if not (t.is_block or t.is_virtual)}


def reduces_across_threads(stage: Stage) -> bool:
    return any(loop.is_reduction for loop in stage.threads)


class Sharing:
    """`stages` are `root` and those inside it. A block computes the `shared` ones once, for all
    of its threads, into shared memory."""

    def __init__(self, root: Stage, placement: Placement) -> None:
        self._placement = placement
        inside = placement.within(root, root.leaves[0])
        self.stages = [*inside, root]
        self.shared: set[Stage] = set()
        for stage in reversed(inside):
            if self._is_divided(stage) or self._feeds_the_block(stage):
                self.shared.add(stage)

    def waits_in(self, stage: Stage, loop: Axis) -> bool:
        """Whether a stage inside `loop` has a barrier, which every thread must then reach."""
        inside = self._placement.within(stage, loop)
        return any(other in self.shared or reduces_across_threads(other) for other in inside)

    def _is_divided(self, stage: Stage) -> bool:
        """Threads that split a reduction can each keep its result, unless they are already at
        different elements."""
        taken = set(self._tags_around(stage))
        loops = thread_loops(stage).items()
        return stage.scope == "shared" or any(not a.is_reduction or t in taken for a, t in loops)

    def _tags_around(self, stage: Stage) -> Iterator[str]:
        for host, site in hosts(stage):
            depth = next(at for at, loop in enumerate(host.leaves) if loop is site)
            outside = set(host.leaves[: depth + 1])
            is_reducing = any(loop.is_reduction for loop in outside)
            for loop, tag in thread_loops(host).items():
                if loop in outside or (loop.is_reduction and is_reducing):
                    yield tag
            if host in self.shared:
                return

    def _feeds_the_block(self, stage: Stage) -> bool:
        """A shared stage takes all threads, even those with no element of their own."""
        around = {host for host, _ in hosts(stage)}
        for reader in self.stages:
            if not set(self._placement.ops[reader].input_tensors).isdisjoint(stage.op.outputs):
                between = {reader, *(host for host, _ in hosts(reader))} - around
                if not between.isdisjoint(self.shared):
                    return True
        return False
