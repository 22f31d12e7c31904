"""Steps that several default schedules share."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.common.target import CACHE_LINE
from tensorsmith.compiler.ir.expr import Axis, Binary, Call, Const, Dim, Expr, Load
from tensorsmith.compiler.ir.intrinsics import INTRINSICS
from tensorsmith.compiler.ir.sizes import estimate, product, same_size
from tensorsmith.compiler.ir.traverse import walk
from tensorsmith.compiler.lang.operations import is_unit
from tensorsmith.compiler.lang.stage import Stage
from tensorsmith.compiler.schedules.cpu.dataflow import Dataflow, digits
from tensorsmith.compiler.schedules.cpu.machine import ENOUGH_TASKS, PARALLEL_WORK, Machine, volume

_UNROLLED_STEPS = 4
_SHORT_REDUCTION = 6
_LONG_FUNCTIONS = INTRINSICS.keys() - {"neg", "abs", "round", "floor", "ceil", "trunc", "sqrt"}


def distribute(stage: Stage, loops: Sequence[Axis], work: int) -> list[Axis]:
    """Share the outermost of the adjacent `loops` among threads. Gives the loops after that."""
    # Open sizes may turn out large, and the library then decides at the call.
    is_open = any(not isinstance(axis.extent, int) for axis in stage.leaves)
    if (work < PARALLEL_WORK and not is_open) or not loops or stage.site:
        return list(loops)

    def fixed_volume(count: int) -> int:
        return volume(axis for axis in loops[:count] if isinstance(axis.extent, int))

    count = next((n for n in range(1, len(loops)) if fixed_volume(n) >= ENOUGH_TASKS), len(loops))
    tasks = stage.fuse(*loops[:count])
    stage.parallel(tasks)
    return [tasks, *loops[count:]]


def unroll_reduction(stage: Stage, machine: Machine) -> None:
    """Write out the innermost reduction axes if they are short, else a few steps of the last."""
    steps = 1
    for axis in reversed(stage.op.reduce_axis):
        if not isinstance(axis.extent, int) or steps * axis.extent > _SHORT_REDUCTION:
            if steps == 1:
                count = machine.choices.pick("unrolled steps", _UNROLLED_STEPS, (1, 2, 8))
                stage.unroll(stage.split(axis, count)[1])
            return
        steps *= axis.extent
        stage.unroll(axis)


def epilogue(flow: Dataflow, stage: Stage) -> tuple[Stage, Stage, dict[Axis, list[Axis]]]:
    """An accumulator for the reduction `stage`, and the stage that stores what it holds.

    That is the reduction's reader if it visits each element once, and otherwise a plain copy.
    The third result gives, for each axis of the accumulator, the reader's axes that make it up.
    """
    reader = flow.sole_reader(stage)
    free = reader is not None and reader not in flow.scheduled
    parts = _factors(stage, reader, flow.reads(reader, stage)) if reader and free else None
    if reader is None or parts is None:
        cache = flow.cache_write(stage)
        return cache, stage, {a: [b] for a, b in zip(cache.op.axis, stage.op.axis, strict=True)}
    stage.set_scope("local")
    return stage, reader, parts


def _factors(stage: Stage, reader: Stage, reads: Sequence[Load]) -> dict[Axis, list[Axis]] | None:
    """Splits the axes of `reader` that index two axes of `stage`, but only if it succeeds."""
    if reader.op.reduce_axis or len({load.indices for load in reads}) != 1:
        return None
    sizes: dict[Expr, Dim] = {axis: axis.extent for axis in reader.op.axis if not is_unit(axis)}
    splits: dict[Axis, tuple[Expr, Expr]] = {}
    for expr in walk(*reads[0].indices):
        match expr:
            case Binary("//", Axis(extent=int(extent)) as axis, Const(int(factor))) if (
                axis in sizes
            ):
                if factor > 0 and extent % factor == 0:
                    del sizes[axis]
                    splits[axis] = expr, axis % factor
                    sizes.update(zip(splits[axis], (extent // factor, factor), strict=True))
    parts: dict[Axis, list[Expr]] = {}
    unused = dict(sizes)
    for axis, index in zip(stage.op.axis, reads[0].indices, strict=True):
        atoms = digits(index)
        if atoms is None or not all(unused.pop(atom, None) is not None for atom in atoms):
            return None
        if not same_size(product(sizes[atom] for atom in atoms), axis.extent):
            return None
        parts[axis] = atoms
    if unused:
        return None
    loops: dict[Expr, Axis] = {axis: axis for axis in reader.op.axis}
    for axis, halves in splits.items():
        loops.update(zip(halves, reader.split(axis, estimate(sizes[halves[1]])), strict=True))
    return {axis: [loops[atom] for atom in atoms] for axis, atoms in parts.items()}


def gather(stage: Stage, groups: Sequence[Sequence[Axis]]) -> list[Axis | None]:
    """Make one loop of each group of axes, in order, inside any other loops of `stage`."""
    named = [axis for group in groups for axis in group]
    stage.reorder(*(axis for axis in stage.leaves if axis not in set(named)), *named)
    return [stage.fuse(*group) if group else None for group in groups]


def split_if_any(
    stage: Stage, loop: Axis | None, factor: int, *, peel: bool = True
) -> tuple[list[Axis], list[Axis]]:
    """The outer and the inner loop as lists, which are empty if there is no loop."""
    if loop is None:
        return [], []
    outer, inner = stage.split(loop, factor, peel=peel)
    return [outer], [inner]


def host_tiles(store: Stage, total: Stage, tile: list[Axis]) -> None:
    """Compute `total` for each `tile`, which is the innermost loops of `store`."""
    work = volume([*total.op.axis, *total.op.reduce_axis]) // 4
    outer = store.leaves[: len(store.leaves) - len(tile)]
    if outer := outer if store.hosts else distribute(store, outer, work):
        total.compute_at(store, outer[-1])
    for axis in tile[:-1]:
        store.unroll(axis)
    for axis in tile[-1:]:
        store.vectorize(axis)


def write_out_tile(flow: Dataflow, store: Stage, tile: Sequence[Axis], machine: Machine) -> None:
    """The loops in which `store` goes over the rows and columns of a register tile.

    Beside a whole tile there are too few registers for an exponential and its like. Compilers then
    spill sums even inside the reduction, unless the tile passes through memory after it.
    """
    *rows, columns = tile
    calls = (expr for expr in walk(*flow.op(store).body) if isinstance(expr, Call))
    is_light = not any(call.function in _LONG_FUNCTIONS for call in calls)
    if rows and machine.choices.pick("unrolled epilogue", is_light, (0, 1)):
        for row in rows:
            store.unroll(row)
    store.vectorize(columns)


def align_rows(stage: Stage) -> None:
    """Start each row on a cache line, unless rows are shorter than that."""
    line = CACHE_LINE // stage.op.outputs[0].dtype.size
    if len(stage.storage_order) > 1 and volume(stage.storage_order[-1:]) > line:
        stage.storage_align(stage.storage_order[-2], line, 0)


def in_registers(stage: Stage) -> None:
    """The loops of a stage that computes so small a region that it can stay in registers."""
    *small, lanes = stage.storage_order
    stage.set_scope("local")
    stage.reorder(*small, lanes)
    for axis in small:
        stage.unroll(axis)
    stage.vectorize(lanes)
