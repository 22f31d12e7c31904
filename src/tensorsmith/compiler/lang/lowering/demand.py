"""Which part of each producer one iteration of a consumer's loop needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import TypeAlias

from tensorsmith.compiler.ir.bounds import Span, is_affine, span_of
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.expr import ZERO, Expr, Var
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.traverse import free_variables, loads, substituter
from tensorsmith.compiler.lang.lowering.domain import Domain
from tensorsmith.compiler.lang.operations import ComputeOp
from tensorsmith.compiler.lang.safety import certain_loads
from tensorsmith.compiler.lang.stage import Stage

Region: TypeAlias = tuple[Span, ...]


def whole(buffer: Buffer) -> Region:
    return tuple(map(Span.of_size, buffer.shape))


def domain_over(stage: Stage, region: Region, simplify: Simplifier) -> Domain:
    spans = list(zip(stage.op.axis, region, strict=True))
    origins = {axis: span.first for axis, span in spans}
    return Domain(stage, origins, {axis: simplify(span.extent) for axis, span in spans})


class Demand:
    """Gathers the reads of the stages that run in one iteration, consumers first.

    With `guarded`, the guards of all the loops that are open hold in that iteration.
    """

    def __init__(self, simplify: Simplifier, *, guarded: bool = False) -> None:
        self._simplify = simplify
        self._guarded = guarded
        # The axes along which a span may reach beyond what is really read.
        self._loose: set[tuple[Buffer, int]] = set()
        self._reads: dict[Buffer, list[tuple[tuple[Expr, ...], Set[Var]]]] = {}

    def add(self, op: ComputeOp, domain: Domain) -> None:
        """Note what `op` reads in the loops of `domain` that are not open yet."""
        positions, running, guards = domain.remainder(self._simplify)
        place, simplify = substituter(positions), self._simplify.assuming(*guards)
        runs = all(var.stop is not None and self._simplify.proves(var.stop > 0) for var in running)
        certain, cut_short = set(certain_loads(*op.body)), running & set(free_variables(guards))
        for load in loads(*op.body):
            indices = tuple(map(place, load.indices))
            for at, index in enumerate(indices):
                whole_run = runs and load in certain and cut_short.isdisjoint(index.variables)
                if not (whole_run and is_affine(index, running, self._simplify)):
                    self._loose.add((load.buffer, at))
            self._reads.setdefault(load.buffer, []).append((tuple(map(simplify, indices)), running))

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
            # Ends that are really read need no limit, which would only hide a constant extent.
            is_exact = self._guarded and self._loose.isdisjoint((b, at) for b in buffers)
            region.append(
                (hull.within(limit) if clamp and not is_exact else hull).simplified(self._simplify)
            )
        return tuple(region)
