"""The functions that define tensors: what to compute, with no word of how."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, overload

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, ShapeError
from tensorsmith.compiler.ir.build import Operand, as_expr, as_index, cast
from tensorsmith.compiler.ir.dtype import INDEX, as_dtype
from tensorsmith.compiler.ir.expr import Axis, Dim, Expr, Reduce, Var
from tensorsmith.compiler.ir.sizes import Shape, larger, normal
from tensorsmith.compiler.ir.traverse import free_variables, walk
from tensorsmith.compiler.lang.operations import ComputeOp, Operation, Tensor
from tensorsmith.compiler.lang.safety import refuse_static_overruns


def var(name: str = "n", dtype: Any = None) -> Var:
    """A size that is known only at run time or, given a `dtype`, any scalar argument."""
    return Var(name, INDEX if dtype is None else as_dtype(dtype))


def as_shape(shape: Any) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    result = tuple(normal(size if type(size) is int else as_index(size)) for size in sizes)
    for size in result:
        if isinstance(size, int) and size < 0:
            raise ShapeError(f"a size cannot be negative, got {size}")
        if isinstance(size, Expr) and size.reads_memory:
            raise ShapeError(f"the size `{size}` depends on the contents of a tensor")
    return result


def new_axis(name: str, extent: Dim, start: Dim = 0, *, is_reduction: bool = False) -> Axis:
    first, stop = as_index(start), as_index(normal(start + extent))
    return Axis(name, INDEX, first, stop, extent=extent, is_reduction=is_reduction)


def placeholder(shape: Any, dtype: Any = "float32", name: str = "placeholder") -> Tensor:
    """A tensor that the caller will supply."""
    return Operation(name).define([(as_dtype(dtype).stored, as_shape(shape))])[0]


def reduce_axis(dom: Any, name: str = "k") -> Axis:
    """An axis to reduce over. `dom` is `(start, stop)`, or just the extent."""
    start, stop = dom if isinstance(dom, Sequence) else (0, dom)
    start, stop = as_index(start), as_index(stop)
    if start.reads_memory or stop.reads_memory:
        raise ShapeError(
            f"the range of the axis {name} depends on the contents of a tensor",
            hint="reduce over the largest range with `where=`",
        )
    return new_axis(name, larger(stop - start, 0), normal(start), is_reduction=True)


@overload
def compute(shape: Any, fcompute: Callable[..., Operand], name: str = ...) -> Tensor: ...
@overload
def compute(
    shape: Any, fcompute: Callable[..., Sequence[Operand]], name: str = ...
) -> tuple[Tensor, ...]: ...
def compute(shape: Any, fcompute: Callable[..., Any], name: str = "compute") -> Any:
    """The tensor whose element at `indices` is `fcompute(*indices)`.

    If `fcompute` returns several values, the result is a tuple of tensors.
    """
    if not callable(fcompute):
        raise ArgumentTypeError(f"{name} needs a function of its indices, got {fcompute!r}")
    sizes = as_shape(shape)
    axes = tuple(map(new_axis, _axis_names(fcompute, len(sizes), name), sizes))
    result = fcompute(*axes)
    several = isinstance(result, Sequence)
    op = compute_op(name, axes, result if several else [result])
    return op.outputs if several else op.outputs[0]


def compute_op(name: str, axes: tuple[Axis, ...], values: Sequence[Any]) -> ComputeOp:
    if any(isinstance(value, Tensor) for value in values):
        raise ArgumentTypeError(f"the body of {name} is a whole tensor", hint="index it")
    body = tuple(cast(expr.dtype.stored, expr) for expr in map(as_expr, values))
    _check_body(name, axes, body)
    op = ComputeOp(name, axes, body)
    op.define([(value.dtype, tuple(axis.extent for axis in axes)) for value in body])
    refuse_static_overruns(op)
    return op


def _axis_names(function: Callable[..., Any], rank: int, name: str) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    if len(named) > rank or (len(named) < rank and not variadic):
        raise ShapeError(f"{name} has {rank} axes, but its function takes {len(named)} indices")
    return named + [f"i{at}" for at in range(len(named), rank)]


def _check_body(name: str, axes: tuple[Axis, ...], body: tuple[Expr, ...]) -> None:
    if not body:
        raise ArgumentError(f"the function of {name} returns no value")
    first = body[0]
    inside = first.sources if isinstance(first, Reduce) else body
    if isinstance(first, Reduce):
        whole = [Reduce(first.reducer, inside, first.axes, at) for at in range(len(inside))]
        if len(body) != len(whole) or any(a is not b for a, b in zip(body, whole, strict=True)):
            raise ArgumentError(f"{name} must return all the values of one reduction, in order")
    if any(isinstance(expr, Reduce) for expr in walk(*inside)):
        raise ArgumentError(
            f"in {name}, a reduction is part of a larger expression",
            hint="give the reduction a te.compute of its own and use that tensor",
        )
    own = set(axes)
    for variable in free_variables(body):
        if isinstance(variable, Axis) and variable not in own:
            problem = "does not reduce over it" if variable.is_reduction else "it is not its own"
            raise ArgumentError(f"{name} uses the axis {variable.name}, but {problem}")
