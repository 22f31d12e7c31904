"""Graphs: values, and the nodes that apply operators to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.errors import ArgumentError, ArgumentTypeError, originating_in
from tensorsmith.ir.dtype import DType, as_dtype
from tensorsmith.ir.expr import Dim, Var
from tensorsmith.ir.sizes import Shape, size_variable
from tensorsmith.lang.define import as_shape
from tensorsmith.ops import pointwise, products
from tensorsmith.ops.operator import Definition, Operator, Traced


@dataclass(eq=False, repr=False)
class Value(Traced):
    """A tensor in a graph: an input, a constant (with `data`) or a node's result (with `producer`)."""

    graph: Graph
    name: str
    dtype: DType
    shape: Shape
    data: NDArray[Any] | None = None
    producer: Node | None = None

    __array_ufunc__ = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Value({self.name}: {self.dtype}{list(self.shape)})"

    def record(self, operator: Operator, arguments: dict[str, Any]) -> Any:
        return self.graph.apply(operator, arguments)

    def __neg__(self) -> Any:
        return pointwise.negative(self)

    def __add__(self, other: Any) -> Any:
        return pointwise.add(self, other)

    def __radd__(self, other: Any) -> Any:
        return pointwise.add(other, self)

    def __sub__(self, other: Any) -> Any:
        return pointwise.subtract(self, other)

    def __rsub__(self, other: Any) -> Any:
        return pointwise.subtract(other, self)

    def __mul__(self, other: Any) -> Any:
        return pointwise.multiply(self, other)

    def __rmul__(self, other: Any) -> Any:
        return pointwise.multiply(other, self)

    def __truediv__(self, other: Any) -> Any:
        return pointwise.divide(self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return pointwise.divide(other, self)

    def __matmul__(self, other: Any) -> Any:
        return products.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return products.matmul(other, self)


@dataclass(eq=False, repr=False)
class Node:
    """One use of an operator. `inputs` match the operands of `definition`, and `outputs` its results.

    `label` is the name of the layer that it came from. Control flow owns `subgraphs`.
    """

    operator: Operator
    arguments: dict[str, Any]
    definition: Definition
    inputs: tuple[Value, ...]
    label: str
    subgraphs: tuple[Graph, ...] = ()
    outputs: tuple[Value, ...] = field(default=(), init=False)

    @property
    def origin(self) -> str:
        return f"{self.operator.name} {self.label!r}" if self.label else self.operator.name


class Graph:
    """A model, built by applying `ts.ops` to its inputs. NumPy arrays among operands are weights."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.outputs: dict[str, Value] = {}
        self.nodes: list[Node] = []
        self.metadata: dict[str, str] = {}
        self._sizes: dict[str, Var] = {}
        self._label = ""

    def input(self, name: str, shape: Sequence[Dim | str | None], dtype: Any = "float32") -> Value:
        """Add an input. A size may be a name, which stands for one size throughout, or None."""
        _require_name(name, [value.name for value in self.inputs], "input")
        sizes = (
            size_variable(f"{name}.{at}") if size is None else self._size(size)
            for at, size in enumerate(shape)
        )
        self.inputs.append(Value(self, name, as_dtype(dtype).stored, as_shape(list(sizes))))
        return self.inputs[-1]

    def output(self, name: str, value: Value | NDArray[Any]) -> None:
        """Make `value` an output."""
        _require_name(name, self.outputs, "output")
        self.outputs[name] = self._own(value)

    def constant(self, array: Any, name: str = "weight") -> Value:
        """A weight with the present contents of `array`."""
        return self.shared_constant(np.array(array), name)

    def shared_constant(self, array: NDArray[Any], name: str = "weight") -> Value:
        """A weight that keeps `array` without a copy. It must not change afterwards."""
        dtype = as_dtype(array.dtype)
        return Value(self, name, dtype, array.shape, data=np.asarray(array, dtype.numpy, order="C"))

    def apply(self, operator: Operator, arguments: dict[str, Any]) -> Any:
        """Add a node. Calling an operator on a value comes here."""
        origin = f"{operator.name} {self._label!r}" if self._label else operator.name
        with originating_in(origin):
            inputs = tuple(self._own(operand) for _, operand in operator.operands(arguments))
            arguments = operator.with_operands(arguments, inputs)
            definition = operator.define(arguments)
        outputs = self._add(Node(operator, arguments, definition, inputs, self._label))
        return outputs if definition.is_tuple else outputs[0]

    def adopt(self, node: Node, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Add a copy of another graph's node, on `inputs` of the same shapes and types."""
        arguments = node.operator.with_operands(node.arguments, inputs)
        return self._add(replace(node, arguments=arguments, inputs=tuple(inputs)))

    @contextmanager
    def labelled(self, label: str) -> Iterator[None]:
        """Give the nodes added meanwhile a name, which errors and profiles then use."""
        previous, self._label = self._label, label
        try:
            yield
        finally:
            self._label = previous

    def __str__(self) -> str:
        from tensorsmith.graph.printer import format_graph

        return format_graph(self)

    def _add(self, node: Node) -> tuple[Value, ...]:
        node.outputs = tuple(
            Value(self, node.operator.name, result.dtype, result.shape, producer=node)
            for result in node.definition.results
        )
        self.nodes.append(node)
        return node.outputs

    def _size(self, size: Dim | str) -> Dim:
        return self._sizes.setdefault(size, size_variable(size)) if isinstance(size, str) else size

    def _own(self, operand: object) -> Value:
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        if not isinstance(operand, Value):
            raise ArgumentTypeError(f"expected a graph's value or an array, got {operand!r}")
        if operand.graph is not self:
            raise ArgumentError(f"{operand.name} belongs to another graph")
        return operand


def _require_name(name: object, taken: Any, role: str) -> None:
    if not isinstance(name, str) or not name or "\0" in name:
        raise ArgumentError(f"an {role} needs a name, got {name!r}")
    if name in taken:
        raise ArgumentError(f"there is already an {role} named {name!r}")
