"""Sums of products that reuse both operands: matmuls, convolutions and their like.

This cuts them into blocks for the caches and tasks for the threads, around a register tile.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensorsmith.ir.expr import Axis
from tensorsmith.ir.sizes import estimate
from tensorsmith.lang.stage import Stage
from tensorsmith.lang.tensor import Tensor
from tensorsmith.schedules.dataflow import Dataflow, is_unit
from tensorsmith.schedules.loops import (
    align_rows,
    distribute,
    epilogue,
    gather,
    split_if_any,
    write_out_tile,
)
from tensorsmith.schedules.machine import MANY_CORES, Machine, volume
from tensorsmith.schedules.register_tile import (
    Contraction,
    accumulate_in_registers,
    pack_right,
    padding_multiple,
    reads_panels,
)

# With this many rows to a block, fetching or packing the right operand is a small part of its work.
_MANY_ROWS = 256
# A task with fewer row tiles than this would spend its time waiting for the panel.
_FEWEST_TILES = 2
_BAND_TILES = 4
_ROW_VECTORS = 8
_PACKING_TASKS = 16
_FEWEST_PACKED_PANELS = 2


def schedule_contraction(flow: Dataflow, stage: Stage, machine: Machine) -> list[Stage]:
    """Schedule `stage` and its epilogue if it is a contraction. Gives the stages that it took."""
    product = Contraction.of(flow.op(stage))
    if product is None:
        return []
    if product.row is None and flow.stride(product.right, product.column) != 1:
        return []
    total, store, parts = epilogue(flow, stage)
    product = Contraction.of(flow.op(total)) or product
    if machine.one_row and product.row is not None:
        product = replace(product, row=None, batch=(*product.batch, product.row))
    lanes = machine.lanes(total.op.outputs[0].dtype)
    width = machine.tile_vectors * lanes
    vectors = min(-(-volume([product.column]) // lanes), machine.tile_vectors)
    height = 1 if product.row is None else machine.tile_rows(product.row.extent, vectors)
    in_order = reads_panels(flow, total, product, width)
    repack = product.rows > 2 * height and not in_order
    stored = product.right.buffer.shape[-1]
    multiple = padding_multiple(product, width, lanes)
    is_padded = in_order and isinstance(stored, int) and stored % multiple == 0
    if product.row is None or not (repack or is_padded):
        multiple = 1
    if product.row is None:
        # One row runs at the speed of memory, which is higher for several streams than for one.
        width = lanes * machine.choices.pick("vectors to a row", _ROW_VECTORS, (2, 4))
    chain = _feeding_rows(flow, total, product)
    if chain or store.site:
        band = machine.choices.pick("tiles to a band", _BAND_TILES, (1, 2, 8)) if chain else None
        blocks = _Blocks(None, band=band)
    else:
        depth = volume(total.op.reduce_axis)
        blocks = _Blocks.choose(product, machine, depth, (height, width), repack=repack)
        blocks = replace(blocks, side_by_side=not repack and _side_by_side(flow, product, machine))
    tiled = [] if product.row is None else parts[product.row], parts[product.column]

    packed = pack_right(flow, total, product, width, multiple) if repack else None
    if multiple > 1:
        total, product = _padded(total, product, multiple)
    work = volume([*total.op.axis, *total.op.reduce_axis]) // lanes
    whole_tasks = bool(packed or chain or blocks.streams)
    loops = _tile(
        store, tiled, (height, width), blocks, work, peel=multiple == 1, whole_tasks=whole_tasks
    )

    write_out_tile(flow, store, loops.within, machine)
    total.compute_at(store, loops.tile)
    accumulate_in_registers(total, product, machine)
    for producer in chain:
        producer.compute_at(store, *loops.task)
        align_rows(producer)
    if packed and (chain or store.site):
        # All the bands share one packing.
        distribute(packed, packed.leaves[:-2], volume(packed.op.axis))
    elif packed:
        packed.compute_at(store, *loops.task)
    elif blocks.streams and isinstance(product.right.buffer, Tensor):
        store.prefetch(product.right.buffer, loops.task[0], blocks.shares)
    return [stage, total, store]


def _padded(total: Stage, product: Contraction, multiple: int) -> tuple[Stage, Contraction]:
    total.compute_root()
    wider = total.schedule[total.schedule.pad(total.op.outputs[0], product.column, multiple)]
    return wider, product.moved(total.op, wider.op)


@dataclass(frozen=True, eq=False)
class _Loops:
    """The loops over tasks, if there is one, over register tiles, and within one."""

    task: list[Axis]
    tile: Axis
    within: list[Axis]


def _tile(
    store: Stage,
    tiled: tuple[list[Axis], list[Axis]],
    shape: tuple[int, int],
    blocks: _Blocks,
    work: int,
    *,
    peel: bool,
    whole_tasks: bool,
) -> _Loops:
    """Cut the rows and columns in `tiled` into blocks and register tiles of `shape`.

    With `whole_tasks`, a block has work of its own to do first, so threads do not share one.
    """
    rows, columns = gather(store, tiled)
    batch = [axis for axis in store.leaves if axis is not rows and axis is not columns]
    row_blocks, rows_left = _blocked(
        store, [] if rows is None else [rows], blocks.row_tiles, shape[0]
    )
    bands, rows_left = _blocked(store, rows_left, blocks.band, shape[0])
    row_tiles, tile_rows = split_if_any(store, next(iter(rows_left), None), shape[0])
    panels, tile_columns = split_if_any(store, columns, shape[1], peel=peel)
    column_blocks, panels = _blocked(store, panels, blocks.panels)
    outer = [*batch, *column_blocks, *row_blocks, *bands]
    if blocks.streams:
        shares: list[Axis] = []
        if blocks.shares > 1:
            share, tiles = store.split(row_tiles[0], nparts=blocks.shares, peel=False)
            shares, row_tiles = [share], [tiles]
        outer = [*batch, *row_blocks, *column_blocks, *shares]
    # A band has few rows, so there it is the panel that stays in the first-level cache.
    inner = [*panels, *row_tiles] if bands or store.site else [*row_tiles, *panels]
    if blocks.side_by_side and not blocks.streams:
        outer, inner = [*column_blocks, *row_blocks], [*row_tiles, *batch, *panels]
    store.reorder(*outer, *inner, *tile_rows, *tile_columns)
    if not whole_tasks:
        outer, inner = [*outer, *inner], []
    outer = distribute(store, outer, work)
    return _Loops(outer[-1:], [*outer, *inner][-1], [*tile_rows, *tile_columns])


def _feeding_rows(flow: Dataflow, total: Stage, product: Contraction) -> list[Stage]:
    """The stages that make the left operand row by row, as the softmax does in attention."""
    if product.row is None:
        return []
    chain, shared = flow.row_chain(total, [product.row])
    return chain if shared else []


def _side_by_side(flow: Dataflow, product: Contraction, machine: Machine) -> bool:
    """Whether each row holds the whole batch, as a pixel does the groups of a convolution, and
    all their right operands stay in the cache."""
    batch = [axis for axis in product.batch if not is_unit(axis)]
    cached = 2 * estimate(product.right.buffer.nbytes) <= machine.processor.l2_bytes
    if product.row is None or not batch or not cached:
        return False
    row = flow.stride(product.left, product.row)
    return all(flow.stride(product.left, axis) < row for axis in batch)


@dataclass(frozen=True)
class _Blocks:
    """How many panels and row tiles make a block, where None is all of them.

    A block of panels stays in the second-level cache while row tiles pass by. With few rows, each
    panel is used too briefly to hide its arrival from memory, so it `streams` in ahead of its turn.
    """

    panels: int | None
    row_tiles: int | None = None
    streams: bool = False
    band: int | None = None  # row tiles whose left operand is made just before they use it
    shares: int = 1  # the tasks among which the rows of one streaming panel are shared
    side_by_side: bool = False  # whether a row tile goes through the whole batch at once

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
            is_open = product.row is not None and not isinstance(product.row.extent, int)
            matrices = volume(axis for axis in product.batch if axis in product.right.variables)
            streams = matrices * panels > fitting and (is_open or 1 < product.rows < _MANY_ROWS)
            streams = bool(pick("stream", streams, (0, 1)))
            count = pick("panels to a block", 1 if streams else min(fitting, panels), counts)
            tiles = _MANY_ROWS // height if streams and is_open else None
            wanted = -(-MANY_CORES * count // max(matrices * panels, 1))
            shares = max(min(wanted, product.rows // (_FEWEST_TILES * height)), 1)
            # An open block's size is known only inside its task, too late to cut it in shares.
            shares = 1 if is_open else shares
            return _Blocks(
                count if count < panels or streams else None, tiles, streams, None, shares
            )
        # Each block of rows packs for itself, so columns are the cheaper source of tasks.
        wanted = -(-_PACKING_TASKS // max(volume(product.batch), 1))
        per_block = min(fitting, max(-(-panels // wanted), _FEWEST_PACKED_PANELS))
        per_block = pick("panels to a block", per_block, counts)
        row_blocks = min(-(-wanted * per_block // max(panels, 1)), product.rows // _MANY_ROWS)
        tiles = -(-product.rows // (height * row_blocks)) if row_blocks > 1 else None
        return _Blocks(per_block, tiles)


def _blocked(
    stage: Stage, loops: list[Axis], count: int | None, each: int = 1
) -> tuple[list[Axis], list[Axis]]:
    return split_if_any(stage, loops[0], count * each) if loops and count else ([], loops)
