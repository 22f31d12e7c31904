"""A batch of contractions between two small transforms, which is the shape of Winograd's method.

The first transform spreads each tile over the batch, and the second gathers the batch back into
a tile. Products are inverted while they are still in the cache.
"""

from __future__ import annotations

import os
from dataclasses import dataclass

from tensorsmith.ir.expr import Axis, Binary, Const, Load
from tensorsmith.lang.stage import Stage
from tensorsmith.schedules.contraction import Contraction, accumulate_in_registers
from tensorsmith.schedules.dataflow import Dataflow, digits, is_padding
from tensorsmith.schedules.loops import distribute, gather
from tensorsmith.schedules.machine import Machine, volume

_LARGEST_TRANSFORM = 64
_CACHE_LINE = 64
K = lambda n, d: int(os.environ.get(n, d))


@dataclass(frozen=True, eq=False)
class _Chain:
    """The stages from the first transform to the store. Each transform takes two steps."""

    spread_half: Stage
    spread: Stage
    total: Stage
    gather_half: Stage
    store: Stage
    product: Contraction
    read: Load  # of `gather_half`, by `store`


def _match(flow: Dataflow, total: Stage) -> _Chain | None:
    product = Contraction.of(flow.op(total))
    if product is None or not 1 < volume(product.batch) <= _LARGEST_TRANSFORM:
        return None
    spread, half = flow.producer(product.left), flow.sole_reader(total)
    store = half and flow.sole_reader(half)
    if spread is None or half is None or store is None or flow.sole_reader(spread) is not total:
        return None
    sources = {flow.producer(load) for load in flow.op(spread).loads}
    first = sources.pop() if len(sources) == 1 else None
    if first is None or flow.sole_reader(first) is not spread:
        return None
    mixes = len(flow.reads(half, total)) > 1 and len(flow.reads(store, half)) > 1
    others = (first, spread, half, store)
    plain = all(
        s.op.reduction is None and not s.kinds and not s.relations and s.op.outputs[0].ndim == 4
        for s in others
    )
    return (
        _Chain(first, spread, total, half, store, product, flow.reads(store, half)[0])
        if mixes and plain
        else None
    )


def schedule_transformed(flow: Dataflow, stage: Stage, machine: Machine) -> list[Stage]:
    """Schedule the chain around `stage`, if it is the contraction of one. Gives the stages taken."""
    chain = _match(flow, stage)
    atoms = chain and digits(chain.read.indices[0])
    if chain is None or atoms is None or not isinstance(column := chain.read.indices[-1], Axis):
        return []
    store, product = chain.store, chain.product
    dtype = stage.op.outputs[0].dtype
    lanes, width = machine.lanes(dtype), machine.panel_bytes // dtype.size

    grid: list[Axis] = []
    for atom in atoms:
        match atom:
            case Axis():
                grid.append(atom)
            case Binary("//", Axis() as axis, Const(int(side))):
                grid.append(store.split(axis, side)[0])
    within = [axis for axis in store.leaves if axis not in {column, *grid}]
    tiles = gather(store, [grid or [store.split(within[0], nparts=1)[0]]])[0]
    within = [axis for axis in store.leaves if axis not in {column, tiles}]

    points, depth = volume(product.batch), volume(stage.op.reduce_axis)
    cache = machine.processor.l2_bytes
    tile_bytes = points * depth * dtype.size
    right_bytes = tile_bytes * volume([product.column])
    together = right_bytes <= cache * K("TOG", 2)
    count = K("T", 12) if together else min(product.rows, K("T2", 64))
    blocks, tile = store.split(tiles, count)
    panels, columns = store.split(column, width)
    vectors, lane = store.split(columns, lanes * K("OV", 1))
    store.reorder(blocks, panels, tile, vectors, *within, lane)
    for axis in within:
        store.unroll(axis)
    store.vectorize(lane)
    work = product.rows * right_bytes // 32
    if together:
        (blocks,) = distribute(store, [blocks], work)
        chain.spread.compute_at(store, blocks)
    else:
        panels = distribute(store, [blocks, panels], work)[-1]
    _in_registers(chain.gather_half, store, vectors)

    stage.compute_at(store, panels)
    total = flow.cache_write(stage)
    row = product.row
    if row is not None:
        row_tiles, rows = stage.split(row, machine.tile_rows(count))
        stage.reorder(*product.batch, row_tiles, rows, product.column)
        stage.unroll(rows)
    stage.vectorize(product.column)
    total.compute_at(stage, product.batch[-1] if row is None else row_tiles)
    accumulate_in_registers(total, Contraction.of(flow.op(total)) or product)
    if K("PF", 0):
        ko = [a for a in total.leaves if a.is_reduction][0]
        total.prefetch(product.right.buffer, ko, K("PF", 0))
    if K("MS", 0):
        stage.reorder_storage(row, *product.batch, product.column)

    spread = chain.spread
    spread_tile, *spread_points, channel = spread.op.axis
    channels, lane = spread.split(channel, lanes * K("IV", 1))
    spread.reorder(spread_tile, channels, *spread_points, lane)
    for axis in spread_points:
        spread.unroll(axis)
    spread.vectorize(lane)
    line = _CACHE_LINE // dtype.size
    if K("VS", 0):
        spread.reorder_storage(*spread_points, spread_tile, channel)
        spread.storage_align(spread_tile, 2 * line, line)
    if K("AL", 1):
        spread.storage_align(spread_points[-1], 2 * line, line)
    if K("AL", 1) == 2:
        spread.storage_align(spread_tile, 2 * line, line)
    if not together:
        channels = distribute(spread, [spread_tile], work) and channels
    _in_registers(chain.spread_half, spread, channels)
    if K("INL", 1):
        for source in {flow.producer(load) for load in flow.op(chain.spread_half).loads}:
            if source and is_padding(flow.op(source)) and flow.sole_reader(source):
                flow.inline(source)
    return [chain.spread_half, spread, stage, total, chain.gather_half, store]


def _in_registers(stage: Stage, host: Stage, at: Axis) -> None:
    stage.compute_at(host, at)
    stage.set_scope("local")
    *small, lanes = stage.op.axis
    for axis in small:
        stage.unroll(axis)
    stage.vectorize(lanes)
