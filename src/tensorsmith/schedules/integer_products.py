"""Sums of the terms that a dot-product instruction computes: a register tile of such calls."""

from __future__ import annotations

from dataclasses import dataclass

from tensorsmith.ir.expr import Axis, Expr, Load
from tensorsmith.ir.simplify import simplify
from tensorsmith.ir.sizes import estimate, same_size
from tensorsmith.ir.traverse import loads
from tensorsmith.lang.stage import Stage
from tensorsmith.lang.tensor import ComputeOp, Tensor
from tensorsmith.schedules.dataflow import Dataflow, is_rectangular
from tensorsmith.schedules.integer_dots import Instruction, instructions, intrinsic
from tensorsmith.schedules.loops import distribute, epilogue, gather, split_if_any
from tensorsmith.schedules.machine import Machine, volume

# With this many rows, waiting for a panel of weights is a small part of the work on it.
_MANY_ROWS = 256
_UNROLLED_VECTORS = 2


@dataclass(frozen=True, eq=False)
class _Product:
    """The last two axes are rows and columns. `left` and `right` are the first elements that a
    term reads, and `depth` is the axis of `left` along which it goes on."""

    instruction: Instruction
    left: Load
    right: Load
    depth: int

    @staticmethod
    def of(op: ComputeOp, machine: Machine) -> _Product | None:
        summed = op.reduction is not None and op.reduction.reducer.name == "sum"
        if not summed or len(op.axis) < 2 or not op.reduce_axis or not is_rectangular(op):
            return None
        match loads(op.step):
            case [left, right, following, *_] if following.buffer is left.buffer:
                moves = (at for at, i in enumerate(left.indices) if i is not following.indices[at])
                depth = next(moves)
                found = (
                    _Product(one, left, right, depth) for one in instructions(machine.processor)
                )
                return next((product for product in found if product._is_term(op.step)), None)
        return None

    def _is_term(self, step: Expr) -> bool:
        dot, left, right = self.instruction.dot, self.left, self.right
        if (left.dtype, right.dtype) != (dot.left, dot.right) or right.buffer.ndim < 4:
            return False
        steps = range(dot.steps)
        activations = [_moved(left, self.depth, at) for at in steps]
        weights = [_moved(_moved(right, -2, at // dot.run), -1, at % dot.run) for at in steps]
        return simplify(dot.term(activations, weights)) is simplify(step)

    def tallest_tile(self, machine: Machine) -> int:
        width, operands = machine.tile_vectors, self.instruction.dot.vectors
        free = machine.processor.registers - operands * (width + 1) - self.instruction.spare
        return free // width


def _moved(load: Load, axis: int, distance: int) -> Load:
    indices = list(load.indices)
    indices[axis] += distance
    return Load(load.buffer, tuple(indices))


def schedule_integer_product(flow: Dataflow, stage: Stage, machine: Machine) -> list[Stage]:
    """Schedule `stage` and its epilogue, if it reads weights that are packed for an instruction."""
    product = _Product.of(stage.op, machine)
    lanes = machine.lanes(stage.op.outputs[0].dtype)
    if product is None or (width := _panel_width(product, stage.op.axis[-1], lanes)) is None:
        return []
    total, store, parts = epilogue(flow, stage)
    *_, row, column = total.op.axis
    _store_steps_together(flow, total, product)
    tallest = min(product.tallest_tile(machine), machine.tile_rows(row.extent))
    height = machine.choices.pick("integer tile rows", tallest, range(2, tallest))
    whole_vectors = isinstance(column.extent, int) and column.extent % lanes == 0
    if not whole_vectors:
        total.compute_root()
        total = total.schedule[total.schedule.pad(total.op.outputs[0], column, width)]

    rows, columns = gather(store, (parts[row], parts[column]))
    batch = [axis for axis in store.leaves if axis is not rows and axis is not columns]
    row_tiles, tile_rows = split_if_any(store, rows, height)
    panels, tile_columns = split_if_any(store, columns, width, peel=whole_vectors)
    count, streams = _panels_to_a_block(product, row, machine)
    blocks, panels = split_if_any(store, panels[0], count) if panels and count else ([], panels)
    tiles = [*row_tiles, *panels]
    store.reorder(*batch, *blocks, *tiles, *tile_rows, *tile_columns)
    work = volume([*total.op.axis, *total.op.reduce_axis]) // lanes
    tasks = distribute(store, [*batch, *blocks, *([] if streams else tiles)], work)
    for axis in tile_rows:
        store.unroll(axis)
    store.vectorize(*tile_columns)
    total.compute_at(store, (tiles if streams else tasks)[-1])
    if streams and isinstance(product.right.buffer, Tensor):
        store.prefetch(product.right.buffer, tasks[-1], 1)
    _accumulate(total, product.instruction, lanes, machine)
    return [stage, total, store]


def _panel_width(product: _Product, column: Axis, lanes: int) -> int | None:
    """How many columns lie side by side in the weights, if they are packed in whole vectors."""
    run, stored = product.instruction.dot.run, product.right.buffer.shape[-1]
    if not isinstance(stored, int) or stored % (run * lanes) or column in product.left.variables:
        return None
    width = stored // run
    is_packed = same_size(product.right.indices[-1], column % width * run)
    return width if is_packed and estimate(column.extent) > 1 else None


def _panels_to_a_block(product: _Product, row: Axis, machine: Machine) -> tuple[int | None, bool]:
    """How many panels stay in the second-level cache together, where None is all of them, and
    whether each is used so briefly that it should stream in ahead of its turn."""
    weights = product.right.buffer
    groups, panels = map(estimate, weights.shape[:2])
    panel_bytes = estimate(weights.elements) * weights.dtype.size // max(groups * panels, 1)
    fitting = max(machine.processor.l2_bytes // 2 // max(panel_bytes, 1), 1)
    streams = panels > fitting and estimate(row.extent) < _MANY_ROWS
    if machine.choices.pick("stream", streams, (0, 1) if panels > 1 else ()):
        return 1, True
    return (fitting if fitting < panels else None), False


def _store_steps_together(flow: Dataflow, total: Stage, product: _Product) -> None:
    """Copy the left operand, or lay out the copy that there is, unless its steps are adjacent."""
    first, _, second, *_ = loads(flow.op(total).step)
    if same_size(flow.offset(second) - flow.offset(first), 1):
        return
    read = product.left
    order = sorted(range(read.buffer.ndim), key=lambda at: at == product.depth)
    if (copy := flow.producer(read)) is not None:
        flow.store_as(copy, [copy.op.axis[at] for at in order])
        return
    assert isinstance(read.buffer, Tensor)
    copy = total.schedule[total.schedule.cache_read(read.buffer, "global", [total.op])]
    *outer, depth = axes = [copy.op.axis[at] for at in order]
    copy.reorder_storage(*axes)
    copy.reorder(*axes)
    distribute(copy, outer, volume(axes))
    copy.vectorize(depth)


def _accumulate(total: Stage, instruction: Instruction, lanes: int, machine: Machine) -> None:
    *batch, row, column = total.op.axis
    *taps, depth = total.op.reduce_axis
    count = machine.choices.pick(
        "unrolled steps", _UNROLLED_VECTORS // instruction.dot.vectors, (1, 2, 4)
    )
    steps, step = total.split(depth, count)
    vectors, lane = total.split(column, lanes)
    total.reorder(*batch, *taps, steps, step, row, vectors, lane)
    for axis in (step, row, vectors):
        total.unroll(axis)
    total.tensorize(lane, *intrinsic(instruction, lanes))
