"""Builds one way to schedule a kernel, in a harness that imitates its life inside a model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorsmith.common.target import Target
from tensorsmith.compiler.choices import Choices
from tensorsmith.compiler.codegen.cache import scratch_folder
from tensorsmith.compiler.graph.arena import ALIGNMENT
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.dtype import UINT8
from tensorsmith.compiler.ir.expr import ZERO, Expr, Load, Var
from tensorsmith.compiler.ir.program import Entry, Kernel, Program
from tensorsmith.compiler.ir.stmt import (
    Allocate,
    For,
    Invoke,
    NativeCall,
    Output,
    Stmt,
    View,
    block,
)
from tensorsmith.compiler.lang.lowering.lower import lower
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.pickling import unpack
from tensorsmith.compiler.lang.schedule import Schedule
from tensorsmith.compiler.schedules.auto import schedule_for
from tensorsmith.compiler.schedules.cpu.machine import Machine
from tensorsmith.measure.comparison import Arrays
from tensorsmith.measure.profiling.timed_builds import write_timed
from tensorsmith.measure.profiling.work import concrete, count_work
from tensorsmith.measure.random_inputs import random_inputs
from tensorsmith.runtime.description import Parameter

# One run of a harness repeats its kernel, for at most about this much arithmetic and memory.
_MOST_REPEATS = 64
_MOST_OPERATIONS = 1 << 30
_MOST_BYTES = 64 << 20
_SOURCE = """\
static void ts_copy_bytes(void* to, void* from, int64_t n) { __builtin_memcpy(to, from, n); }
static void ts_spoil_bytes(void* to, int64_t n) { __builtin_memset(to, 0xff, n); }"""


@dataclass(frozen=True, eq=False)
class Workload:
    """A kernel, and the values of its open sizes.

    Between two uses of the `weights` among its inputs, a model reads `footprint` bytes.
    """

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    sizes: Mapping[Var, int]
    weights: Sequence[Tensor] = ()
    footprint: int = 0

    def schedule(self, target: Target, choices: Choices) -> Schedule:
        return schedule_for(self.outputs, Machine(target.processor, choices))

    def sample(self) -> Arrays:
        inputs = _flat(self.inputs, self.sizes, "input")
        return random_inputs(
            [Parameter(x.name, x.dtype, concrete(x.shape, {})) for x in inputs], {}
        )


def _flat(tensors: Sequence[Tensor], sizes: Mapping[Var, int], role: str) -> list[Buffer]:
    """The parameters of a harness."""
    return [
        Buffer(f"{role}{at}", tensor.dtype, (math.prod(concrete(tensor.shape, sizes)),))
        for at, tensor in enumerate(tensors)
    ]


def build_candidate(packed: bytes, choices: Mapping[str, int], target: Target) -> bytes:
    """The library for a packed `Workload`. This is what an executor runs, perhaps far away."""
    workload: Workload = unpack(packed)
    schedule = workload.schedule(target, Choices(choices))
    kernel = lower(schedule, [*workload.inputs, *workload.outputs], "candidate")
    with scratch_folder() as folder:
        program = Program((_harness(workload, kernel),), (kernel,))
        write_timed(program, target, path := folder / "candidate.so")
        return path.read_bytes()


def _harness(workload: Workload, kernel: Kernel) -> Entry:
    """Runs `kernel` on aligned copies of its arguments. Weights get several copies, which take
    turns, so that each has left the caches as far as it would have in the model."""
    inputs = _flat(workload.inputs, workload.sizes, "input")
    outputs = _flat(workload.outputs, workload.sizes, "output")
    work = count_work(workload.inputs, workload.outputs, workload.sizes)
    by_operations = _MOST_OPERATIONS // max(work.operations, 1)
    by_bytes = _MOST_BYTES // max(sum(work.traffic.values()), 1)
    repeats = max(min(_MOST_REPEATS, by_operations, by_bytes), 1)
    weight_bytes = sum(work.traffic[weight] for weight in workload.weights)
    copies = max(min(workload.footprint // max(weight_bytes, 1), repeats), 1)

    turn, pools = Var("turn"), []
    before: list[Stmt] = []
    views: list[View] = []
    after: list[Stmt] = []
    for tensor, outer in zip(kernel.parameters, (*inputs, *outputs), strict=False):
        count = copies if any(tensor is weight for weight in workload.weights) else 1
        size, stride = as_index(outer.nbytes), -(-outer.nbytes // ALIGNMENT) * ALIGNMENT
        pools.append(pool := Buffer("pool", UINT8, (count * stride,)))
        views.append(
            View(Buffer("argument", outer.dtype, outer.shape), pool, turn % count * stride)
        )
        if outer in inputs:
            copy = _call("copy", Load(pool, (turn * stride,)), Load(outer, (ZERO,)), size)
            before.append(For(turn, as_index(count), copy))
        else:
            # An element that a candidate fails to write must not be right by chance.
            before.append(_call("spoil", Load(pool, (ZERO,)), size))
            after.append(_call("copy", Load(outer, (ZERO,)), Load(pool, (ZERO,)), size))
    sizes = [as_index(workload.sizes[x]) for x in kernel.parameters if isinstance(x, Var)]
    call = Invoke(kernel.name, (*(view.buffer for view in views), *sizes))
    body = block(*before, For(turn, as_index(repeats), block(*views, call)), *after)
    for pool in pools:
        body = Allocate(pool, body)
    return Entry("main", (*inputs, *outputs), tuple(outputs), body, tuple(map(Output, outputs)))


def _call(verb: str, *arguments: Expr) -> NativeCall:
    return NativeCall(f"ts_{verb}_bytes", arguments, _SOURCE)
