"""The prologue of an entry: it reads open sizes off the arguments and checks that they agree."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.common.errors import ArgumentError
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.build import all_of, as_index, cast
from tensorsmith.compiler.ir.dtype import INDEX
from tensorsmith.compiler.ir.expr import Call, Compare, Expr, Var
from tensorsmith.compiler.ir.intrinsics import ARGUMENT_SIZE
from tensorsmith.compiler.ir.polynomial import Polynomial
from tensorsmith.compiler.ir.simplify import simplify
from tensorsmith.compiler.ir.stmt import Check, Let, Stmt, verbatim
from tensorsmith.compiler.ir.traverse import free_variables


def bind_sizes(
    parameters: Sequence[Buffer | Var], outputs: Sequence[Buffer], needed: Sequence[Var] = ()
) -> list[Stmt]:
    """Define the sizes in `needed` and in the parameters' shapes, from inputs wherever possible."""
    known = {parameter for parameter in parameters if isinstance(parameter, Var)}
    written = set(outputs)
    sizes = [
        (buffer, axis, size, Call(INDEX, ARGUMENT_SIZE, (as_index(at), as_index(axis))))
        for at, buffer in enumerate(parameters)
        if isinstance(buffer, Buffer)
        for axis, size in enumerate(buffer.shape)
        if isinstance(size, Expr)
    ]
    lets: list[Stmt] = []
    sources: set[Expr] = set()
    by_preference = sorted(sizes, key=lambda s: (s[0] in written, not isinstance(s[2], Var)))
    while found := next(
        filter(None, (_solve(s, given, known) for *_, s, given in by_preference)), None
    ):
        let, given = found
        lets.append(let)
        known.add(let.var)
        sources.update([given] if let.value is given else [])
    for var in free_variables([*needed, *(size for _, _, size, _ in sizes)]):
        if var not in known:
            raise ArgumentError(
                f"no argument's shape gives the value of {var.name}",
                hint="list it among the arguments",
            )
    checks: list[Stmt] = []
    for buffer, axis, size, given in sizes:
        if buffer not in written and given not in sources:
            name, formula = verbatim(repr(buffer.name)), verbatim(str(size))
            message = f"input {name} has size {{}} along axis {axis}, expected {formula} = {{}}"
            signs = [
                Compare("<=", v.start, v) for v in free_variables([size]) if v.start is not None
            ]
            checks.append(
                Check(all_of(given == size, *signs), "ShapeError", message, (given, size))
            )
    return lets + checks


def _solve(size: Expr, given: Expr, known: set[Var]) -> tuple[Let, Expr] | None:
    """The one unknown variable of `size == given`, if `size` is linear in it."""
    unknown = [var for var in size.variables if var not in known]
    if len(unknown) != 1:
        return None
    (var,) = unknown
    slope, rest = Polynomial.of(size).linear_in(as_index(var))
    if not slope.constant or var in rest.to_expr().variables:
        return None
    return Let(var, cast(var.dtype, simplify((given - rest.to_expr()) // slope.constant))), given
