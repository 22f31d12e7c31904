"""Splits a kernel into launches, and the part that the host runs between them.

A stage with bound loops is one launch. Of explicit loops, a parallel one is spread over threads,
and the rest is left to a single thread.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from itertools import groupby

from tensorsmith.common.target import Gpu
from tensorsmith.compiler.ir.build import as_index, maximum
from tensorsmith.compiler.ir.expr import ZERO, Var
from tensorsmith.compiler.ir.program import DeviceKernel, Kernel
from tensorsmith.compiler.ir.simplify import Simplifier, given_tensors
from tensorsmith.compiler.ir.simplify_loops import simplify_loops
from tensorsmith.compiler.ir.sizes import unravel
from tensorsmith.compiler.ir.stmt import (
    NOTHING,
    Allocate,
    Block,
    Check,
    For,
    HostCall,
    If,
    Let,
    Stmt,
    Together,
    block,
)
from tensorsmith.compiler.ir.traverse import (
    contains,
    map_bodies,
    operands,
    swap_buffers,
    walk_stmt,
)
from tensorsmith.compiler.ir.verify import verify
from tensorsmith.compiler.lang.lowering.gpu.device_kernels import launch
from tensorsmith.compiler.lang.lowering.passes import drop_prefetches, expand_powers, flatten

_THREADS = 64


def split_launches(kernel: Kernel, gpu: Gpu) -> tuple[Kernel, list[DeviceKernel]]:
    """The host's part of `kernel`, and the kernels that it launches. Raises if `gpu` cannot."""
    if kernel.not_for_gpus:
        raise copy(kernel.not_for_gpus)
    simplify = given_tensors(kernel.parameters)
    splitter = _Splitter(kernel.name, gpu, simplify)
    body = simplify_loops(expand_powers(flatten(drop_prefetches(kernel.body))), simplify)
    host = replace(kernel, body=splitter.sequence([body]))
    verify(host)
    return host, splitter.launched


class _Splitter:
    def __init__(self, name: str, gpu: Gpu, simplify: Simplifier) -> None:
        self._name = name
        self._gpu = gpu
        self._simplify = simplify
        self.launched: list[DeviceKernel] = []

    def sequence(self, statements: Sequence[Stmt]) -> Stmt:
        """Neighbours that one thread can do share a launch. What reads memory and leads to
        parallel work is the host's, which waits for the value."""
        if len(statements) == 1 and isinstance(statements[0], Block):
            statements = statements[0].statements
        last = max((at for at, stmt in enumerate(statements) if _needs_host(stmt)), default=-1)
        while last + 1 < len(statements) and _is_on_sizes(statements[last + 1]):
            last += 1
        results: list[Stmt] = []
        for is_hosted, group in groupby(statements[: last + 1], _is_hosted):
            run = list(group)
            results += map(self._on_host, run) if is_hosted else [self._serial(*run)]
        return block(*results, self._serial(*statements[last + 1 :]))

    def _on_host(self, stmt: Stmt) -> Stmt:
        match stmt:
            case Together():
                return self._launch(stmt)
            case For(kind="parallel") if not contains(stmt, HostCall):
                return self._launch(_on_threads(stmt, self._simplify))
            case For():
                stmt = replace(stmt, kind="serial")
            case Allocate(buffer, body) if buffer.scope != "global":
                kept = replace(buffer, scope="global")
                stmt = Allocate(kept, swap_buffers(body, {buffer: kept}))
            case Block():
                return self.sequence([stmt])
        return map_bodies(stmt, lambda body: self.sequence([body]))

    def _serial(self, *statements: Stmt) -> Stmt:
        body = block(*statements)
        return NOTHING if body is NOTHING else self._launch(body)

    def _launch(self, body: Stmt) -> Stmt:
        name = f"{self._name}.{len(self.launched)}"
        call, kernel = launch(name, body, self._gpu, self._simplify)
        self.launched.append(kernel)
        return call


def _needs_host(root: Stmt) -> bool:
    return any(
        isinstance(stmt, Together | HostCall) or (isinstance(stmt, For) and stmt.kind == "parallel")
        for stmt in walk_stmt(root)
    )


def _is_hosted(stmt: Stmt) -> bool:
    return isinstance(stmt, Let | Check) or _needs_host(stmt)


def _is_on_sizes(stmt: Stmt) -> bool:
    return isinstance(stmt, Let | Check) and not any(e.reads_memory for e in operands(stmt))


def _on_threads(outermost: For, simplify: Simplifier) -> Stmt:
    """One thread for each iteration of `outermost`, and of the independent loops right inside."""
    loops = [outermost]
    while isinstance(inner := loops[-1].body, For) and inner.kind in ("parallel", "vectorized"):
        if not inner.extent.variables.isdisjoint(loop.var for loop in loops):
            break
        loops.append(inner)
    extents = [simplify(maximum(loop.extent, 0)) for loop in loops]
    total = simplify(math.prod(extents, start=as_index(1)))
    count, width = simplify((total + (_THREADS - 1)) // _THREADS), as_index(_THREADS)
    outer, lane = Var("block", start=ZERO, stop=count), Var("thread", start=ZERO, stop=width)
    position = outer * _THREADS + lane
    lets = map(Let, (loop.var for loop in loops), unravel(position, extents))
    body = If(position < total, block(*lets, loops[-1].body))
    return For(outer, count, For(lane, width, body, thread="threadIdx.x"), thread="blockIdx.x")
