"""A batch of contractions between two small transforms, which is the shape of Winograd's method.

The first transform spreads each tile over the batch, and the second gathers the batch back into
a tile. Where tiles are many, a task takes a few through all three steps while they are in the
cache. Where they are few and the weights large, a task multiplies all of them by some weights.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensorsmith.ir.expr import Axis, Binary, Const, Expr
from tensorsmith.lang.stage import Stage
from tensorsmith.lang.tensor import Tensor
from tensorsmith.schedules.dataflow import Dataflow, digits
from tensorsmith.schedules.loops import distribute, gather, in_registers
from tensorsmith.schedules.machine import CACHE_LINE, MANY_CORES, Machine, volume
from tensorsmith.schedules.register_tile import Contraction, accumulate_in_registers

_LARGEST_BATCH = 64
# Tiles to a task: few where each task reads cached weights, many where they come from memory.
_CACHED_TILES, _STREAMED_TILES = (6, 12), (18, 66)
_TILE_ROWS = 6
# With this many tiles for each channel, their points are several times the size of the weights.
_TILES_TO_A_CHANNEL = 2


@dataclass(frozen=True, eq=False)
class _Chain:
    """The stages from the first transform to the store. Each transform takes two steps, all of
    them indexed by tile, two points and channel."""

    half_spread: Stage
    spread: Stage
    products: Stage
    half_gathered: Stage
    store: Stage
    product: Contraction
    grid: list[Expr]  # the digits of the tile's number, in terms of the axes of `store`
    column: Axis  # the axis of `store` that is the contraction's column

    @staticmethod
    def around(flow: Dataflow, products: Stage) -> _Chain | None:
        product = Contraction.of(flow.op(products))
        if product is None or not 1 < volume(product.batch) <= _LARGEST_BATCH:
            return None
        spread, half = flow.producer(product.left), flow.sole_reader(products)
        store = half and flow.sole_reader(half)
        if not (spread and half and store) or flow.sole_reader(spread) is not products:
            return None
        first, *others = {flow.producer(load) for load in flow.op(spread).loads} or {None}
        if first is None or others or flow.sole_reader(first) is not spread:
            return None
        for stage in (first, spread, half, store):
            if stage.op.reduce_axis or stage in flow.scheduled or len(stage.op.axis) != 4:
                return None
        reads = flow.reads(store, half)
        grid, column = digits(reads[0].indices[0]), reads[0].indices[-1]
        mixes = len(flow.reads(half, products)) > 1 and len(reads) > 1
        if not mixes or grid is None or not isinstance(column, Axis):
            return None
        if not all(map(_is_small, (*first.op.axis[1:3], *half.op.axis[1:3]))):
            return None
        return _Chain(first, spread, products, half, store, product, grid, column)


def _is_small(axis: Axis) -> bool:
    return isinstance(axis.extent, int) and axis.extent**2 <= _LARGEST_BATCH


def schedule_transformed(flow: Dataflow, stage: Stage, machine: Machine) -> list[Stage]:
    """Schedule the chain whose contraction is `stage`, if any. Gives the stages that it took."""
    chain = _Chain.around(flow, stage)
    if chain is None:
        return []
    product, dtype = chain.product, stage.op.outputs[0].dtype
    depth, lanes = volume(stage.op.reduce_axis), machine.lanes(dtype)
    right_elements = volume([*product.batch, product.column]) * depth
    work = product.rows * right_elements // lanes
    cached = right_elements * dtype.size <= 2 * machine.processor.l2_bytes
    is_fixed = product.row is None or isinstance(product.row.extent, int)
    together = cached or (is_fixed and product.rows >= _TILES_TO_A_CHANNEL * depth)
    tiles, spread_tiles = _tile_loop(chain), _schedule_spread(chain, lanes)
    transforms = [chain.half_spread, chain.spread, chain.half_gathered, chain.store]
    if not machine.choices.pick("transform in the task", together, (0, 1)):
        distribute(chain.spread, [spread_tiles], work)
        _schedule_gathering(chain, [tiles], chain.column, lanes)
        distribute(chain.store, [tiles], work)
        # The products are left to be scheduled like any others.
        return transforms

    count = _tiles_to_a_task(product, cached=cached)
    count = machine.choices.pick("tiles to a task", count, (6, 12, 18, 24, 36, 66))
    blocks, tile = chain.store.split(tiles, count)
    # Only the innermost split of an open size has a tail, so all blocks now share their code.
    tile, _ = chain.store.split(tile, 1)
    panels, columns = chain.store.split(chain.column, machine.panel_bytes // dtype.size)
    _schedule_gathering(chain, [blocks, panels, tile], columns, lanes)
    chain.spread.compute_at(chain.store, *distribute(chain.store, [blocks], work))
    stage.compute_at(chain.store, panels)
    return [*transforms, stage, _schedule_products(flow, chain, machine, min(count, product.rows))]


def _tiles_to_a_task(product: Contraction, *, cached: bool) -> int:
    """As many as leave a task for each core of a large machine, within what is efficient."""
    fewest, most = _CACHED_TILES if cached else _STREAMED_TILES
    share = product.rows // MANY_CORES // _TILE_ROWS * _TILE_ROWS
    return min(max(share, fewest), most)


def _tile_loop(chain: _Chain) -> Axis:
    """Split the store's axes into tiles, and make one loop over them all."""
    store, grid = chain.store, []
    for digit in chain.grid:
        match digit:
            case Axis():
                grid.append(digit)
            case Binary("//", Axis() as axis, Const(int(side))):
                grid.append(store.split(axis, side, peel=False)[0])
    (loop,) = gather(store, [grid])
    return store.split(store.leaves[0], nparts=1)[0] if loop is None else loop


