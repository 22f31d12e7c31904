"""A place in the loops of a stage, and the ways to go further in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tensorsmith.compiler.ir.bounds import Span
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.build import all_of, logical_not
from tensorsmith.compiler.ir.expr import FALSE, TRUE, Axis, Binary, Expr, Var
from tensorsmith.compiler.ir.polynomial import Polynomial
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.stmt import NOTHING, If, Stmt
from tensorsmith.compiler.lang.lowering.demand import Region, domain_over
from tensorsmith.compiler.lang.lowering.domain import Domain
from tensorsmith.compiler.lang.lowering.storage import Storage, largest, locate
from tensorsmith.compiler.lang.stage import Stage

Inside: TypeAlias = Callable[["Position"], Stmt]


@dataclass(frozen=True)
class Position:
    """`limits` bound what stages further in may compute. The fields after it are for a launch.

    `threads` are the variables of the open loops that are bound to a threadIdx or to vthread.
    Past the end of a tile, a thread must still come to the barriers further in. So `guards` wait
    until there are none left, and until then `simplify` knows only what holds in all threads.
    """

    domain: Domain
    simplify: Simplifier
    storage: Mapping[Buffer, Storage]
    limits: Mapping[Stage, Region]
    threads: Mapping[Var, str] = field(default_factory=dict)
    guards: tuple[Expr, ...] = ()
    # The bound loops of a reduction are opened before all its others, and take their turn later.
    lanes: Mapping[Axis, Var] = field(default_factory=dict)

    @property
    def stage(self) -> Stage:
        return self.domain.stage

    def varies(self, expr: Expr) -> bool:
        return not expr.variables.isdisjoint(self.threads)

    def at(self, axis: Axis, value: Expr, *guards: Expr) -> Position:
        domain, overhangs = self.domain.at(axis, value)
        return replace(self, domain=domain, guards=(*self.guards, *guards, *overhangs))

    def on_thread(self, var: Var, tag: str) -> Position:
        return replace(self, threads={**self.threads, var: tag})

    def assuming(self, condition: Expr) -> Position:
        return replace(self, simplify=self.simplify.assuming(condition))

    def with_extent(self, axis: Axis, extent: Expr) -> Position:
        return replace(self, domain=self.domain.with_extent(axis, extent))

    def locate(self, stmt: Stmt) -> Stmt:
        return locate(stmt, self.storage)

    def where(self, condition: Expr, inside: Inside, otherwise: Inside | None = None) -> Stmt:
        test = self.simplify(condition)
        if test is TRUE or test is FALSE:
            return inside(self) if test is TRUE else otherwise(self) if otherwise else NOTHING
        then = inside(self.assuming(test))
        return If(test, then, otherwise(self.assuming(logical_not(test))) if otherwise else NOTHING)

    def guarded(self, inside: Inside) -> Stmt:
        return replace(self, guards=()).where(all_of(*self.guards), inside)

    @property
    def in_region(self) -> Expr:
        """Whether the element here is wanted, and not just there to fill its tile."""
        spans = zip(self.stage.op.axis, self.limits.get(self.stage, ()), strict=False)
        gaps = (self.simplify.polynomial(s.last - self.domain.position(axis)) for axis, s in spans)
        return self.simplify(all_of(*(test for gap in gaps for test in _non_negative(gap))))


def tile_over(stage: Stage, region: Region, simplify: Simplifier) -> Domain:
    """A domain with constant extents, where there are any that cover `region` in all cases."""
    sizes = (largest(span.extent, simplify) for span in region)
    tile = (
        span if size is None else Span(span.first, span.first + (size - 1))
        for span, size in zip(region, sizes, strict=True)
    )
    return domain_over(stage, tuple(tile), simplify)


def _non_negative(gap: Polynomial) -> Iterator[Expr]:
    """`gap >= 0` as one test for each side of a minimum, since most of those always hold."""
    for monomial, coefficient in gap.terms.items():
        match monomial:
            case (Binary("min" | "max" as op) as atom,) if (op == "min") == (coefficient > 0):
                rest = gap - Polynomial({monomial: coefficient})
                for side in atom.children:
                    yield from _non_negative(rest + Polynomial.of(side) * coefficient)
                return
    yield gap.to_expr() >= 0
