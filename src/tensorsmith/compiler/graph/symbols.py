"""The variables of a graph, beyond the open sizes of its inputs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tensorsmith.compiler.ir.build import const
from tensorsmith.compiler.ir.dtype import DType
from tensorsmith.compiler.ir.expr import ZERO, Dim, Expr, Var


@dataclass(eq=False, repr=False)
class NamedSize(Var):
    """A short name for the size `value`, which would weigh on every proof and kernel after it.

    `sources` are the `roots` of `value`. The host computes it where it is first needed.
    """

    value: Expr = ZERO
    sources: frozenset[Var] = frozenset()


def name_size(name: str, value: Expr) -> NamedSize:
    return NamedSize(name, start=ZERO, value=value, sources=frozenset(roots([value])))


def scalar_variable(name: str, dtype: DType) -> Var:
    """A number of either sign that is known only at run time."""
    return Var(name, dtype, const(dtype.limits[0], dtype))


def roots(exprs: Iterable[Dim]) -> set[Var]:
    """The variables that must have values before `exprs` can be computed."""
    found: set[Var] = set()
    for expr in exprs:
        for var in expr.variables if isinstance(expr, Expr) else ():
            found.update(var.sources if isinstance(var, NamedSize) else [var])
    return found
