"""Small windows that slide over an image: pools and depthwise convolutions.

A tile is one vector of channels for several neighbouring positions, which share taps and inputs.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensorsmith.compiler.ir.expr import Axis
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.sizes import ceil_divide, product
from tensorsmith.compiler.lang.stage import Stage
from tensorsmith.compiler.products.plans import Bands
from tensorsmith.compiler.schedules.cpu.dataflow import Dataflow, is_padding
from tensorsmith.compiler.schedules.cpu.elementwise import source_order
from tensorsmith.compiler.schedules.cpu.lane_reductions import contiguous_reduction
from tensorsmith.compiler.schedules.cpu.machine import Machine, volume
from tensorsmith.compiler.schedules.cpu.shared_steps import (
    epilogue,
    gather,
    host_tiles,
    in_registers,
    split_if_any,
)

_MOST_POSITIONS = 7
_WIDEST = 7


@dataclass(frozen=True)
class _Slide:
    """How a window moves along the axis next to the contiguous one."""

    stride: int
    width: int

    @staticmethod
    def of(flow: Dataflow, stage: Stage, machine: Machine) -> _Slide | None:
        if not (stage.op.reduce_axis and len(stage.op.axis) > 1 and stage.op.is_rectangular):
            return None
        position, tap = source_order(flow, stage)[-2], stage.op.reduce_axis[-1]
        small = isinstance(tap.extent, int) and 1 < tap.extent <= _WIDEST
        if not small or contiguous_reduction(flow, stage, machine) is not None:
            return None
        for index in (index for load in flow.op(stage).loads for index in load.indices):
            terms = Simplifier().polynomial(index).terms
            if (stride := terms.get((position,))) and (dilation := terms.get((tap,))):
                return _Slide(abs(stride), (tap.extent - 1) * abs(dilation) + 1)
        return None

    def reach(self, positions: int) -> int:
        """How many inputs some neighbouring positions span."""
        return (positions - 1) * self.stride + self.width


def schedule_window(flow: Dataflow, stage: Stage, machine: Machine) -> list[Stage]:
    slide = _Slide.of(flow, stage, machine)
    if slide is None:
        return []
    sources, plan = {flow.producer(load) for load in flow.op(stage).loads}, stage.op.plan
    image = flow.schedule[plan.image] if isinstance(plan, Bands) else None
    total, store, parts = epilogue(flow, stage)
    *others, position, lanes = order = source_order(flow, total)
    *outer, positions, channels = gather(store, [parts[axis] for axis in order])
    if image and not image.inlined and not any(x is None for x in (outer[-1], positions, channels)):
        channels = _in_bands(store, plan, slide, machine)
    registers = machine.processor.registers - 1
    fitting = [
        n for n in range(1, _MOST_POSITIONS + 1) if n == 1 or n + slide.reach(n) <= registers
    ]
    count = min(fitting, key=lambda n: -(-volume([position]) // n) * (slide.reach(n) + n + 4))
    groups, neighbours = split_if_any(
        store, positions, machine.choices.pick("window positions", count, fitting)
    )
    vectors, tile = split_if_any(store, channels, machine.lanes(total.op.outputs[0].dtype))
    store.reorder(*groups, *vectors, *neighbours, *tile)
    host_tiles(store, total, [*neighbours, *tile])
    *rows, tap = total.op.reduce_axis
    total.reorder_storage(*order)
    total.reorder(*others, *rows, tap, position, lanes)
    for axis in (tap, position):
        total.unroll(axis)
    total.vectorize(lanes)
    taken = [total, store]
    for source in filter(None, sources):
        private = source not in flow.scheduled and flow.sole_reader(source) is total
        fits = slide.reach(count) <= registers
        if private and is_padding(flow.op(source)) and total.site and fits:
            # The padded copy is of one row of the tile's inputs, and lives in registers.
            source.compute_at(*((total, rows[-1]) if rows else total.site))
            in_registers(source)
            taken.append(source)
        elif private and image and image.site and source is not image:
            source.compute_at(*image.site)
    return taken


def _in_bands(store: Stage, plan: Bands, slide: _Slide, machine: Machine) -> Axis:
    """Let each task make one panel of the image's channels for a band of rows, which then stays
    in the cache. Gives the loop over the panel's channels, or for many cores over all."""
    rows, positions, channels = store.leaves[-3:]
    row_bytes = volume([positions]) * slide.stride**2 * machine.tile_bytes
    tallest = min(max(machine.processor.l2_bytes // 2 // row_bytes, 4), plan.rows)
    height = -(-volume([rows]) // -(-volume([rows]) // tallest))
    height = machine.choices.pick("rows to a band", height, (4, 7, 14, 28))
    width = machine.tile_bytes // plan.image.dtype.size
    others = product(axis.extent for axis in store.leaves[:-3])
    if machine.lacks_tasks(
        others * ceil_divide(rows.extent, height) * ceil_divide(channels.extent, width)
    ):
        return channels
    bands, rows = store.split(rows, height)
    panels, channels = store.split(channels, width)
    store.reorder(bands, panels, rows, positions, channels)
    task = store.fuse(*store.leaves[:-3])
    store.parallel(task)
    store.schedule[plan.image].compute_at(store, task)
    return channels
