"""The state of a stage's axes while its loops are opened one by one, from the outside in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from tensorsmith.common.errors import ScheduleError
from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.expr import ZERO, Axis, Expr, Load, Var
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.sizes import normal, unravel
from tensorsmith.compiler.ir.traverse import substitute
from tensorsmith.compiler.lang.relations import Fuse, Split
from tensorsmith.compiler.lang.stage import Stage


@dataclass(frozen=True)
class Domain:
    """`values` count from 0, and the operation's own axes add their entry of `origins`.

    `extents` holds those of the output axes, and of each split's inner axis once the tile that
    it runs over is known. An inner axis that starts sooner runs a full tile, under a guard.
    """

    stage: Stage
    origins: Mapping[Axis, Expr]
    extents: Mapping[Axis, Expr]
    values: Mapping[Axis, Expr] = field(default_factory=dict)

    def extent(self, axis: Axis) -> Expr:
        if axis in self.extents:
            return self.extents[axis]
        for relation in self.stage.relations:
            match relation:
                case Split(whole, outer) if axis is outer:
                    factor = self.factor(relation)
                    return (self.extent(whole) + factor - 1) // factor
                case Split(inner=inner) if axis is inner:
                    return self.factor(relation)
                case Fuse(outer, inner, fused) if axis is fused:
                    return self.extent(outer) * self.extent(inner)
        return self._with_positions(axis, as_index(axis.extent))

    def _with_positions(self, axis: Axis, end: Expr) -> Expr:
        """One end of a reduction's range, which may depend on the position in other axes."""
        needed = [var for var in end.variables if isinstance(var, Axis)]
        for other in needed:
            if other not in self.values:
                raise ScheduleError(
                    f"in {self.stage.op.name}, the range of {axis.name} depends on {other.name}",
                    hint=f"order all loops of {other.name} before those of {axis.name}",
                )
        return substitute(end, {other: self.position(other) for other in needed})

    def position(self, axis: Axis) -> Expr:
        """The index that one of the operation's own axes stands at."""
        origin = self._with_positions(axis, axis.first) if axis.is_reduction else self.origins[axis]
        return self.values[axis] if origin is ZERO else origin + self.values[axis]

    def positions(self) -> dict[Var, Expr]:
        own = (*self.stage.op.axis, *self.stage.op.reduce_axis)
        return {axis: self.position(axis) for axis in own if axis in self.values}

    def elements(self) -> list[Load]:
        """The element of each output at which the stage stands."""
        op = self.stage.op
        return [Load(tensor, tuple(map(self.position, op.axis))) for tensor in op.outputs]

    def factor(self, split: Split) -> Expr:
        return as_index(split.factor(self.extent(split.whole)))

    @property
    def splits(self) -> list[Split]:
        return [relation for relation in self.stage.relations if isinstance(relation, Split)]

    def parts(self, axis: Axis) -> tuple[Axis, ...]:
        """The axes that `axis` was split or fused into."""
        for relation in self.stage.relations:
            match relation:
                case Split(whole, outer, inner) if axis is whole:
                    return outer, inner
                case Fuse(outer, inner, fused) if axis is outer or axis is inner:
                    return (fused,)
        return ()

    def started(self, axis: Axis) -> bool:
        """Whether any loop that `axis` went into is open."""
        return axis in self.values or any(map(self.started, self.parts(axis)))

    def undecided(self) -> Iterator[Split]:
        """The splits whose inner axis can still be fitted to its tile."""
        for split in self.splits:
            if split.peel and split.inner not in self.extents and not self.started(split.inner):
                yield split

    def with_extent(self, axis: Axis, extent: Expr) -> Domain:
        return replace(self, extents={**self.extents, axis: extent})

    def at(self, axis: Axis, value: Expr) -> tuple[Domain, list[Expr]]:
        """Fix `axis` and all that follows from it. Also gives the guards that now apply."""
        values = {**self.values, axis: value}
        guards: list[Expr] = []
        for relation in reversed(self.stage.relations):
            match relation:
                case Split(whole, outer, inner) if whole not in values:
                    if outer in values and inner in values:
                        values[whole] = values[outer] * self.factor(relation) + values[inner]
                        if inner not in self.extents:
                            guards.append(values[whole] < self.extent(whole))
                case Fuse(outer, inner, fused) if fused in values and outer not in values:
                    sizes = normal(self.extent(outer)), self.extent(inner)
                    values[outer], values[inner] = unravel(values[fused], sizes)
        return replace(self, values=values), guards

    def remainder(self, simplify: Simplifier) -> tuple[dict[Var, Expr], set[Var], list[Expr]]:
        """Positions that cover what the loops not yet open will visit, their running variables,
        and the guards under which they do.

        An axis with no open loop runs as a whole, which is tighter than running its parts. But
        without a peeled tail, those will ask for the whole of their last tile.
        """
        domain, running, guards = self, set[Var](), list[Expr]()
        pending = [*self.stage.op.axis, *self.stage.op.reduce_axis]
        while pending:
            axis = pending.pop(0)
            if axis in domain.values:
                continue
            if self.started(axis) or any(s.whole is axis and not s.peel for s in self.splits):
                pending[:0] = self.parts(axis)
            else:
                variable = Var(axis.name, start=ZERO, stop=simplify(domain.extent(axis)))
                running.add(variable)
                domain, more = domain.at(axis, variable)
                guards += more
        return domain.positions(), running, guards
