"""How the loops of a stage derive from the axes of its operation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorsmith.compiler.ir.build import all_of, as_index
from tensorsmith.compiler.ir.expr import Axis, Dim, Expr
from tensorsmith.compiler.ir.sizes import ceil_divide, larger


@dataclass(frozen=True, eq=False)
class Split:
    """`whole = outer * factor + inner`. With `by_parts`, `count` bounds `outer`, not `inner`."""

    whole: Axis
    outer: Axis
    inner: Axis
    count: int
    by_parts: bool
    peel: bool

    def factor(self, extent: Dim) -> Dim:
        return larger(ceil_divide(extent, self.count), 1) if self.by_parts else self.count


@dataclass(frozen=True, eq=False)
class Fuse:
    """`fused = outer * extent(inner) + inner`."""

    outer: Axis
    inner: Axis
    fused: Axis


def roots(relations: Sequence[Split | Fuse], loop: Axis) -> set[Axis]:
    """`loop` and the axes that went into it."""
    found = {loop}
    for relation in reversed(relations):
        if isinstance(relation, Fuse):
            found |= {relation.outer, relation.inner} if relation.fused in found else set()
        elif relation.outer in found or relation.inner in found:
            found.add(relation.whole)
    return found


def positions(
    relations: Sequence[Split | Fuse], steps: Mapping[Axis, Expr]
) -> tuple[dict[Axis, Expr], Expr]:
    """The axes that follow from the loops `steps`, counted from 0, when each loop runs over its
    whole extent. Also gives the condition under which that stays inside the last tiles."""
    values, inside = dict(steps), []
    for relation in reversed(relations):
        match relation:
            case Split(whole, outer, inner) if outer in values:
                values[whole] = values[outer] * inner.extent + values[inner]
                inside.append(values[whole] < whole.extent)
            case Fuse(outer, inner, fused) if fused in values:
                size = as_index(inner.extent)
                values[outer], values[inner] = values[fused] // size, values[fused] % size
    return values, all_of(*inside)
