"""The loops of Winograd's method.

Where tiles are many, a task takes a few through both transforms and the products while they are in
the cache. Where they are few and the weights large, a task transforms a few filters at a time into
the first-level cache, and multiplies all the tiles by those.
"""

from __future__ import annotations

import math

from tensorsmith.common.target import CACHE_LINE
from tensorsmith.compiler.ir.expr import Axis, Binary, Const
from tensorsmith.compiler.ir.sizes import estimate
from tensorsmith.compiler.lang.stage import Stage
from tensorsmith.compiler.products.plans import Winograd
from tensorsmith.compiler.schedules.cpu.dataflow import Dataflow, digits
from tensorsmith.compiler.schedules.cpu.machine import MANY_CORES, Machine, volume
from tensorsmith.compiler.schedules.cpu.register_tile import Sum
from tensorsmith.compiler.schedules.cpu.shared_steps import (
    distribute,
    gather,
    in_registers,
    unroll_reduction,
)
from tensorsmith.compiler.schedules.cpu.tiler import schedule_product

# Tiles to a task: few where each task reads cached weights, many where they come from memory.
_CACHED_TILES, _STREAMED_TILES = (6, 12), (18, 66)
_TILE_ROWS = 6
# With this many tiles for each channel, their points are several times the size of the weights.
_TILES_TO_A_CHANNEL = 2
# So many bytes of filters are made at a time.
_FILTER_BYTES = 24 << 10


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
    made = [s[step] for step in plan.filters or ()]
    taken = [s[plan.half_spread], spread, *made, half, store, s[plan.fallback], *gauges]
    _transform(s[plan.half_spread], spread, lanes)
    if made:
        panel, step, *points, lane = made[1].op.axis
        flow.store_as(made[1], [panel, *points, step, lane])
        _transform(made[0], made[1], lanes)
    if not machine.choices.pick("transform in the task", together, (0, 1)):
        _gather(store, plan, [tiles], column, lanes)
        (task,) = distribute(store, [tiles], work)
        for gauge in gauges:
            gauge.compute_at(store, task)
        distribute(spread, spread.leaves[:2], work)
        if made:
            return [*taken, products, _making_filters(plan, made[1], machine)]
        _skew(spread)
        # The products are left to be scheduled like any others.
        return taken

    count = _tiles_to_a_task(total.rows, cached=cached)
    count = machine.choices.pick("tiles to a task", count, (6, 12, 18, 24, 36, 66))
    blocks, tile = store.split(tiles, count)
    # Only the innermost split of an open size has a tail, so all blocks now share their code.
    tile, _ = store.split(tile, 1)
    panels, columns = store.split(column, machine.tile_bytes // dtype.size)
    _gather(store, plan, [blocks, panels, tile], columns, lanes)
    (task,) = distribute(store, [blocks], work)
    _skew(spread)
    for early in (spread, *gauges):
        early.compute_at(store, task)
    for filters in made[1:]:
        distribute(filters, filters.leaves[:2], work)
    products.compute_at(store, panels)
    flow.scheduled.update(taken)
    taken += schedule_product(flow, products, machine, min(count, total.rows))
    for weights in total.weights:
        products.prefetch(weights, total.batch[-1], 1)
    return taken


def _making_filters(plan: Winograd, filters: Stage, machine: Machine) -> Stage:
    """A task takes a row of points for two vectors of filters. It makes a few steps of those at a
    time, and adds their products to its sums. Gives the stage of these parts."""
    s, dtype = filters.schedule, plan.products.dtype
    products, spread, lanes = s[plan.products], s[plan.spread], machine.lanes(dtype)
    (a, b, tile, column), side = products.op.axis, volume(products.op.axis[:1])
    width = max(2 * lanes, estimate(filters.op.axis[-1].extent))
    steps = math.gcd(_FILTER_BYTES // (6 * width * dtype.size), volume(products.op.reduce_axis))
    chunks, _ = products.split(products.op.reduce_axis[0], steps := max(steps, 8))
    part = s[s.rfactor(plan.products, chunks)]
    (chunk,), vectors = products.op.reduce_axis, min(width // lanes, machine.tile_vectors)
    height = machine.tile_rows(tile.extent, vectors, taller=True)

    products.reorder_storage(column, a, b, tile)
    products.split_storage(column, width)
    panels, column = products.split(column, width)
    groups, column = products.split(column, vectors * lanes)
    blocks, tile = products.split(tile, height * (_STREAMED_TILES[1] // height))
    row_tiles, rows = products.split(tile, height)
    products.reorder(blocks, panels, a, chunk, b, groups, row_tiles, rows, column)
    products.parallel(task := products.fuse(blocks, panels, a))
    products.unroll(rows)
    products.vectorize(column)
    filters.compute_at(products, chunk)
    for plane in plan.planes:
        products.prefetch(plane, task, side)

    part.set_scope("local")
    part.compute_at(products, row_tiles)
    *batch, row, column = part.op.axis
    part.reorder(*batch, *part.op.reduce_axis, row, column)
    unroll_reduction(part, machine)
    part.unroll(row)
    part.vectorize(column)
    # The data lies in the order in which it is read.
    tile, a, b, step = spread.op.axis
    spread.reorder_storage(a, step, b, tile)
    spread.split_storage(step, steps)
    return part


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


def _transform(half: Stage, whole: Stage, lanes: int) -> None:
    """Transform one tile for a vector of channels at a time."""
    *tile, a, b, channel = whole.op.axis
    vectors, lane = whole.split(channel, lanes)
    whole.reorder(*tile, vectors, a, b, lane)
    for axis in (a, b):
        whole.unroll(axis)
    whole.vectorize(lane)
    half.compute_at(whole, vectors)
    in_registers(half)


def _skew(spread: Stage) -> None:
    """At a power-of-two stride, all the points of a tile would fall into a few cache sets."""
    line = CACHE_LINE // spread.op.output(0).dtype.size
    spread.storage_align(spread.op.axis[2], 2 * line, line)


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
