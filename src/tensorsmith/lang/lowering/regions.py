"""Which part of each producer one iteration of a consumer's loop needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import TypeAlias

from tensorsmith.ir.bounds import Span, span_of
from tensorsmith.ir.buffer import Buffer
from tensorsmith.ir.expr import ZERO, Expr, Var
from tensorsmith.ir.simplify import Simplifier
from tensorsmith.ir.traverse import loads, substituter
from tensorsmith.lang.lowering.domain import Domain
from tensorsmith.lang.stage import Stage
from tensorsmith.lang.tensor import ComputeOp

Region: TypeAlias = tuple[Span, ...]


def whole(buffer: Buffer) -> Region:
    return tuple(map(Span.of_size, buffer.shape))


def domain_over(stage: Stage, region: Region, simplify: Simplifier) -> Domain:
    spans = list(zip(stage.op.axis, region, strict=True))
    origins = {axis: span.first for axis, span in spans}
    return Domain(stage, origins, {axis: simplify(span.extent) for axis, span in spans})


class Demand:
    """Gathers the reads of the stages that run in one iteration, consumers first."""

    def __init__(self, simplify: Simplifier) -> None:
        self._simplify = simplify
        self._reads: dict[Buffer, list[tuple[tuple[Expr, ...], Set[Var]]]] = {}

    def add(self, op: ComputeOp, domain: Domain) -> None:
        """Note what `op` reads in the loops of `domain` that are not open yet."""
        positions, running, guards = domain.remainder(self._simplify)
        place, guarded = substituter(positions), self._simplify.assuming(*guards)
        for load in loads(*op.body):
            reads = self._reads.setdefault(load.buffer, [])
            reads.append((tuple(guarded(place(index)) for index in load.indices), running))

    def across(self, threads: Set[Var]) -> Demand:
        """What all the values of `threads`, whose loops are open, read between them."""
        wider = Demand(self._simplify)
        for buffer, reads in self._reads.items():
            wider._reads[buffer] = [(indices, running | threads) for indices, running in reads]
        return wider

    def is_read(self, buffers: Sequence[Buffer]) -> bool:
        return any(buffer in self._reads for buffer in buffers)

    def region(self, buffers: Sequence[Buffer], limits: Region, *, clamp: bool = True) -> Region:
        """A box around all reads of `buffers`. Those that really happen lie within `limits`."""
        reads = [read for buffer in buffers for read in self._reads.get(buffer, ())]
        region = []
        for at, limit in enumerate(limits):
            hull: Span | None = None
            distinct: Mapping[Expr, Set[Var]] = {indices[at]: run for indices, run in reads}
            for index, running in distinct.items():
                span = span_of(index, running, self._simplify) or limit
                hull = span if hull is None else hull.hull(span).simplified(self._simplify)
            hull = hull or Span(ZERO, ZERO - 1)
            region.append((hull.within(limit) if clamp else hull).simplified(self._simplify))
        return tuple(region)
