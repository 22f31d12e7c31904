"""Builds the loop nest of a schedule, from the outside in.

Each split's tail is decided on the way down, so that the producers computed further in see
constant extents in full tiles and tails alike.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tensorsmith.errors import ScheduleError, originating_in
from tensorsmith.ir.buffer import Buffer
from tensorsmith.ir.build import all_of, as_index, logical_not, minimum
from tensorsmith.ir.expr import FALSE, ONE, TRUE, ZERO, Axis, Const, Expr, Load, Select, Var
from tensorsmith.ir.simplify import Simplifier
from tensorsmith.ir.stmt import (
    NOTHING,
    For,
    If,
    Let,
    Stmt,
    Store,
    allocating,
    block,
)
from tensorsmith.ir.traverse import substitute, substituter, swap_buffers
from tensorsmith.lang.lowering.domain import Domain
from tensorsmith.lang.lowering.gpu.nest import launch_nest
from tensorsmith.lang.lowering.placement import Placement
from tensorsmith.lang.lowering.prefetch import prefetches_for
from tensorsmith.lang.lowering.regions import Demand, Region, domain_over, whole
from tensorsmith.lang.lowering.storage import Storage, locate, storage_for
from tensorsmith.lang.lowering.updates import accumulate, assign
from tensorsmith.lang.relations import Split
from tensorsmith.lang.stage import Stage
from tensorsmith.lang.tensor import LoopOp
from tensorsmith.lang.tensorize import Tensorization

_MOST_TILE_SIZES = 8


@dataclass(frozen=True)
class _Scope:
    """What holds at one place in the nest. `limits` bound what stages further in may compute."""

    simplify: Simplifier
    storage: Mapping[Buffer, Storage] = field(default_factory=dict)
    limits: Mapping[Stage, Region] = field(default_factory=dict)

    def assuming(self, condition: Expr) -> _Scope:
        return replace(self, simplify=self.simplify.assuming(condition))

    def locate(self, stmt: Stmt) -> Stmt:
        return locate(stmt, self.storage)


_Inside = Callable[[Domain, _Scope], Stmt]


def build_nest(placement: Placement, simplify: Simplifier) -> tuple[Stmt, ScheduleError | None]:
    """The loops, and why a GPU cannot run them if it cannot."""
    regions = {stage: whole(stage.op.outputs[0]) for stage in placement.at_root}
    nest = _Nest(placement)
    body = nest.produce(regions, _Scope(simplify), lambda _: NOTHING)
    for stage, reason in nest.mismatches.items():
        if reason is not None:
            with originating_in(stage.schedule.transcript.origin(stage, "tensorize")):
                raise ScheduleError(f"cannot tensorize {stage.op.name}: {reason}")
    return body, nest.not_for_gpus


class _Nest:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        # For each tensorized stage, why its first tile did not match. None once any tile has.
        self.mismatches: dict[Stage, str | None] = {}
        self.not_for_gpus: ScheduleError | None = None

    def produce(
        self, regions: Mapping[Stage, Region], scope: _Scope, then: Callable[[_Scope], Stmt]
    ) -> Stmt:
        """Allocate and compute a region of each stage, and go on with `then`."""
        storage = {
            tensor: storage_for(
                tensor, stage, whole(tensor) if stage.site is None else region, scope.simplify
            )
            for stage, region in regions.items()
            for tensor in stage.op.outputs
            if tensor not in self._placement.arguments
        }
        scope = replace(scope, storage={**scope.storage, **storage})
        stages = (self._stage(stage, region, scope) for stage, region in regions.items())
        return allocating((kept.buffer for kept in storage.values()), block(*stages, then(scope)))

    def _stage(self, stage: Stage, region: Region, scope: _Scope) -> Stmt:
        op = self._placement.ops[stage]
        if isinstance(op, LoopOp):
            swaps = {tensor: kept.buffer for tensor, kept in scope.storage.items()}
            return swap_buffers(scope.locate(op.body), swaps)
        if stage.site is None and stage.leaves:
            try:
                return launch_nest(stage, self._placement, scope.simplify, scope.storage)
            except ScheduleError as error:
                self.not_for_gpus = self.not_for_gpus or error.with_traceback(None)
        domain = domain_over(stage, region, scope.simplify)
        if op.reduction is None:
            return self._loops(stage.leaves, domain, scope, self._store)
        called = stage.tensorization and stage.tensorization.first
        reducing = [at for at, a in enumerate(stage.leaves) if a.is_reduction or a is called]
        start = min(reducing, default=len(stage.leaves))
        outside, inside = stage.leaves[:start], stage.leaves[start:]

        def reduce(domain: Domain, scope: _Scope) -> Stmt:
            spatial = [axis for axis in inside if not axis.is_reduction]
            reset = self._loops(spatial, domain, scope, self._reset, hosting=False)
            return block(reset, self._loops(inside, domain, scope, self._update))

        return self._loops(outside, domain, scope, reduce)

    def _loops(
        self,
        axes: Sequence[Axis],
        domain: Domain,
        scope: _Scope,
        innermost: _Inside,
        *,
        hosting: bool = True,
    ) -> Stmt:
        """Open the loops `axes` around `innermost`. With `hosting`, producers run inside them."""
        if not axes:
            return innermost(domain, scope)
        axis, stage = axes[0], domain.stage
        thread = stage.threads.get(axis)
        kind = "parallel" if thread and thread.is_block else stage.kinds.get(axis, "serial")
        tensorized = stage.tensorization
        if hosting and tensorized and tensorized.first is axis:
            try:
                call = self._call(tensorized, axes, domain, scope)
                self.mismatches[stage] = None
                return call
            except ScheduleError as error:
                self.mismatches.setdefault(stage, error.cause)

        def deeper(domain: Domain, scope: _Scope) -> Stmt:
            def rest(scope: _Scope) -> Stmt:
                return self._loops(axes[1:], domain, scope, innermost, hosting=hosting)

            return self._host(axis, domain, scope, rest) if hosting else rest(scope)

        def iteration(value: Expr, domain: Domain, scope: _Scope) -> Stmt:
            domain, guards = domain.at(axis, value)
            return _branch(all_of(*guards), scope, lambda s: _fit_tiles(domain, s, deeper))

        def loop(extent: Expr, domain: Domain) -> Stmt:
            extent = scope.simplify(extent)
            if isinstance(extent, Const) and extent.value <= 1:
                return iteration(ZERO, domain, scope) if extent is ONE else NOTHING
            var = Var(axis.name, start=ZERO, stop=extent)
            body = iteration(var, domain, scope.assuming(extent > 0))
            return For(var, extent, body, kind, thread.tag if thread else None)

        if kind == "serial" and not thread and self._last_step_differs(axis, domain):
            last = domain.extent(axis) - 1
            final = _branch(last >= 0, scope, lambda s: iteration(last, domain, s))
            return block(loop(last, domain), final)
        split = next((s for s in domain.undecided() if s.outer is axis), None)
        if split is None or kind == "parallel" or not _peels(split, domain, scope):
            return loop(domain.extent(axis), domain)
        extent, factor = domain.extent(split.whole), domain.factor(split)

        def tail(scope: _Scope) -> Stmt:
            return _tile(
                split, extent % factor, domain, scope, partial(iteration, extent // factor)
            )

        full = loop(extent // factor, domain.with_extent(split.inner, factor))
        return block(full, _branch(extent % factor > 0, scope, tail))

    def _last_step_differs(self, axis: Axis, domain: Domain) -> bool:
        """Whether a reduction tests something that holds in all steps of `axis` but the last, as
        that of `rfactor` does. With that step set apart, the others need no test."""
        op = self._placement.compute(domain.stage)
        if axis not in set(op.reduce_axis):
            return False
        source = op.step
        if not isinstance(source, Select) or axis not in source.condition.variables:
            return False
        sooner = Simplifier().assuming(axis + 1 < axis.first + axis.extent)
        return sooner.proves(source.condition)

    def _host(
        self, axis: Axis, domain: Domain, scope: _Scope, rest: Callable[[_Scope], Stmt]
    ) -> Stmt:
        """The producers and prefetches of one iteration of `axis`, followed by `rest`."""
        stage = domain.stage
        here = self._placement.at(stage, axis)
        prefetches = [(tensor, ahead) for tensor, at, ahead in stage.prefetches if at is axis]
        if not here and not prefetches:
            return rest(scope)
        demand = Demand(scope.simplify, guarded=True)
        demand.add(self._placement.compute(stage), domain)
        limits = dict(scope.limits)
        for producer in reversed(self._placement.within(stage, axis)):
            outputs = producer.op.outputs
            limits[producer] = demand.region(outputs, limits.get(producer) or whole(outputs[0]))
            inner = domain_over(producer, limits[producer], scope.simplify)
            demand.add(self._placement.compute(producer), inner)
        fetches = [
            scope.locate(prefetches_for(tensor, demand, domain.values[axis], ahead))
            for tensor, ahead in prefetches
        ]
        regions = {producer: limits[producer] for producer in here}
        return block(*fetches, self.produce(regions, replace(scope, limits=limits), rest))

    def _call(
        self, tensorized: Tensorization, loops: Sequence[Axis], domain: Domain, scope: _Scope
    ) -> Stmt:
        """The call that replaces `loops` in this tile. Refuses a tile that differs."""
        op, simplify = self._placement.compute(domain.stage), scope.simplify
        for loop, step in tensorized.steps(loops).items():
            found, wanted = simplify.size(domain.extent(loop)), simplify.interval(step)[1] + 1
            domain, guards = domain.at(loop, step)
            if not simplify.proves(all_of(found == wanted, *guards)):
                raise ScheduleError(
                    f"the loop {loop.name} has {found} steps, and the intrinsic {wanted}"
                )
        value = substitute(op.step, domain.positions())
        store = scope.locate(assign(domain.elements()[0], value))
        assert isinstance(store, Store)
        element = Load(store.buffer, store.indices)
        return tensorized.call(tensorized.windows(element, store.value, op.reducer, simplify))

    def _store(self, domain: Domain, scope: _Scope) -> Stmt:
        values = map(substituter(domain.positions()), self._placement.compute(domain.stage).body)
        return scope.locate(block(*map(assign, domain.elements(), values)))

    def _reset(self, domain: Domain, scope: _Scope) -> Stmt:
        identities = self._placement.reduction(domain.stage).reducer.identities
        return scope.locate(block(*map(assign, domain.elements(), identities)))

    def _update(self, domain: Domain, scope: _Scope) -> Stmt:
        reduction = self._placement.reduction(domain.stage)
        sources = map(substituter(domain.positions()), reduction.sources)
        return scope.locate(accumulate(reduction.reducer, domain.elements(), sources))


def _branch(
    condition: Expr,
    scope: _Scope,
    then: Callable[[_Scope], Stmt],
    otherwise: Callable[[_Scope], Stmt] = lambda _: NOTHING,
) -> Stmt:
    test = scope.simplify(condition)
    if test is TRUE or test is FALSE:
        return then(scope) if test is TRUE else otherwise(scope)
    return If(test, then(scope.assuming(test)), otherwise(scope.assuming(logical_not(test))))


def _peels(split: Split, domain: Domain, scope: _Scope) -> bool:
    """Whether the tail gets its own code. Open sizes would multiply the copies, so there only
    the innermost split of an axis has one."""
    if split.outer in domain.stage.threads or split.inner in domain.stage.threads:
        return False
    if isinstance(scope.simplify(domain.extent(split.whole)), Const):
        return True
    if split.by_parts or domain.parts(split.inner):
        return False
    counts_tiles = any(split.whole is other.outer for other in domain.splits)
    return split.inner in domain.stage.kinds or not counts_tiles


def _fit_tiles(domain: Domain, scope: _Scope, inside: _Inside) -> Stmt:
    """Give each inner axis whose tile has just become known the extent of that tile."""
    split = next((s for s in domain.undecided() if s.outer in domain.values), None)
    if split is None:
        return inside(domain, scope)
    extent, factor = domain.extent(split.whole), domain.factor(split)
    tile = domain.values[split.outer]

    def fitted(size: Expr) -> Callable[[_Scope], Stmt]:
        return lambda s: _tile(split, size, domain, s, partial(_fit_tiles, inside=inside))

    if scope.simplify.proves(extent % factor == 0):
        return fitted(factor)(scope)
    if not _peels(split, domain, scope):
        left = scope.simplify(extent - tile * factor)
        if domain.stage.threads or not domain.parts(split.inner):
            return fitted(minimum(factor, left))(scope)
        # The prover loses its way in nested minima, so the tiles further in see only a name.
        steps = Var("steps", start=ONE, stop=factor + 1)
        return block(
            Let(steps, minimum(factor, left)), fitted(steps)(scope.assuming(steps <= left))
        )
    full, last = tile < extent // factor, all_of(tile == extent // factor, extent % factor > 0)
    return _branch(full, scope, fitted(factor), lambda s: fitted(extent % factor)(s.assuming(last)))


def _tile(split: Split, size: Expr, domain: Domain, scope: _Scope, inside: _Inside) -> Stmt:
    """Go on with a tile of `size` steps. A short one that is to be unrolled gets code for each
    size that it can have, so that its accumulators stay in registers."""
    size = scope.simplify(size)
    high = scope.simplify.interval(size)[1]
    unrolled = domain.stage.kinds.get(split.inner) == "unrolled" and not split.inner.is_reduction
    if isinstance(size, Const) or high > _MOST_TILE_SIZES or not unrolled:
        return inside(domain.with_extent(split.inner, size), scope)
    chain: Stmt = NOTHING
    for steps in map(as_index, range(1, int(high) + 1)):
        if (test := scope.simplify(size == steps)) is not FALSE:
            known = scope.assuming(test)
            chain = If(test, inside(domain.with_extent(split.inner, steps), known), chain)
    return chain
