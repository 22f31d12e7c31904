"""Interleaves virtual threads: their loop sinks to the statements that differ between them."""

from __future__ import annotations

from dataclasses import replace

from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.expr import Const, Load, Var
from tensorsmith.compiler.ir.stmt import Allocate, Block, For, If, Let, Stmt, Store
from tensorsmith.compiler.ir.traverse import (
    bodies,
    map_accesses,
    map_bodies,
    named_buffers,
    operands,
    rewrite_stmt,
    walk_stmt,
)


def interleave(root: Stmt) -> Stmt:
    """Accesses in `root` are flat."""

    def rule(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.thread == "vthread":
            loop = replace(stmt, thread=None)
            return _Sinker(loop).sink(loop.body) if isinstance(loop.extent, Const) else loop
        return stmt

    return rewrite_stmt(root, rule)


class _Sinker:
    def __init__(self, loop: For) -> None:
        self._loop = loop
        self._allocated = {s.buffer for s in walk_stmt(loop) if isinstance(s, Allocate)}
        self._varying: set[Var | Buffer] = {loop.var}
        known = 0
        while known < (known := len(self._varying)):
            self._spread(loop.body, controlled=False)

    def _varies(self, stmt: Stmt) -> bool:
        """Whether `stmt` itself, apart from its bodies, differs between the threads."""
        used = (*named_buffers(stmt), *(var for expr in operands(stmt) for var in expr.variables))
        return not self._varying.isdisjoint(used)

    def _spread(self, stmt: Stmt, *, controlled: bool) -> None:
        varies = controlled or self._varies(stmt)
        match stmt:
            case Let(var) if varies:
                self._varying.add(var)
            case Store(buffer) | Allocate(buffer) if varies and buffer in self._allocated:
                self._varying.add(buffer)
        for body in bodies(stmt):
            self._spread(body, controlled=varies)

    def sink(self, stmt: Stmt) -> Stmt:
        if not any(map(self._varies, walk_stmt(stmt))):
            return stmt
        match stmt:
            case _ if self._varies(stmt):
                pass
            case Allocate(buffer, body) if buffer in self._varying:
                return self._one_each(buffer, body)
            case Block(statements) if not any(isinstance(inner, Let) for inner in statements):
                return map_bodies(stmt, self.sink)
            case For(kind="serial" | "unrolled" | "parallel") | If() | Allocate():
                return map_bodies(stmt, self.sink)
        return replace(self._loop, body=stmt, kind="unrolled")

    def _one_each(self, buffer: Buffer, body: Stmt) -> Stmt:
        count, var = self._loop.extent, self._loop.var
        assert isinstance(count, Const)
        copies = replace(buffer, shape=(int(count.value), *buffer.shape))
        self._varying.add(copies)

        def own(load: Load) -> Load:
            if load.buffer is not buffer:
                return load
            return Load(copies, (var * buffer.elements + load.indices[0],))

        return Allocate(copies, self.sink(map_accesses(body, own)))
