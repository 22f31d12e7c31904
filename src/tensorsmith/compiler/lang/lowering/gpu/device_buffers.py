"""Finds a place for each buffer that a launch allocates."""

from __future__ import annotations

from collections.abc import Set

from tensorsmith.common.errors import ScheduleError, UnsupportedError
from tensorsmith.compiler.ir.bounds import span_of
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.build import as_index, maximum
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.sizes import format_shape, product, ravel
from tensorsmith.compiler.ir.stmt import Allocate, For, Let, Stmt, View, block
from tensorsmith.compiler.ir.traverse import map_bodies, swap_buffers, walk_stmt
from tensorsmith.compiler.lang.lowering.gpu.thread_work import Grid

# A thread's stack is small, and drivers fail in many ways when it overflows.
_LARGEST_ON_STACK = 4 << 10


class Memory:
    """`shared` are the block's arrays. `pools` are global, with a slice for each thread."""

    def __init__(self, body: Stmt, grid: Grid, simplify: Simplifier) -> None:
        self.shared: list[Buffer] = []
        self.pools: list[Buffer] = []
        self._grid = grid
        self._simplify = simplify
        self._inner = {stmt.var for stmt in walk_stmt(body) if isinstance(stmt, For | Let)}

    def place(self, stmt: Stmt, live: Set[Buffer] = frozenset()) -> Stmt:
        match stmt:
            case Allocate(buffer, body) if buffer.scope == "shared":
                array = self._array(buffer, live)
                return self.place(swap_buffers(body, {buffer: array}), live | {array})
            case Allocate(buffer, body) if not _fits_the_stack(buffer):
                return block(self._slice(buffer), self.place(body, live))
        return map_bodies(stmt, lambda body: self.place(body, live))

    def _array(self, buffer: Buffer, live: Set[Buffer]) -> Buffer:
        """A barrier precedes the first write to each buffer, so one that is done can be reused."""
        if not isinstance(buffer.elements, int):
            raise ScheduleError(
                f"shared memory has a constant size, but {buffer.name} needs "
                f"{format_shape(buffer.shape)} elements",
                hint="compute it inside a loop that is split by a constant",
            )
        wanted = buffer.dtype, buffer.elements
        free = (a for a in self.shared if a not in live and (a.dtype, a.elements) == wanted)
        if (array := next(free, None)) is None:
            self.shared.append(array := buffer)
        return array

    def _slice(self, buffer: Buffer) -> View:
        size = as_index(product(self._bound(n, buffer) for n in buffer.shape))
        counts = [self._grid.sizes[tag] for tag in self._grid.indices]
        shape = tuple(map(self._simplify.size, (*counts, size)))
        self.pools.append(pool := Buffer(f"{buffer.name}.pool", buffer.dtype, shape))
        thread = ravel(list(self._grid.indices.values()), counts)
        return View(buffer, pool, thread * size * buffer.dtype.size)

    def _bound(self, size: Dim, buffer: Buffer) -> Expr:
        span = span_of(as_index(size), self._inner, self._simplify)
        if span is None:
            raise UnsupportedError(
                f"a GPU's thread cannot allocate {buffer.name}, whose size depends on data"
            )
        return maximum(span.last, 0)


def _fits_the_stack(buffer: Buffer) -> bool:
    return isinstance(buffer.nbytes, int) and buffer.nbytes <= _LARGEST_ON_STACK
