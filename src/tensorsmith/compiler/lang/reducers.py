"""Reductions: sum, minimum, maximum, and those that users define."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError
from tensorsmith.compiler.ir.build import Operand, as_expr, cast, maximum, minimum, select
from tensorsmith.compiler.ir.expr import Axis, Expr, Reduce, Reducer, Var


@dataclass(frozen=True)
class CommReducer:
    """A reduction that can be applied to expressions: `reducer(value, axis=k)`."""

    combine: Callable[[Any, Any], Any]
    identity: Callable[..., Any]
    name: str
    is_builtin: bool = False

    @overload
    def __call__(self, expr: Operand, axis: Axis | Sequence[Axis], where: Any = ...) -> Expr: ...
    @overload
    def __call__(
        self, expr: Sequence[Operand], axis: Axis | Sequence[Axis], where: Any = ...
    ) -> tuple[Expr, ...]: ...
    def __call__(self, expr: Any, axis: Axis | Sequence[Axis], where: Any = None) -> Any:
        several = isinstance(expr, Sequence)
        values = map(as_expr, expr if several else [expr])
        sources = tuple(cast(value.dtype.stored, value) for value in values)
        reducer = self._for_types(sources, several=several)
        if where is not None:
            pairs = zip(sources, reducer.identities, strict=True)
            sources = tuple(select(where, source, identity) for source, identity in pairs)
        axes = _reduction_axes(axis)
        results = tuple(Reduce(reducer, sources, axes, at) for at in range(len(sources)))
        return results if several else results[0]

    def _for_types(self, sources: tuple[Expr, ...], *, several: bool) -> Reducer:
        types = [source.dtype for source in sources]
        left, right = (tuple(Var(side, dtype) for dtype in types) for side in "xy")

        def typed(values: Any) -> tuple[Expr, ...]:
            values = values if isinstance(values, Sequence) else [values]
            if len(values) != len(types):
                raise ArgumentError(f"{self.name} gives {len(values)} values for {len(types)}")
            return tuple(map(cast, types, values))

        results = self.combine(left, right) if several else self.combine(left[0], right[0])
        identities = typed(self.identity(*types))
        return Reducer(self.name, left, right, typed(results), identities, self.is_builtin)


def _reduction_axes(axis: Axis | Sequence[Axis]) -> tuple[Axis, ...]:
    axes = tuple(axis) if isinstance(axis, Sequence) else (axis,)
    for one in axes:
        if not (isinstance(one, Axis) and one.is_reduction):
            raise ArgumentTypeError(f"cannot reduce over `{one}`", hint="use te.reduce_axis")
    if len(set(axes)) < len(axes):
        raise ArgumentError("a reduction names the same axis twice")
    return axes


def comm_reducer(
    fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> CommReducer:
    """Define a reduction by an associative, commutative `fcombine(x, y)` and its identity,
    `fidentity(*dtypes)`. For several values at once, `x` and `y` are tuples."""
    return CommReducer(fcombine, fidentity, name)


sum_over = CommReducer(lambda x, y: x + y, lambda dtype: 0, "sum", is_builtin=True)
product_over = CommReducer(lambda x, y: x * y, lambda dtype: 1, "prod", is_builtin=True)
min_over = CommReducer(minimum, lambda dtype: dtype.limits[1], "min", is_builtin=True)
max_over = CommReducer(maximum, lambda dtype: dtype.limits[0], "max", is_builtin=True)
