"""Sums of products that reuse both operands: matmuls, convolutions and their like.

A tile of the result stays in registers. Each step of the reduction loads a few vectors of the
right operand and broadcasts one element of the left operand for each row.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tensorsmith.ir.expr import Axis, Binary, Expr, Load
from tensorsmith.ir.sizes import estimate
from tensorsmith.ir.traverse import loads
from tensorsmith.lang.stage import Stage
from tensorsmith.lang.tensor import ComputeOp, Tensor
from tensorsmith.schedules.dataflow import Dataflow, is_unit
from tensorsmith.schedules.loops import distribute, epilogue, gather, split_if_any, unroll_reduction
from tensorsmith.schedules.machine import Machine, volume

# With this many rows to a block, fetching or packing the right operand is a small part of its work.
_MANY_ROWS = 256
_BAND_TILES = 4
_PACKING_TASKS = 16
_FEWEST_PACKED_PANELS = 2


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


def accumulate_in_registers(stage: Stage, product: Contraction, machine: Machine) -> None:
    """The loops of an accumulator that covers one register tile."""
    rows = [] if product.row is None else [product.row]
    stage.reorder(*product.batch, *stage.op.reduce_axis, *rows, product.column)
    unroll_reduction(stage, machine)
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
    repack = product.rows > 2 * height and not _reads_panels(flow, total, product, width)
    depth = volume(total.op.reduce_axis)
    chain = _feeding_rows(flow, total, product)
    blocks = _Blocks.choose(product, machine, depth, (height, width), repack=repack)
    if chain or store.site:
        blocks = _Blocks(None, _MANY_ROWS // height if chain else None)

    rows, columns = gather(
        store, [[] if product.row is None else parts[product.row], parts[product.column]]
    )
    batch = [axis for axis in store.leaves if axis is not rows and axis is not columns]
    row_tiles, tile_rows = split_if_any(store, rows, height)
    panels, tile_columns = split_if_any(store, columns, width)
    column_blocks, panels = _blocked(store, panels, blocks.panels)
    row_blocks, row_tiles = _blocked(store, row_tiles, blocks.row_tiles)
    band = machine.choices.pick("tiles to a band", _BAND_TILES, (1, 2, 8)) if chain else None
    bands, row_tiles = _blocked(store, row_tiles, band)
    outer = [*batch, *column_blocks, *row_blocks]
    # A band has few rows, so there it is the panel that stays in the first-level cache.
    inner = [*bands, *panels, *row_tiles] if chain or store.site else [*row_tiles, *panels]
    store.reorder(*outer, *inner, *tile_rows, *tile_columns)
    work = volume(store.op.axis) * depth // machine.lanes(product.right.dtype)
    if repack or chain or blocks.streams:
        outer = distribute(store, outer, work)
    else:
        outer, inner = distribute(store, [*outer, *inner], work), []
    for row in tile_rows:
        store.unroll(row)
    store.vectorize(*tile_columns)
    total.compute_at(store, [*outer, *inner][-1])
    accumulate_in_registers(total, product, machine)
    for producer in chain:
        producer.compute_at(store, *bands)
    if repack:
        _pack(
            flow,
            total,
            product,
            (store, outer[-1]) if outer and not store.site else _task_of(store),
        )
    elif blocks.streams and isinstance(product.right.buffer, Tensor):
        store.prefetch(product.right.buffer, outer[-1], 1)
    return [total, store]


def _feeding_rows(flow: Dataflow, total: Stage, product: Contraction) -> list[Stage]:
    """The stages that make the left operand row by row, as the softmax does in attention."""
    if product.row is None:
        return []
    chain, shared = flow.row_chain(total, [product.row])
    return chain if shared else []


def _task_of(stage: Stage) -> tuple[Stage, Axis] | None:
    """The loop around the band in which `stage` is computed, so that all bands share one packing."""
    host, band = stage.site or (stage, None)
    outside = list(itertools.takewhile(lambda axis: axis is not band, host.leaves))
    return (host, outside[-1]) if stage.site and outside else None


@dataclass(frozen=True)
class _Blocks:
    """How many panels and row tiles make a block, where None is all of them.

    A block of panels stays in the second-level cache while row tiles pass by. With few rows, each
    panel is used too briefly to hide its arrival from memory, so it `streams` in ahead of its turn.
    """

    panels: int | None
    row_tiles: int | None = None
    streams: bool = False

    @staticmethod
    def choose(
        product: Contraction, machine: Machine, depth: int, tile: tuple[int, int], *, repack: bool
    ) -> _Blocks:
        height, width = tile
        panels = -(-volume([product.column]) // width)
        panel_bytes = depth * width * product.right.dtype.size
        fitting = max(machine.processor.l2_bytes // 2 // max(panel_bytes, 1), 1)
        pick = machine.choices.pick
        counts = [count for count in (1, 2, 4, 8, 16, panels) if 0 < count <= panels]
        if not repack:
            streams = panels > fitting and product.rows < _MANY_ROWS
            streams = bool(pick("stream", streams, (0, 1)))
            count = pick("panels to a block", 1 if streams else min(fitting, panels), counts)
            return _Blocks(count if count < panels or streams else None, streams=streams)
        # Each block of rows packs for itself, so columns are the cheaper source of tasks.
        wanted = -(-_PACKING_TASKS // max(volume(product.batch), 1))
        per_block = min(fitting, max(panels // wanted, _FEWEST_PACKED_PANELS))
        per_block = pick("panels to a block", per_block, counts)
        row_blocks = min(-(-wanted * per_block // max(panels, 1)), product.rows // _MANY_ROWS)
        tiles = -(-product.rows // (height * row_blocks)) if row_blocks > 1 else None
        return _Blocks(per_block, tiles)


def _blocked(stage: Stage, loops: list[Axis], count: int | None) -> tuple[list[Axis], list[Axis]]:
    return split_if_any(stage, loops[0], count) if loops and count else ([], loops)


def _reads_panels(flow: Dataflow, total: Stage, product: Contraction, width: int) -> bool:
    """Whether a tile's steps read the right operand from one end to the other."""
    steps = [axis for axis in total.op.reduce_axis if not is_unit(axis)]
    in_order = not steps or flow.stride(product.right, steps[-1]) <= width
    return in_order and flow.stride(product.right, product.column) == 1


def _pack(
    flow: Dataflow, total: Stage, product: Contraction, site: tuple[Stage, Axis] | None
) -> None:
    """Copy a block of the right operand, with its columns contiguous, for all row tiles to read."""
    reads = [load for load in total.op.loads if product.column in load.variables]
    if len(reads) != 1 or not isinstance(reads[0].buffer, Tensor):
        return
    block = flow.schedule[flow.schedule.cache_read(reads[0].buffer, "global", [total.op])]
    indices = dict(zip(block.op.axis, reads[0].indices, strict=True))
    order = sorted(block.op.axis, key=lambda axis: product.column in indices[axis].variables)
    if site:
        block.compute_at(*site)
    block.reorder_storage(*order)
    block.reorder(*order)
    block.vectorize(order[-1])
