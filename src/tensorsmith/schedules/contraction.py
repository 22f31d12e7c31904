"""Sums of products that reuse both operands: matmuls, convolutions and their like.

A tile of the result stays in registers. Each step of the reduction loads a few vectors of the
right operand and broadcasts one element of the left operand for each row.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensorsmith.ir.expr import Axis, Binary, Expr, Load
from tensorsmith.ir.sizes import estimate
from tensorsmith.ir.traverse import loads
from tensorsmith.lang.stage import Stage
from tensorsmith.lang.tensor import ComputeOp, Tensor
from tensorsmith.schedules.dataflow import Dataflow, is_unit
from tensorsmith.schedules.loops import distribute, epilogue, gather, split_if_any, unroll_reduction
from tensorsmith.schedules.machine import Machine, volume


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
        if op.reduction is None or op.reduction.reducer.name != "sum" or not axes:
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

    @property
    def rows(self) -> int:
        return 1 if self.row is None else estimate(self.row.extent)


def _only_in(axis: Axis, one: Expr, other: Expr) -> bool:
    return axis in one.variables and axis not in other.variables


def accumulate_in_registers(stage: Stage, product: Contraction) -> None:
    """The loops of an accumulator that covers one register tile."""
    rows = [] if product.row is None else [product.row]
    stage.reorder(*product.batch, *stage.op.reduce_axis, *rows, product.column)
    unroll_reduction(stage, stage.op.reduce_axis)
    for row in rows:
        stage.unroll(row)
    stage.vectorize(product.column)


def schedule_contraction(flow: Dataflow, stage: Stage, machine: Machine) -> list[Stage]:
    """Schedule `stage` and its epilogue if it is a contraction. Gives the stages that it took."""
    product = Contraction.of(flow.op(stage))
    if product is None or (product.row is None and flow.stride(product.right, product.column) != 1):
        return []
    total, store, parts = epilogue(flow, stage)
    product = Contraction.of(flow.op(total)) or product
    width = machine.panel_bytes // total.op.outputs[0].dtype.size
    height = 1 if product.row is None else machine.tile_rows(product.row.extent)

    tiled = [[] if product.row is None else parts[product.row], parts[product.column]]
    rows, columns = gather(store, tiled)
    row_tiles, tile_rows = split_if_any(store, rows, height)
    panels, tile_columns = split_if_any(store, columns, width)
    batch = [axis for axis in store.op.axis if axis in set(store.leaves)]

    depth, cache = volume(total.op.reduce_axis), machine.processor.l2_bytes
    right_bytes = depth * volume([product.column]) * product.right.dtype.size
    repack = product.rows > 2 * height and not _reads_panels(flow, total, product, width)
    if right_bytes <= cache // 2 and not repack:
        # The right operand stays in the cache, so the left one and the result pass by once, in order.
        outer, inner = [*batch, *row_tiles, *panels], []
    else:
        # Each panel is read once for a block of rows that stays in the cache.
        row_bytes = (
            min(depth, estimate(product.left.buffer.elements) // product.rows + 1)
            * product.left.dtype.size
        )
        blocks = max(product.rows * row_bytes // (2 * cache), 1)
        tiles = -(-product.rows // (height * blocks))
        block, inner = (
            split_if_any(store, row_tiles[0], tiles)
            if row_tiles and blocks > 1
            else ([], row_tiles)
        )
        outer = [*batch, *block, *panels]
        if not repack:
            outer, inner = [*outer, *inner], []
    store.reorder(*outer, *inner, *tile_rows, *tile_columns)
    outer = distribute(store, outer, volume(store.op.axis) * depth // 8)
    for row in tile_rows:
        store.unroll(row)
    store.vectorize(*tile_columns)
    total.compute_at(store, [*outer, *inner][-1])
    accumulate_in_registers(total, product)
    if repack:
        _pack_panel(flow, total, product, store, outer[-1])
    return [total, store]


def _reads_panels(flow: Dataflow, total: Stage, product: Contraction, width: int) -> bool:
    """Whether a tile's steps read the right operand from one end to the other."""
    steps = [axis for axis in total.op.reduce_axis if not is_unit(axis)]
    in_order = not steps or flow.stride(product.right, steps[-1]) <= width
    return in_order and flow.stride(product.right, product.column) == 1


def _pack_panel(flow: Dataflow, total: Stage, product: Contraction, store: Stage, at: Axis) -> None:
    """Copy one panel of the right operand, so that all the row tiles after it read in order."""
    reads = [load for load in total.op.loads if product.column in load.variables]
    if len(reads) != 1 or not isinstance(reads[0].buffer, Tensor):
        return
    panel = flow.schedule[flow.schedule.cache_read(reads[0].buffer, "global", [total.op])]
    by_column = {
        axis: product.column in i.variables
        for axis, i in zip(panel.op.axis, reads[0].indices, strict=True)
    }
    order = sorted(panel.op.axis, key=by_column.__getitem__)
    panel.compute_at(store, at)
    panel.reorder_storage(*order)
    panel.reorder(*order)
    panel.vectorize(order[-1])
