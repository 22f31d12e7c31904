"""Finds the product in an expression that comes with no plan, such as one that a user wrote."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensorsmith.compiler.ir.expr import Axis, Binary, Expr
from tensorsmith.compiler.ir.traverse import free_variables, loads
from tensorsmith.compiler.lang.operations import ComputeOp, is_unit
from tensorsmith.compiler.lang.reindexing import factors
from tensorsmith.compiler.products.instructions import multiply_add
from tensorsmith.compiler.products.plans import Product
from tensorsmith.compiler.products.weight_formats import plain


@dataclass(frozen=True, eq=False)
class Roles:
    """The output axes that only the left factor varies with, only the right one, and the rest.

    A GPU's tile may span all of each.
    """

    left: list[Axis]
    right: list[Axis]
    batch: list[Axis]

    @staticmethod
    def of(op: ComputeOp) -> Roles | None:
        if (sides := factors(op)) is None or not op.is_rectangular:
            return None
        a, b = (side.variables for side in sides)
        left, right = (
            [axis for axis in op.axis if axis in only and not is_unit(axis)]
            for only in (a - b, b - a)
        )
        batch = [axis for axis in op.axis if axis not in {*left, *right}]
        return Roles(left, right, batch) if left and right else None


def recognise(op: ComputeOp) -> Product | None:
    """The last axis is the column. The factors that depend on it are the right one together, and
    the others the left. Each may be any expression that reads memory, such as `q * scale`."""
    axes = [at for at, axis in enumerate(op.axis) if not is_unit(axis)]
    if not (axes and op.reducer and op.reducer.name == "sum" and op.is_rectangular):
        return None
    *others, column = axes
    parts = list(_factors(op.step))
    left = [factor for factor in parts if op.axis[column] not in factor.variables]
    right = [factor for factor in parts if op.axis[column] in factor.variables]
    only_left = set(free_variables(left)).difference(*(factor.variables for factor in right))
    row = max((at for at in others if op.axis[at] in only_left), default=None)
    weights, reads = loads(*right), loads(*left)
    gathers = any(index.reads_memory for load in (*reads, *weights) for index in load.indices)
    if gathers or not reads or not any(op.axis[column] in load.variables for load in weights):
        return None
    # Without rows to share it, a factor that is more than one read is no cheaper in a tile.
    if row is None and len(reads) + len(weights) > 2:
        return None
    return Product(row, column, multiply_add(op.step.dtype), plain(weights[0].dtype, 1))


def _factors(term: Expr) -> Iterator[Expr]:
    if isinstance(term, Binary) and term.op == "*":
        for side in term.children:
            yield from _factors(side)
    else:
        yield term
