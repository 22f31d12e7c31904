"""The stages of a schedule after inlining, and the loop in which each is computed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorsmith.common.errors import InternalError, ScheduleError, originating_in
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.expr import Axis, Reduce
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.stmt import Check
from tensorsmith.compiler.lang.operations import ComputeOp, LoopOp, Tensor
from tensorsmith.compiler.lang.safety import protect
from tensorsmith.compiler.lang.schedule import Schedule
from tensorsmith.compiler.lang.stage import Stage
from tensorsmith.compiler.lang.sums import widened
from tensorsmith.compiler.lang.transform import inliner


class Placement:
    """`ops` maps each stage with loops, producers first, to its protected and inlined definition.
    `checks` must pass before any of them runs."""

    def __init__(self, schedule: Schedule, arguments: Sequence[Buffer], simplify: Simplifier):
        self.arguments = set(arguments)
        self.ops: dict[Stage, ComputeOp | LoopOp] = {}
        self.checks: list[Check] = []
        inlined: dict[Tensor, ComputeOp] = {}
        inline = inliner(inlined.get)
        for stage in schedule.stages:
            if isinstance(stage.op, LoopOp):
                self.ops[stage] = stage.op
            elif isinstance(stage.op, ComputeOp):
                body, checks = protect(stage.op, simplify)
                self.checks += checks
                body = body if stage.tensorization else tuple(map(widened, body))
                op = replace(stage.op, body=tuple(map(inline, body)))
                if stage.inlined:
                    inlined.update(dict.fromkeys(op.outputs, op))
                else:
                    self.ops[stage] = op
        for stage in self.ops:
            if stage.site:
                with originating_in(schedule.transcript.origin(stage, "compute_at")):
                    self._check_readers(stage, *stage.site)
                    _check_threads(stage)
            if stage.prefetches:
                with originating_in(schedule.transcript.origin(stage, "prefetch")):
                    self._check_prefetches(stage)

    def compute(self, stage: Stage) -> ComputeOp:
        op = self.ops[stage]
        if not isinstance(op, ComputeOp):
            raise InternalError(f"{op.name} is not a compute")
        return op

    def reduction(self, stage: Stage) -> Reduce:
        reduction = self.compute(stage).reduction
        if reduction is None:
            raise InternalError(f"{stage.op.name} is not a reduction")
        return reduction

    @property
    def at_root(self) -> list[Stage]:
        return [stage for stage in self.ops if stage.site is None]

    def within(self, host: Stage, axis: Axis) -> list[Stage]:
        """The stages computed at the loop `axis` of `host` or further in, producers first."""
        depths = {leaf: depth for depth, leaf in enumerate(host.leaves)}

        def inside(stage: Stage) -> bool:
            while stage.site and stage.site[0] is not host:
                stage = stage.site[0]
            return stage.site is not None and depths[stage.site[1]] >= depths[axis]

        return list(filter(inside, self.ops))

    def _check_prefetches(self, stage: Stage) -> None:
        for tensor, axis, _ in stage.prefetches:
            source = stage.schedule[tensor]
            if source in self.within(stage, axis):
                raise ScheduleError(
                    f"cannot prefetch {tensor.name} at the loop {axis.name} of {stage.op.name}: "
                    "it is computed later, inside that loop"
                )

    def _check_readers(self, stage: Stage, host: Stage, axis: Axis) -> None:
        inside = {host, *self.within(host, axis)}
        for reader, op in self.ops.items():
            if reader not in inside and any(t in op.input_tensors for t in stage.op.outputs):
                raise ScheduleError(
                    f"{stage.op.name} is computed in the loop {axis.name} of {host.op.name}, but "
                    f"{op.name} runs outside that loop and would read data that is not written",
                    hint=f"compute {op.name} at that loop too, or {stage.op.name} further out",
                )


def _check_threads(stage: Stage) -> None:
    """A stage inside another one's loops is part of its GPU kernel, and has the same threads."""
    host = stage
    while host.site:
        host = host.site[0]
        around = {thread.tag: thread for thread in host.threads.values()}
        for loop, thread in stage.threads.items():
            if thread.is_block and around:
                raise ScheduleError(
                    f"{stage.op.name} is computed inside a block of {host.op.name}, so its loop "
                    f"{loop.name} cannot be bound to {thread.tag}"
                )
            divides = not (thread.is_virtual or loop.is_reduction)
            if thread.tag in around and divides and stage.scope == "local":
                raise ScheduleError(
                    f"each thread has its own {stage.op.name}, so its loop {loop.name} cannot be "
                    f"bound to {thread.tag}",
                    hint='give it the scope "shared"',
                )
