"""Sizes: ints where they are known, index expressions in normal form where they are not."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from tensorsmith.compiler.ir.build import as_index, maximum, minimum
from tensorsmith.compiler.ir.expr import TRUE, ZERO, Const, Dim, Expr, Var
from tensorsmith.compiler.ir.simplify import simplify
from tensorsmith.compiler.ir.traverse import substitute

Shape: TypeAlias = tuple[Dim, ...]


def size_variable(name: str) -> Var:
    """A size that is known only at run time."""
    return Var(name, start=ZERO)


def normal(size: Dim) -> Dim:
    if type(size) is int:
        return size
    result = simplify(as_index(size))
    return int(result.value) if isinstance(result, Const) else result


def product(sizes: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for size in sizes:
        result = result * size
    return normal(result)


def ceil_divide(size: Dim, divisor: Dim) -> Dim:
    return normal((size + divisor - 1) // divisor)


def round_up(size: Dim, multiple: int) -> Dim:
    return normal(ceil_divide(size, multiple) * multiple)


def smaller(a: Dim, b: Dim) -> Dim:
    return min(a, b) if type(a) is type(b) is int else normal(minimum(a, b))


def larger(a: Dim, b: Dim) -> Dim:
    return max(a, b) if type(a) is type(b) is int else normal(maximum(a, b))


def same_size(a: Dim, b: Dim) -> bool:
    """Whether `a` and `b` are provably equal."""
    return a is b or _proved(a == b)


def different_size(a: Dim, b: Dim) -> bool:
    """Whether `a` and `b` are provably different."""
    return _proved(a != b)


def _proved(claim: Expr | bool) -> bool:
    return claim if isinstance(claim, bool) else simplify(claim) is TRUE


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def static_shape(shape: Sequence[Dim]) -> tuple[int, ...] | None:
    known = tuple(size for size in shape if isinstance(size, int))
    return known if len(known) == len(shape) else None


def estimate(size: Dim, unknown: int = 64) -> int:
    """A number for heuristics to use in place of `size`."""
    if isinstance(size, int):
        return size
    guess = normal(substitute(size, dict.fromkeys(size.variables, as_index(unknown))))
    return max(guess, 1) if isinstance(guess, int) else unknown


def ravel(indices: Sequence[Dim], shape: Sequence[Dim]) -> Expr:
    """The row-major position of `indices` in `shape`."""
    position: Expr = ZERO
    for at, (index, size) in enumerate(zip(indices, shape, strict=True)):
        position = position * size + index if at else as_index(index)
    return position


def unravel(position: Dim, shape: Sequence[Dim]) -> tuple[Expr, ...]:
    """The indices of the row-major `position` in `shape`."""
    if len(shape) > 1 and isinstance(shape[0], int) and shape[0] == 1:
        return (ZERO, *unravel(position, shape[1:]))
    rest = as_index(position)
    indices: list[Expr] = []
    for size in reversed(shape[1:]):
        indices.append(rest % size)
        rest = rest // size
    return (rest, *reversed(indices)) if shape else ()


def format_shape(shape: Iterable[object]) -> str:
    sizes = list(map(str, shape))
    return f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"
