"""Turns the loops of one launch into what each of its threads does."""

from __future__ import annotations

from collections.abc import Set
from functools import reduce

from tensorsmith.errors import InternalError
from tensorsmith.ir.build import all_of, maximum, minimum
from tensorsmith.ir.expr import ONE, TRUE, ZERO, Expr, Var
from tensorsmith.ir.simplify import Simplifier
from tensorsmith.ir.stmt import Barrier, Block, Check, For, If, Let, Stmt, Store, Together
from tensorsmith.ir.traverse import bodies, captures, map_bodies, operands, walk_stmt

BLOCKS = tuple(f"blockIdx.{d}" for d in "xyz")
THREADS = tuple(f"threadIdx.{d}" for d in "xyz")
# CUDA's limit along y and z. Blocks go through a longer loop in rounds.
_MOST_BLOCKS = 65535
_MOST_BLOCKS_ALONG_X = 2**31 - 1


class Grid:
    """`sizes` has the number of blocks or threads along each index: that of its longest loop."""

    def __init__(self, body: Stmt, simplify: Simplifier) -> None:
        self._simplify = simplify
        loops = [stmt for stmt in walk_stmt(body) if isinstance(stmt, For)]
        self.sizes: dict[str, Expr] = {}
        for tag in (*BLOCKS, *THREADS):
            extents = [loop.extent for loop in loops if loop.thread == tag]
            size = maximum(reduce(maximum, extents), 0) if extents else ONE
            self.sizes[tag] = simplify(minimum(size, _MOST_BLOCKS) if tag in BLOCKS[1:] else size)
        self.indices = {
            tag: Var(tag.replace("Idx", ""), start=ZERO, stop=size)
            for tag, size in self.sizes.items()
            if any(loop.thread == tag for loop in loops)
        }

    @property
    def check(self) -> Check:
        count = self.sizes["blockIdx.x"]
        message = f"a launch has {{}} blocks along x, and a GPU takes {_MOST_BLOCKS_ALONG_X}"
        return Check(self._simplify(count <= _MOST_BLOCKS_ALONG_X), "ValueError", message, (count,))

    def one_thread(self, stmt: Stmt, bound: Set[Var] = frozenset(), busy: Expr = TRUE) -> Stmt:
        """The loops around `stmt` are `bound` to these indices, and have work where `busy`."""
        inside = list(walk_stmt(stmt))
        if not any(isinstance(inner, Barrier | Together) for inner in inside):
            if busy is not TRUE:
                return If(busy, self.one_thread(stmt, bound))
            if not any(isinstance(s, For) and s.thread for s in inside) and _only_publishes(stmt):
                return self._on_first_thread(stmt, bound)
        match stmt:
            case Together(body):
                return self.one_thread(body)
            case For(var, extent, body, thread=str(tag)) if tag in THREADS:
                index = self.indices[tag]
                busy = all_of(busy, self._simplify(index < extent))
                return _defining(var, index, self.one_thread(body, bound | {index}, busy))
            case For(body=body, thread=str(tag)):
                return self._on_blocks(stmt, self.indices[tag], self.one_thread(body, bound, busy))
        return map_bodies(stmt, lambda body: self.one_thread(body, bound, busy))

    def _on_first_thread(self, stmt: Stmt, bound: Set[Var]) -> Stmt:
        """Threads along an index that no loop is bound to would all write the same elements."""
        spare = [i for tag, i in self.indices.items() if tag in THREADS and i not in bound]
        return If(all_of(*(index == 0 for index in spare)), stmt) if spare else stmt

    def _on_blocks(self, loop: For, index: Var, body: Stmt) -> Stmt:
        def where(value: Expr) -> Stmt:
            test, inside = self._simplify(value < loop.extent), _defining(loop.var, value, body)
            return inside if test is TRUE or loop.extent is index.stop else If(test, inside)

        if loop.thread == "blockIdx.x" or self._simplify.proves(loop.extent <= _MOST_BLOCKS):
            return where(index)
        count = self._simplify((loop.extent + (_MOST_BLOCKS - 1)) // _MOST_BLOCKS)
        step = Var("round", start=ZERO, stop=count)
        return For(step, count, where(step * _MOST_BLOCKS + index))


def _defining(var: Var, value: Expr, body: Stmt) -> Stmt:
    inside = body.statements if isinstance(body, Block) else (body,)
    return Block((Let(var, value), *inside))


def _only_publishes(stmt: Stmt) -> bool:
    """Whether `stmt` writes memory that other threads see, and none that its thread keeps."""
    outside = set(captures(stmt)[0])
    stores = (s for s in walk_stmt(stmt) if isinstance(s, Store) and s.buffer in outside)
    return {store.buffer.scope == "local" for store in stores} == {False}


def verify_barriers(stmt: Stmt, varying: Set[Var] = frozenset()) -> None:
    """A barrier that only some threads reach would hang a GPU."""
    if any(isinstance(inner, Barrier) for inner in walk_stmt(stmt)):
        exprs = operands(stmt) if isinstance(stmt, For | If) else []
        if any(e.reads_memory or not e.variables.isdisjoint(varying) for e in exprs):
            raise InternalError(f"threads disagree on `{exprs[0]}`, which leads to a barrier")
        if isinstance(stmt, For) and stmt.thread in THREADS:
            varying = varying | {stmt.var}
        for body in bodies(stmt):
            verify_barriers(body, varying)
