"""Simplification of loop nests, under the conditions that guard each statement."""

from __future__ import annotations

from dataclasses import replace

from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.expr import Const, Expr
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.stmt import (
    NOTHING,
    Allocate,
    Block,
    Check,
    For,
    If,
    Stmt,
    Store,
    block,
)
from tensorsmith.compiler.ir.traverse import (
    map_bodies,
    map_operands,
    swap_buffers,
)

# Unrolling a longer loop costs compile time and instruction cache and gains nothing.
_LONGEST_UNROLLED = 256


def simplify_loops(stmt: Stmt, simplify: Simplifier, *, unroll: bool = False) -> Stmt:
    """Simplify every expression, and drop the branches and loops that cannot run.

    With `unroll`, the unrolled loops of constant extent are written out, and each copy folded.
    """
    if isinstance(stmt, Store):
        return map_operands(stmt, simplify)

    def inside(body: Stmt, where: Simplifier = simplify) -> Stmt:
        return simplify_loops(body, where, unroll=unroll)

    match stmt := map_operands(stmt, simplify):
        case For(var, Const(int(count)), body, kind) if count <= (
            _LONGEST_UNROLLED if unroll and kind == "unrolled" else 1
        ):
            return block(
                *(inside(body, simplify.binding(var, as_index(at))) for at in range(count))
            )
        case For(_, extent, body):
            dead = simplify.proves(extent <= 0)
            body = NOTHING if dead else inside(body, simplify.assuming(extent > 0))
            return NOTHING if body is NOTHING else replace(stmt, body=body)
        case If(Const(holds), then, otherwise):
            return inside(then if holds else otherwise)
        case If(condition, then, otherwise):
            then, otherwise = map(inside, (then, otherwise), simplify.branches(condition))
            return NOTHING if then is otherwise is NOTHING else If(condition, then, otherwise)
        case Check(Const(True)):
            return NOTHING
        case Allocate(buffer, body):
            shape = tuple(map(simplify.size, buffer.shape))
            if any(
                isinstance(old, Expr) and old is not new
                for old, new in zip(buffer.shape, shape, strict=True)
            ):
                resized = replace(buffer, shape=shape)
                stmt = Allocate(resized, swap_buffers(body, {buffer: resized}))
        case Block(statements):
            results = []
            for statement in statements:
                results.append(result := inside(statement, simplify))
                if isinstance(result, Check):
                    simplify = simplify.assuming(result.condition)
            return block(*results)
    return map_bodies(stmt, inside)
