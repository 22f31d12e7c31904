"""The loops of Winograd's method.

Where tiles are many, a task takes a few through both transforms and the products while they are in
the cache. Where they are few and the weights large, a task multiplies all of them by some weights.
"""

from __future__ import annotations

from tensorsmith.common.target import CACHE_LINE
from tensorsmith.compiler.ir.expr import Axis, Binary, Const
from tensorsmith.compiler.lang.stage import Stage
from tensorsmith.compiler.products.plans import Winograd
from tensorsmith.compiler.schedules.cpu.dataflow import Dataflow, digits
from tensorsmith.compiler.schedules.cpu.machine import MANY_CORES, Machine, volume
from tensorsmith.compiler.schedules.cpu.register_tile import Sum
from tensorsmith.compiler.schedules.cpu.shared_steps import distribute, gather, in_registers
from tensorsmith.compiler.schedules.cpu.tiler import schedule_product

# Tiles to a task: few where each task reads cached weights, many where they come from memory.
_CACHED_TILES, _STREAMED_TILES = (6, 12), (18, 66)
_TILE_ROWS = 6
# With this many tiles for each channel, their points are several times the size of the weights.
_TILES_TO_A_CHANNEL = 2


def schedule_winograd(flow: Dataflow, plan: Winograd, machine: Machine) -> list[Stage]:
    s = flow.schedule
    spread, products, half = s[plan.spread], s[plan.products], s[plan.half_gathered]
    (store,), gauges = flow.readers(half), [s[gauge] for gauge in plan.gauges]
    total, dtype = Sum(products.op.plan, flow.op(products)), plan.products.dtype
    depth, lanes = volume(products.op.reduce_axis), machine.lanes(dtype)
    right_elements = volume([*total.batch, total.column]) * depth
    work = total.rows * right_elements // lanes
    cached = right_elements * dtype.size <= 2 * machine.processor.l2_bytes
    is_fixed = total.row is None or isinstance(total.row.extent, int)
    together = cached or (is_fixed and total.rows >= _TILES_TO_A_CHANNEL * depth)
    tiles, column = _tiles_and_columns(flow, store, half)
    spread_tiles = _spread(spread, s[plan.half_spread], lanes)
    taken = [s[plan.half_spread], spread, half, store, s[plan.fallback], *gauges]
    if not machine.choices.pick("transform in the task", together, (0, 1)):
        distribute(spread, [spread_tiles], work)
        _gather(store, plan, [tiles], column, lanes)
        (task,) = distribute(store, [tiles], work)
        for gauge in gauges:
            gauge.compute_at(store, task)
        # The products are left to be scheduled like any others.
        return taken

    count = _tiles_to_a_task(total.rows, cached=cached)
    count = machine.choices.pick("tiles to a task", count, (6, 12, 18, 24, 36, 66))
    blocks, tile = store.split(tiles, count)
    # Only the innermost split of an open size has a tail, so all blocks now share their code.
    tile, _ = store.split(tile, 1)
    panels, columns = store.split(column, machine.panel_bytes // dtype.size)
    _gather(store, plan, [blocks, panels, tile], columns, lanes)
    (task,) = distribute(store, [blocks], work)
    for early in (spread, *gauges):
        early.compute_at(store, task)
    products.compute_at(store, panels)
    flow.scheduled.update(taken)
    taken += schedule_product(flow, products, machine, min(count, total.rows))
    for weights in total.weights:
        products.prefetch(weights, total.batch[-1], 1)
    return taken


def _tiles_to_a_task(tiles: int, *, cached: bool) -> int:
    """As many as leave a task for each core of a large machine, within what is efficient."""
    fewest, most = _CACHED_TILES if cached else _STREAMED_TILES
    share = tiles // MANY_CORES // _TILE_ROWS * _TILE_ROWS
    return min(max(share, fewest), most)


def _tiles_and_columns(flow: Dataflow, store: Stage, half: Stage) -> tuple[Axis, Axis]:
    """Split the store's axes into tiles. Gives one loop over them all, and that over channels."""
    tile, *_, column = flow.reads(store, half)[0].indices
    assert isinstance(column, Axis)
    grid = []
    for digit in digits(tile) or ():
        match digit:
            case Axis():
                grid.append(digit)
            case Binary("//", Axis() as axis, Const(int(side))):
                grid.append(store.split(axis, side, peel=False)[0])
    (loop,) = gather(store, [grid])
    return store.split(store.leaves[0], nparts=1)[0] if loop is None else loop, column


def _spread(spread: Stage, half: Stage, lanes: int) -> Axis:
    """Transform one tile for a vector of channels at a time. Gives the loop over tiles."""
    tile, *points, channel = spread.op.axis
    vectors, lane = spread.split(channel, lanes)
    spread.reorder(tile, vectors, *points, lane)
    for axis in points:
        spread.unroll(axis)
    spread.vectorize(lane)
    # At a power-of-two stride, all the points of a tile would fall into a few sets of the cache.
    line = CACHE_LINE // spread.op.output(0).dtype.size
    spread.storage_align(points[-1], 2 * line, line)
    half.compute_at(spread, vectors)
    in_registers(half)
    return spread.leaves[0]


def _gather(store: Stage, plan: Winograd, outer: list[Axis], columns: Axis, lanes: int) -> None:
    """Inside the loops `outer`, make one tile of the result for a vector of columns at a time."""
    half, fallback = store.schedule[plan.half_gathered], store.schedule[plan.fallback]
    within = [axis for axis in store.leaves if axis not in {*outer, columns}]
    vectors, lane = store.split(columns, lanes)
    store.reorder(*outer, vectors, *within, lane)
    for axis in within:
        store.unroll(axis)
    store.vectorize(lane)
    half.compute_at(store, vectors)
    in_registers(half)
    fallback.compute_at(store, vectors)
    fallback.reorder(*fallback.op.reduce_axis, *fallback.op.axis)
    fallback.vectorize(fallback.op.axis[-1])
