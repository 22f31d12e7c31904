"""Evaluates tensor expressions with NumPy. Constant folding uses it, and tests compare with it."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler.ir import semantics
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.expr import (
    Axis,
    Binary,
    Call,
    Cast,
    Checked,
    Compare,
    Const,
    Dim,
    Expr,
    Load,
    Reduce,
    Select,
    Var,
)
from tensorsmith.compiler.ir.simplify import Simplifier, simplify
from tensorsmith.compiler.ir.sizes import ravel, static_shape
from tensorsmith.compiler.ir.stmt import fill
from tensorsmith.compiler.lang.interpret import FAILURES, Array, interpret
from tensorsmith.compiler.lang.operations import ComputeOp, LoopOp, Operation, Tensor, operations
from tensorsmith.compiler.lang.safety import Protector
from tensorsmith.compiler.lang.sums import RUN, widened
from tensorsmith.compiler.lang.transform import rectangular

_UFUNCS = {"+": np.add, "*": np.multiply, "min": np.minimum, "max": np.maximum}


def evaluate(outputs: Sequence[Tensor], inputs: Mapping[Tensor, Array]) -> list[Array]:
    """The values of `outputs`, given those of their placeholders. All sizes must be constant."""
    arrays: dict[Buffer, Array] = {t: np.asarray(array, order="C") for t, array in inputs.items()}
    for op in operations(outputs):
        if isinstance(op, ComputeOp):
            arrays.update(zip(op.outputs, _compute(op, arrays), strict=True))
        elif isinstance(op, LoopOp):
            arrays.update({t: np.zeros(_known(op, t.shape), t.dtype.numpy) for t in op.outputs})
            interpret(op.body, dict[Buffer | Var, Array](arrays.items()))
        elif not all(tensor in arrays for tensor in op.outputs):
            raise UnsupportedError(f"{op.name} has no value and no expression to evaluate")
    return [arrays[tensor] for tensor in outputs]


def _known(op: Operation, sizes: Sequence[Dim]) -> tuple[int, ...]:
    if (known := static_shape(sizes)) is None:
        raise UnsupportedError(f"{op.name} has sizes that are not known yet")
    return known


def _compute(op: ComputeOp, arrays: Mapping[Buffer, Array]) -> list[Array]:
    body = rectangular(tuple(map(widened, op.body)), op.axis)
    axes = (*op.axis, *(body[0].axes if isinstance(body[0], Reduce) else ()))
    extents = _known(op, [axis.extent for axis in axes])
    shape = extents[: len(op.axis)]
    if 0 in shape:
        return [np.empty(shape, tensor.dtype.numpy) for tensor in op.outputs]
    grid = _Grid(dict(zip(axes, extents, strict=True)), arrays)
    body = tuple(map(Protector(Simplifier()), body))
    with np.errstate(all="ignore"):
        results = (
            grid.reduce(body[0]) if isinstance(body[0], Reduce) else list(map(grid.value, body))
        )
    return [
        np.asarray(np.broadcast_to(result, shape), tensor.dtype.numpy, order="C")
        for result, tensor in zip(results, op.outputs, strict=True)
    ]


@dataclass
class _Grid:
    """Evaluates expressions at all points at once. Arrays have one dimension per axis, of size 1
    where they do not depend on it. `live` marks the points that the conditions above select."""

    extents: Mapping[Axis, int]
    arrays: Mapping[Buffer, Array]
    known: MutableMapping[Expr, Array] = field(default_factory=dict)
    live: Array | bool = True

    def _where(self, condition: Array) -> _Grid:
        return _Grid(self.extents, self.arrays, ChainMap({}, self.known), self.live & condition)

    def value(self, expr: Expr) -> Array:
        if expr not in self.known:
            self.known[expr] = self._evaluate(expr)
        return self.known[expr]

    def _evaluate(self, expr: Expr) -> Array:
        match expr:
            case Const(value, dtype):
                return np.full([1] * len(self.extents), value, dtype.numpy)
            case Axis():
                shape = [n if axis is expr else 1 for axis, n in self.extents.items()]
                return np.arange(self.extents[expr], dtype=np.int64).reshape(shape)
            case Load():
                return self._load(expr)
            case Select(condition, then, otherwise):
                test = self.value(condition)
                return np.where(
                    test, self._where(test).value(then), self._where(~test).value(otherwise)
                )
            case Checked(value, condition, failure, message, details):
                failed = self.live & ~self.value(condition)
                if failed.any():
                    wrong, *values = np.broadcast_arrays(failed, *map(self.value, details))
                    text = fill(message, (value[wrong][0] for value in values))
                    raise FAILURES[failure](text)
                return self.value(value)
            case Binary() | Compare() | Cast() | Call():
                operands = [self.value(child) for child in expr.children]
                return np.asarray(semantics.apply(expr, operands))
        raise UnsupportedError(f"`{expr}` has no value until run time")

    def _load(self, load: Load) -> Array:
        flat = self.arrays[load.buffer].reshape(-1)
        offset = simplify(ravel(load.indices, load.buffer.shape))
        terms = Simplifier().polynomial(offset).terms
        if all(
            not monomial or (len(monomial) == 1 and monomial[0] in self.extents)
            for monomial in terms
        ):
            # An affine read is a view, which spares weight packing an index per element.
            steps = [terms.get((axis,), 0) for axis in self.extents]
            shape = [n if step else 1 for step, n in zip(steps, self.extents.values(), strict=True)]
            start = terms.get((), 0)
            reach = [step * (n - 1) for step, n in zip(steps, shape, strict=True)]
            first, last = (start + sum(pick(r, 0) for r in reach) for pick in (min, max))
            if first >= 0 and last < flat.size:
                strides = [step * flat.itemsize for step in steps]
                return as_strided(flat[start:], shape, strides, writeable=False)
        positions = self.value(offset)
        # Checks have passed at the live points, so only dead ones are clipped.
        return np.asarray(
            (flat if flat.size else np.zeros(1, flat.dtype)).take(positions, mode="clip")
        )

    def reduce(self, reduction: Reduce) -> list[Array]:
        reducer, full = reduction.reducer, tuple(self.extents.values())
        rank = len(full) - len(reduction.axes)
        if 0 in full:
            return [self.value(identity).reshape(()) for identity in reducer.identities]
        # NumPy adds in turn along most axes, so a long sum would drift in float32.
        is_long = reduction.dtype.is_float and math.prod(full[rank:]) > RUN
        exact = np.float64 if is_long else reduction.dtype.numpy
        match reducer.results if reducer.is_builtin else (), reduction.sources:
            case [Binary("+")], [Binary("*", a, b)] if a.dtype in ("float32", "float64"):
                return [self._contract(np.asarray(self.value(a), exact), self.value(b), rank)]
            case [Binary(op)], [source] if op in _UFUNCS:
                value = self.value(source)
                value = np.broadcast_to(value, value.shape[:rank] + full[rank:])
                dtype = exact if op == "+" else value.dtype
                return [_UFUNCS[op].reduce(value, tuple(range(rank, len(full))), dtype)]
        sources = [np.broadcast_to(self.value(source), full) for source in reduction.sources]
        state = [self.value(identity) for identity in reducer.identities]
        for point in itertools.product(*map(range, full[rank:])):
            cell = (slice(None),) * rank + tuple(slice(at, at + 1) for at in point)
            step = [np.asarray(source[cell]) for source in sources]
            known = dict[Expr, Array](zip(reducer.left + reducer.right, state + step, strict=True))
            state = list(map(_Grid(self.extents, self.arrays, known).value, reducer.results))
        return [value.reshape(value.shape[:rank]) for value in state]

    def _contract(self, a: Array, b: Array, rank: int) -> Array:
        """The sum of `a * b` over the dimensions from `rank` on, without forming the products."""
        full = tuple(self.extents.values())
        a = np.broadcast_to(a, a.shape[:rank] + full[rank:])
        used = [[at for at, n in enumerate(x.shape) if n != 1] for x in (a, b)]
        kept = [at for at in range(rank) if at in used[0] or at in used[1]]
        # NumPy lays out the last operand's axes first, and another order would cost a copy.
        total: Array = np.einsum(b.squeeze(), used[1], a.squeeze(), used[0], kept, optimize=True)
        return np.expand_dims(total, [at for at in range(rank) if at not in kept])
