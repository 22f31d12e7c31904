"""What makes a function on tensors an operator: it can also be applied to a graph's values."""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from tensorsmith.common.errors import ArgumentTypeError, BoundsError, ShapeError, originating_in
from tensorsmith.compiler.ir.build import as_condition, as_index
from tensorsmith.compiler.ir.expr import FALSE, TRUE, Dim, Expr, Failure, Var
from tensorsmith.compiler.ir.simplify import simplify
from tensorsmith.compiler.ir.stmt import Check, fill, verbatim
from tensorsmith.compiler.lang.define import placeholder
from tensorsmith.compiler.lang.evaluate import evaluate
from tensorsmith.compiler.lang.operations import Tensor

_requirements: ContextVar[list[Check] | None] = ContextVar("requirements", default=None)


class Traced(ABC):
    """An operand that records the operators applied to it."""

    @abstractmethod
    def record(self, operator: Operator, arguments: dict[str, Any]) -> Any: ...


@dataclass(frozen=True, eq=False)
class Definition:
    """An operator's `results` in terms of `operands`. They are right where `checks` pass.

    `symbols` are the variables that its attributes mention.
    """

    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    checks: tuple[Check, ...]
    is_tuple: bool
    symbols: frozenset[Var]


class Operator:
    """On tensors it gives a tensor expression, on a graph's values a node, and on arrays an array.

    The parameters annotated with `Tensor` are its operands, and the others its attributes.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name = function.__name__
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._operand_names = {p.name for p in parameters if "Tensor" in str(p.annotation)}

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def bind(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The arguments of a call by name, defaults included."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.bind(*args, **kwargs)
        operands = [operand for _, operand in self.operands(arguments)]
        for operand in operands:
            if isinstance(operand, Traced):
                return operand.record(self, arguments)
        if any(isinstance(operand, Tensor) for operand in operands):
            return self.function(**arguments)
        with originating_in(self.name):
            definition = self.define(arguments)
            results = evaluate(
                definition.results, dict(zip(definition.operands, operands, strict=True))
            )
        return tuple(results) if definition.is_tuple else results[0]

    def operands(self, arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """The tensor-like arguments, in order, each with its parameter's name."""
        for name, argument in arguments.items():
            if name in self._operand_names:
                items = argument if isinstance(argument, list | tuple) else [argument]
                yield from ((name, item) for item in items if _is_tensor_like(item))

    def with_operands(
        self, arguments: Mapping[str, Any], operands: Sequence[Any]
    ) -> dict[str, Any]:
        """`arguments` with `operands` in place of the tensor-like ones."""
        supply = iter(operands)

        def swap(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return [swap(one) for one in item]
            return next(supply) if _is_tensor_like(item) else item

        return {k: swap(v) if k in self._operand_names else v for k, v in arguments.items()}

    def define(self, arguments: Mapping[str, Any]) -> Definition:
        """Apply the operator to placeholders shaped like the operands in `arguments`."""
        operands = tuple(
            placeholder(x.shape, x.dtype, name) for name, x in self.operands(arguments)
        )
        checks: list[Check] = []
        token = _requirements.set(checks)
        try:
            result = self.function(**self.with_operands(arguments, operands))
        except (AttributeError, TypeError):
            self._require_kinds(arguments)
            raise
        finally:
            _requirements.reset(token)
        is_tuple = not isinstance(result, Tensor)
        results = tuple(result) if is_tuple else (result,)
        symbols = frozenset(_symbols(list(arguments.values())))
        return Definition(operands, results, tuple(checks), is_tuple, symbols)

    def _require_kinds(self, arguments: Mapping[str, Any]) -> None:
        """Find the argument that made the function fail, if one is not what its annotation says."""
        for name, given in arguments.items():
            kind = str(self._signature.parameters[name].annotation)
            if given is None and kind.endswith("| None"):
                continue
            if kind.removesuffix(" | None") == "Tensor" and not _is_tensor_like(given):
                raise ArgumentTypeError(f"{name} must be a tensor or an array, got {given!r}")
            if kind.startswith("Sequence") and not isinstance(given, Sequence):
                raise ArgumentTypeError(f"{name} must be a list or a tuple, got {given!r}")

    def key(self, arguments: Mapping[str, Any]) -> Hashable:
        """A key that is equal for two calls only if they have the same definition."""
        types = tuple((name, x.dtype, x.shape) for name, x in self.operands(arguments))
        return (
            self,
            types,
            _frozen(list(self.with_operands(arguments, [...] * len(types)).values())),
        )


def operator(function: Callable[..., Any]) -> Operator:
    return Operator(function)


def _frozen(item: Any) -> Hashable:
    if isinstance(item, list | tuple):
        return tuple(map(_frozen, item))
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype.name, item.shape, item.tobytes()
    if isinstance(item, float | bool):
        # As keys, 1.0 and True would equal 1, and -0.0 would equal 0.0.
        return "number", repr(item)
    if is_dataclass(item) and not isinstance(item, Expr | type):
        return type(item), _frozen([getattr(item, field.name) for field in fields(item)])
    return item if isinstance(item, Hashable) else object()


def _symbols(item: Any) -> Iterator[Var]:
    if isinstance(item, Expr):
        yield from item.variables
    elif isinstance(item, list | tuple):
        for one in item:
            yield from _symbols(one)
    elif is_dataclass(item) and not _is_tensor_like(item):
        yield from _symbols([getattr(item, field.name) for field in fields(item)])


def _is_tensor_like(item: object) -> bool:
    return isinstance(item, Tensor | Traced | np.ndarray)


def require(
    condition: Expr | bool, message: str, *details: Dim, failure: Failure = "ShapeError"
) -> None:
    """Refuse the operator if `condition` is provably false, and check it at run time unless it is
    provably true. Each `{}` in `message` stands for one of `details`."""
    test = simplify(as_condition(condition))
    if test is FALSE:
        raise (BoundsError if failure == "IndexError" else ShapeError)(fill(message, details))
    if test is not TRUE and (checks := _requirements.get()) is not None:
        checks.append(Check(test, failure, message, tuple(map(as_index, details))))


def require_equal(found: Dim, wanted: Dim, what: str) -> None:
    require(found == wanted, verbatim(what) + ": got {}, expected {}", found, wanted)
