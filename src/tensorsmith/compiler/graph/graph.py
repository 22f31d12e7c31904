"""Graphs: values, and the nodes that apply operators to them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    UnsupportedError,
    originating_in,
)
from tensorsmith.common.files import FilesRead
from tensorsmith.compiler.graph import symbolic
from tensorsmith.compiler.ir.dtype import DType, as_dtype
from tensorsmith.compiler.ir.expr import Dim, Expr, Var
from tensorsmith.compiler.ir.sizes import Shape, size_variable
from tensorsmith.compiler.ir.stmt import Check, verbatim
from tensorsmith.compiler.lang.define import as_shape
from tensorsmith.compiler.ops import matrix_products, pointwise
from tensorsmith.compiler.ops.creation import from_elements
from tensorsmith.compiler.ops.operator import Definition, Operator, Traced

MOST_AXES = 32


@dataclass(eq=False, repr=False)
class Value(Traced):
    """A tensor in a graph: an input, a constant (with `data`) or a node's result (with `producer`).

    A small one that follows from sizes alone has `elements`, in row-major order.
    `is_constant` says that only constants go into it, though it may not be folded yet.
    """

    graph: Graph
    name: str
    dtype: DType
    shape: Shape
    data: NDArray[Any] | None = None
    producer: Node | None = None
    elements: tuple[Expr, ...] | None = None
    is_constant: bool = False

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
        return matrix_products.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matrix_products.matmul(other, self)


@dataclass(eq=False, repr=False)
class Node:
    """One use of an operator. `inputs` and `outputs` match the tensors of `definition`.

    `label` is the name of the layer that it came from. Control flow owns `subgraphs`.
    `binds` are the symbols that have a value once it has run.
    """

    operator: Operator
    arguments: dict[str, Any]
    definition: Definition
    inputs: tuple[Value, ...]
    label: str
    subgraphs: tuple[Graph, ...] = ()
    binds: tuple[Var, ...] = ()
    outputs: tuple[Value, ...] = field(default=(), init=False)

    @property
    def origin(self) -> str:
        return f"{self.operator.name} {self.label!r}" if self.label else self.operator.name


class Graph:
    """A model, built by applying `ts.ops` to its inputs. Arrays among operands are weights."""

    def __init__(self) -> None:
        self.name = "main"
        # The other functions of its library.
        self.siblings: list[Graph] = []
        # For each input that is state, the output that feeds it in the next call.
        self.state: dict[str, str] = {}
        self.inputs: list[Value] = []
        self.outputs: dict[str, Value] = {}
        self.nodes: list[Node] = []
        self.metadata: dict[str, str] = {}
        # For outputs of a classifier, what their values, or else their columns, stand for.
        self.labels: dict[str, list[str] | list[int]] = {}
        # The contents of the inputs that callers may leave out.
        self.defaults: dict[str, NDArray[Any]] = {}
        # What could not be proved of the sizes. It outlasts the nodes that asked for it.
        self.checks: dict[Expr, Check] = {}
        self.label = ""
        # The files that it was made from, which no export of it may replace.
        self.files_read: FilesRead = {}
        self._sizes: dict[str, Var] = {}
        self._definitions: dict[Hashable, Definition] = {}
        self._applied: dict[Hashable, tuple[Value, ...]] = {}
        self._small_constants: dict[Hashable, Value] = {}

    def sibling(self) -> Graph:
        """An empty graph that shares this one's memory of definitions."""
        graph = Graph()
        graph._definitions = self._definitions
        return graph

    def input(self, name: str, shape: Sequence[Dim | str | None], dtype: Any = "float32") -> Value:
        """Add an input. A size may be a name, which stands for one size throughout, or None."""
        _require_name(name, [value.name for value in self.inputs], "input")
        _limit_rank(len(shape))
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
        data = np.asarray(array, dtype.numpy, order="C")
        value = Value(self, name, dtype, array.shape, data=data, is_constant=True)
        if data.size > symbolic.MOST_ELEMENTS:
            return value
        return self._small_constants.setdefault((dtype, data.shape, data.tobytes()), value)

    def from_elements(self, elements: Sequence[Dim], shape: Sequence[int], dtype: Any) -> Value:
        """The tensor that holds `elements`, which may be symbolic, in row-major order."""
        dtype = as_dtype(dtype).stored
        exprs = tuple(symbolic.as_element(element, dtype) for element in elements)
        if (data := symbolic.as_array(exprs, dtype)) is not None:
            return self.shared_constant(data.reshape(shape))
        arguments = from_elements.bind(exprs, tuple(shape), dtype)
        definition = self._define(from_elements, arguments)
        return self.add(Node(from_elements, arguments, definition, (), self.label))[0]

    def call(self, operator: Operator, *args: Any, **kwargs: Any) -> Any:
        """Apply an operator, even one that has no operand by which to find its graph."""
        return self.apply(operator, operator.bind(*args, **kwargs))

    def apply(self, operator: Operator, arguments: dict[str, Any]) -> Any:
        """Add a node, unless its results are known now. Calls of operators come here."""
        origin = f"{operator.name} {self.label!r}" if self.label else operator.name
        with originating_in(origin):
            inputs = tuple(self._own(operand) for _, operand in operator.operands(arguments))
            arguments = operator.with_operands(arguments, inputs)
            definition = self._define(operator, arguments)
            known, checks = symbolic.propagate(definition, inputs)
        for check in (*definition.checks, *checks):
            self.check(check, origin)
        if known is None:
            outputs = self.add(Node(operator, arguments, definition, inputs, self.label))
        else:
            outputs = tuple(self.from_elements(*result) for result in known)
        return outputs if definition.is_tuple else outputs[0]

    def adopt(self, node: Node, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Add a copy of another graph's node, on `inputs` of the same shapes and types."""
        arguments = node.operator.with_operands(node.arguments, inputs)
        return self.add(replace(node, arguments=arguments, inputs=tuple(inputs)))

    def add(self, node: Node, *, share: bool = True) -> tuple[Value, ...]:
        """Append `node` and give its outputs or, with `share`, those of an equal one."""
        key = node.definition, node.inputs, node.subgraphs
        if share and key in self._applied:
            return self._applied[key]
        is_closed = not (node.definition.symbols or node.subgraphs)
        is_constant = is_closed and all(x.is_constant for x in node.inputs)
        elements = node.arguments["elements"] if node.operator is from_elements else None
        node.outputs = self._applied[key] = tuple(
            Value(self, node.operator.name, x.dtype, x.shape, None, node, elements, is_constant)
            for x in node.definition.results
        )
        self.nodes.append(node)
        return node.outputs

    def keep(self, nodes: list[Node]) -> None:
        """Drop all other nodes."""
        self.nodes = nodes
        self._applied.clear()

    def check(self, check: Check, origin: str) -> None:
        """Have the library make `check` as soon as its symbols have values."""
        if check.condition not in self.checks:
            message = f"{verbatim(origin)}: {check.message}" if origin else check.message
            self.checks[check.condition] = replace(check, message=message)

    @contextmanager
    def labelled(self, label: str) -> Iterator[None]:
        """Give the nodes added meanwhile a name, which errors and profiles then use."""
        previous, self.label = self.label, label
        try:
            yield
        finally:
            self.label = previous

    def __str__(self) -> str:
        from tensorsmith.compiler.graph.graph_text import format_graph

        return format_graph(self)

    def _define(self, operator: Operator, arguments: dict[str, Any]) -> Definition:
        key = operator.key(arguments)
        if key not in self._definitions:
            definition = operator.define(arguments)
            _limit_rank(max((result.ndim for result in definition.results), default=0))
            self._definitions[key] = definition
        return self._definitions[key]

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


def _limit_rank(rank: int) -> None:
    if rank > MOST_AXES:
        raise UnsupportedError(f"a tensor would have {rank} axes, and the limit is {MOST_AXES}")


def _require_name(name: object, taken: Any, role: str) -> None:
    if not isinstance(name, str) or not name or "\0" in name:
        raise ArgumentError(f"an {role} needs a name, got {name!r}")
    if name in taken:
        raise ArgumentError(f"there is already an {role} named {name!r}")