def _schedule_spread(chain: _Chain, lanes: int) -> Axis:
    """Transform one tile for a vector of channels at a time. Gives the loop over tiles."""
    spread = chain.spread
    tile, *points, channel = spread.op.axis
    vectors, lane = spread.split(channel, lanes)
    spread.reorder(tile, vectors, *points, lane)
    for axis in points:
        spread.unroll(axis)
    spread.vectorize(lane)
    # At a power-of-two stride, all the points of a tile would fall into a few sets of the cache.
    line = CACHE_LINE // spread.op.outputs[0].dtype.size
    spread.storage_align(points[-1], 2 * line, line)
    chain.half_spread.compute_at(spread, vectors)
    in_registers(chain.half_spread)
    return spread.leaves[0]


def _schedule_gathering(chain: _Chain, outer: list[Axis], columns: Axis, lanes: int) -> None:
    """Inside the loops `outer`, make one tile of the result for a vector of columns at a time."""
    store = chain.store
    within = [axis for axis in store.leaves if axis not in {*outer, columns}]
    vectors, lane = store.split(columns, lanes)
    store.reorder(*outer, vectors, *within, lane)
    for axis in within:
        store.unroll(axis)
    store.vectorize(lane)
    chain.half_gathered.compute_at(store, vectors)
    in_registers(chain.half_gathered)


def _schedule_products(flow: Dataflow, chain: _Chain, machine: Machine, tiles: int) -> Stage:
    """One panel of products for a block of tiles. Gives the accumulator."""
    stage, product = chain.products, chain.product
    total = flow.cache_write(stage)
    site = product.batch[-1]
    if product.row is not None:
        site, rows = stage.split(product.row, machine.tile_rows(tiles))
        stage.reorder(*product.batch, site, rows, product.column)
        stage.unroll(rows)
    stage.vectorize(product.column)
    if isinstance(product.right.buffer, Tensor):
        stage.prefetch(product.right.buffer, product.batch[-1], 1)
    total.compute_at(stage, site)
    accumulate_in_registers(total, Contraction.of(flow.op(total)) or product, machine)
    return total
