"""Counts the arithmetic and the memory traffic that a tensor expression stands for."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.expr import Binary, Call, Dim, Expr, Reduce, Select, Var
from tensorsmith.compiler.ir.sizes import estimate, normal
from tensorsmith.compiler.ir.traverse import substitute
from tensorsmith.compiler.lang.operations import ComputeOp, Tensor, operations


@dataclass(frozen=True)
class Work:
    """`traffic` has the bytes of each argument that are read or written at least once."""

    operations: int
    traffic: Mapping[Tensor, int]


def concrete(shape: Iterable[Dim], sizes: Mapping[Var, int]) -> tuple[int, ...]:
    values = {var: as_index(size) for var, size in sizes.items()}
    return tuple(estimate(normal(substitute(as_index(size), values))) for size in shape)


def count_work(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Mapping[Var, int]
) -> Work:
    """Only elements that are needed count, so a lookup is not charged for its whole table.

    The arithmetic in explicit loops is not counted.
    """

    def volume(shape: Iterable[Dim]) -> int:
        return math.prod(concrete(shape, sizes))

    reads: Counter[Buffer] = Counter({tensor: volume(tensor.shape) for tensor in outputs})

    def needed(tensor: Tensor) -> int:
        return min(reads[tensor], volume(tensor.shape))

    total = 0
    for op in reversed(operations(outputs)):
        if isinstance(op, ComputeOp):
            steps = max(map(needed, op.outputs)) * volume(axis.extent for axis in op.reduce_axis)
            known: dict[Expr, frozenset[Expr]] = {}
            total += steps * len(frozenset().union(*(_arithmetic(x, known) for x in op.body)))
            for load in op.loads:
                reads[load.buffer] += steps
        else:
            reads.update({tensor: volume(tensor.shape) for tensor in op.input_tensors})
    return Work(total, {x: needed(x) * x.dtype.size for x in (*inputs, *outputs)})


def _arithmetic(expr: Expr, known: dict[Expr, frozenset[Expr]]) -> frozenset[Expr]:
    """The operations on data in one evaluation of `expr`. A choice counts its costlier side."""
    if expr not in known:
        parts = [_arithmetic(child, known) for child in expr.children if child.reads_memory]
        if isinstance(expr, Select) and not expr.condition.reads_memory:
            parts = sorted(parts, key=len)[-1:]
        counts = isinstance(expr, Binary | Call | Reduce) and expr.dtype.kind != "index"
        known[expr] = frozenset([expr] if counts else []).union(*parts)
    return known[expr]
