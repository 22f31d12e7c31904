"""Measures what a machine can do at best: its arithmetic, and its bandwidth at each level."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorsmith import te
from tensorsmith.common.target import CACHE_LINE
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.dtype import FLOAT32
from tensorsmith.compiler.ir.expr import Var
from tensorsmith.compiler.ir.program import Entry, Kernel, Program
from tensorsmith.compiler.ir.sizes import round_up
from tensorsmith.compiler.ir.stmt import Allocate, For, Invoke, Stmt, block
from tensorsmith.compiler.lang.lowering.lower import lower
from tensorsmith.compiler.schedules.cpu.machine import Machine
from tensorsmith.measure.profiling.timed_builds import write_timed
from tensorsmith.measure.profiling.timed_runs import Device, Job

_FOOTPRINTS = (512 << 10, 2 << 20, 8 << 20, 32 << 20, 128 << 20)
_TASKS = 128
# A burst of a millisecond, or a loop that is not unrolled, reads well below the limit.
_DEPTH, _ROUNDS = 64, 512
# Reading several places at once keeps more requests to memory in flight.
_STREAMS, _STREAM_VECTORS = 4, 2


@dataclass(frozen=True)
class Limits:
    """Float32 operations per second, and bytes read per second from data of several sizes."""

    operations: float
    bandwidths: Mapping[int, float]

    def bandwidth(self, footprint: int) -> float:
        sizes, speeds = zip(*self.bandwidths.items(), strict=True)
        return float(np.interp(np.log(max(footprint, 1)), np.log(sizes), speeds))


def measure_limits(device: Device, folder: Path, seconds: float) -> Limits:
    machine = Machine(device.target.processor)
    lanes, rows = machine.lanes(FLOAT32), machine.tile_rows(Var("rows"))
    columns, width = machine.tile_vectors * lanes, _STREAM_VECTORS * lanes
    data = Buffer("data", FLOAT32, (max(_FOOTPRINTS) // FLOAT32.size,))
    result = Buffer("result", FLOAT32, (_TASKS * rows * columns * _STREAMS,))
    kernels = _fill(data), _multiply(rows, columns), _read(width)
    calls: list[Stmt] = [Invoke("fill", (data,)), Invoke("multiply", (data, result))]
    for footprint in _FOOTPRINTS:
        steps = as_index(footprint // (_TASKS * _STREAMS * width * FLOAT32.size))
        read = [Invoke("read", (data, result, steps)) for _ in range(2)]
        # The first reading brings the data into the caches.
        calls += [read[0], For(Var("again"), as_index(max((8 << 20) // footprint, 1)), read[1])]
    entry = Entry("main", (), (), Allocate(data, Allocate(result, block(*calls))), ())
    write_timed(Program((entry,), kernels), device.target, path := folder / "limits.so")
    (timed,) = device.measure(Job([path], {}, seconds, timeout=seconds + 120))
    best = [min(timed.totals([at])) / first.calls for at, first in enumerate(timed.runs[0])]
    operations = 2 * _TASKS * rows * columns * _DEPTH * _ROUNDS
    bandwidths = {size: size / time for size, time in zip(_FOOTPRINTS, best[3::2], strict=True)}
    return Limits(operations / best[1], bandwidths)


def _fill(data: Buffer) -> Kernel:
    ones = te.compute(data.shape, lambda _: te.const(1, FLOAT32))
    return lower(te.auto_schedule(ones), [ones], "fill")


def _multiply(rows: int, columns: int) -> Kernel:
    """Register tiles whose operands never leave the first-level cache."""
    data = te.placeholder((_DEPTH, round_up(rows + columns, CACHE_LINE // FLOAT32.size)))
    again, k = te.reduce_axis((0, _ROUNDS)), te.reduce_axis((0, _DEPTH))
    tiles = te.compute(
        (_TASKS, rows, columns),
        lambda _, i, j: te.sum(data[k, columns + i] * data[k, j], axis=[again, k]),
    )
    return _in_registers(data, tiles, "multiply")


def _read(width: int) -> Kernel:
    steps = te.var("steps")
    data, k = te.placeholder((_TASKS, _STREAMS, steps, width)), te.reduce_axis((0, steps))
    sums = te.compute((_TASKS, _STREAMS, width), lambda t, i, j: te.sum(data[t, i, k, j], axis=k))
    return _in_registers(data, sums, "read")


def _in_registers(data: te.Tensor, sums: te.Tensor, name: str) -> Kernel:
    schedule = te.create_schedule(sums.op)
    store = schedule[sums]
    total = schedule[schedule.cache_write(sums, "local")]
    task, row, column = total.op.axis
    total.reorder(task, *total.op.reduce_axis, row, column)
    if isinstance((step := total.op.reduce_axis[-1]).extent, int):
        total.unroll(total.split(step, 4)[1])
    total.unroll(row)
    total.vectorize(column)
    task, row, column = store.op.axis
    store.parallel(task)
    store.unroll(row)
    store.vectorize(column)
    total.compute_at(store, task)
    return lower(schedule, [data, sums], name)
