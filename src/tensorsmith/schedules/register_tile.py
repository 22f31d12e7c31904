"""The innermost loops of a contraction: a tile of the result that stays in registers.

Each step of the reduction loads a few vectors of the right operand, and broadcasts one element of
the left operand for each row.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensorsmith.ir.expr import Axis, Binary, Expr, Load, Select
from tensorsmith.ir.sizes import estimate
from tensorsmith.ir.traverse import loads, walk
from tensorsmith.lang.stage import Stage
from tensorsmith.lang.tensor import ComputeOp, Tensor
from tensorsmith.schedules.dataflow import Dataflow, is_rectangular, is_unit
from tensorsmith.schedules.loops import unroll_reduction
from tensorsmith.schedules.machine import Machine


@dataclass(frozen=True, eq=False)
class Contraction:
    """`sum(left * right)`, where only `left` depends on `row` and only `right` on `column`."""

    left: Load
    right: Load
    row: Axis | None
    column: Axis
    batch: tuple[Axis, ...]

    @staticmethod
    def of(op: ComputeOp) -> Contraction | None:
        axes = [axis for axis in op.axis if not is_unit(axis)]
        if (
            op.reduction is None
            or op.reduction.reducer.name != "sum"
            or not axes
            or not is_rectangular(op)
        ):
            return None
        match op.reduction.sources:
            case [Binary("*", a, b)] if len(loads(a)) == len(loads(b)) == 1:
                *others, column = axes
                left, right = sorted((a, b), key=lambda side: column in side.variables)
                if column in left.variables or column not in right.variables:
                    return None
                rows = [axis for axis in others if _only_in(axis, left, right)]
                row = rows[-1] if rows else None
                batch = tuple(axis for axis in op.axis if axis is not row and axis is not column)
                return Contraction(loads(left)[0], loads(right)[0], row, column, batch)
        return None

    def moved(self, old: ComputeOp, new: ComputeOp) -> Contraction:
        """The same roles for the axes of a stage that takes the place of this one."""
        axes = dict(zip(old.axis, new.axis, strict=True))
        row = None if self.row is None else axes[self.row]
        batch = tuple(axes[axis] for axis in self.batch)
        return replace(self, row=row, column=axes[self.column], batch=batch)

    @property
    def rows(self) -> int:
        return 1 if self.row is None else estimate(self.row.extent)


def _only_in(axis: Axis, one: Expr, other: Expr) -> bool:
    return axis in one.variables and axis not in other.variables


def accumulate_in_registers(stage: Stage, product: Contraction, machine: Machine) -> None:
    rows = [] if product.row is None else [product.row]
    stage.reorder(*product.batch, *stage.op.reduce_axis, *rows, product.column)
    unroll_reduction(stage, machine)
    for row in rows:
        stage.unroll(row)
    stage.vectorize(product.column)


def reads_panels(flow: Dataflow, total: Stage, product: Contraction, width: int) -> bool:
    """Whether a tile's steps read the right operand from one end to the other."""
    steps = [axis for axis in total.op.reduce_axis if not is_unit(axis)]
    in_order = not steps or flow.stride(product.right, steps[-1]) <= width
    return in_order and flow.stride(product.right, product.column) == 1


def padding_multiple(product: Contraction, width: int, lanes: int) -> int:
    """What to round the columns up to, if the last tile would otherwise not fit in registers."""
    columns = product.column.extent
    indices = walk(*product.left.indices, *product.right.indices)
    if any(isinstance(expr, Select | Load) for expr in indices):
        # An operand that is gathered or broadcast at run time would need a guard in each lane.
        return 1
    if not isinstance(columns, int):
        return width
    vectors, rest = divmod(columns % width, lanes)
    if vectors + rest.bit_count() <= width // lanes:
        return 1
    return min(width, 1 << (columns - 1).bit_length())


def pack_right(
    flow: Dataflow, total: Stage, product: Contraction, width: int, multiple: int
) -> Stage | None:
    """A copy of the right operand in panels of `width` columns, and a `multiple` of them long."""
    reads = [load for load in total.op.loads if product.column in load.variables]
    if len(reads) != 1 or not isinstance(reads[0].buffer, Tensor):
        return None
    schedule, indices = total.schedule, reads[0].indices
    order = sorted(range(len(indices)), key=lambda at: product.column in indices[at].variables)
    copy = schedule.cache_read(reads[0].buffer, "global", [total.op])
    is_plain = indices[order[-1]] is product.column
    if multiple > 1 and is_plain:
        copy = schedule.pad(copy, schedule[copy].op.axis[order[-1]], multiple)
    stage = schedule[copy]
    *axes, column = (stage.op.axis[at] for at in order)
    if not is_plain:
        stage.reorder_storage(*axes, column)
        stage.reorder(*axes, column)
        stage.vectorize(column)
        return stage
    depth = set(total.op.reduce_axis)
    steps = [stage.op.axis[at] for at in order[:-1] if indices[at].variables & depth]
    batch = [axis for axis in axes if axis not in set(steps)]
    stage.reorder_storage(*batch, column, *steps)
    stage.split_storage(column, width)
    panels, lane = stage.split(column, width)
    # The loops follow the source, which is the colder of the two.
    by_rows = flow.stride(product.right, product.column) == 1
    stage.reorder(*batch, *([*steps, panels] if by_rows else [panels, *steps]), lane)
    stage.vectorize(lane)
    return stage
