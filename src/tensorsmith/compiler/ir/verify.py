"""The invariants of loop IR. A failure here is a compiler bug, caught before it becomes C."""

from __future__ import annotations

from tensorsmith.common.errors import InternalError
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.dtype import BOOL, INDEX
from tensorsmith.compiler.ir.expr import Binary, Compare, Expr, Load, Reduce, Select, Var
from tensorsmith.compiler.ir.program import Entry, Function
from tensorsmith.compiler.ir.stmt import (
    Allocate,
    Block,
    Check,
    For,
    If,
    Let,
    Output,
    Reserve,
    Stmt,
    Store,
    View,
)
from tensorsmith.compiler.ir.traverse import bodies, named_buffers, operands, walk


def verify(function: Function, shared: tuple[object, ...] = ()) -> None:
    """Check scopes and types in `function`, which may also use the buffers in `shared`."""
    scope = {*function.parameters, *shared}
    body = function.body
    if isinstance(function, Entry):
        scope -= set(function.outputs)
        body = Block((*function.prologue, body))
    problem = _first_problem(body, scope, set())
    if problem:
        raise InternalError(f"invalid loops in {function.name}: {problem}")


def _first_problem(stmt: Stmt, scope: set[object], typed: set[Expr]) -> str | None:
    exprs = operands(stmt)
    uses: list[Buffer | Var] = [*named_buffers(stmt), *(v for e in exprs for v in e.variables)]
    for used in uses:
        if used not in scope:
            return f"{used.name} is used outside its scope"
    for expr in walk(*exprs, seen=typed):
        if not _well_typed(expr):
            return f"`{expr}` is ill-typed"
    match stmt:
        case Store(buffer, indices, value) if Load(buffer, indices).dtype != value.dtype:
            return f"{value.dtype} is stored to {buffer.name}, which holds {buffer.dtype}"
        case If(condition) | Check(condition) if condition.dtype is not BOOL:
            return f"the condition `{condition}` is {condition.dtype}"
        case Let(defined) | View(defined) | Reserve(defined) | Output(defined):
            scope.add(defined)
        case For(defined) | Allocate(defined):
            return _first_problem(stmt.body, scope | {defined}, typed)
        case Block(statements):
            inner = set(scope)
            return next(filter(None, (_first_problem(s, inner, typed) for s in statements)), None)
    return next(
        filter(None, (_first_problem(body, set(scope), typed) for body in bodies(stmt))), None
    )


def _well_typed(expr: Expr) -> bool:
    match expr:
        case Binary(_, left, right) | Compare(_, left, right):
            return left.dtype == right.dtype
        case Select(condition, then, otherwise):
            return condition.dtype.element is BOOL and then.dtype == otherwise.dtype
        case Load(buffer, indices):
            counted = len(indices) in (1, buffer.ndim)
            return counted and all(index.dtype.element is INDEX for index in indices)
    return not isinstance(expr, Reduce)
