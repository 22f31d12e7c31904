"""Relax's block builder and operators. Their calls are made on a `ts.Graph` when building."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tensorsmith as ts
from tensorsmith.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    ShapeError,
    UnknownNameError,
    UnsupportedError,
)
from tensorsmith.compat.ir_module import IRModule, Model
from tensorsmith.compat.missing import Partial
from tensorsmith.compiler import ops
from tensorsmith.compiler.lang.operations import post_order
from tensorsmith.compiler.ops.windows import Steps


class TensorType(NamedTuple):
    """A size may be a name."""

    shape: Sequence[int | str]
    dtype: str = "float32"


class Expr(Partial):
    spelling = "tvm.relax.Expr"
    operands: tuple[Expr, ...] = ()


@dataclass(eq=False)
class Var(Expr):
    name_hint: str
    struct_info: TensorType


@dataclass(eq=False)
class _Constant(Expr):
    data: Any


@dataclass(eq=False)
class Call(Expr):
    """`function` takes the values of `operands`, and gives a value, or several for indexing."""

    function: Callable[..., Any]
    operands: tuple[Expr, ...] = ()
    label: str = ""

    def __post_init__(self) -> None:
        _require_exprs(self.operands)

    def __getitem__(self, position: int) -> Call:
        return Call(lambda results: results[position], (self,))

    __iter__ = None  # How many results there are is not known yet.


def const(value: Any, dtype: str | None = None) -> Expr:
    """As in TVM, what has 64 bits gets 32 unless `dtype` says otherwise."""
    narrow = {"float64": "float32", "int64": "int32"}.get(np.asarray(value).dtype.name)
    return _Constant(np.array(value, dtype or narrow))


class BlockBuilder(Partial):
    spelling = "tvm.relax.BlockBuilder"

    def __init__(self) -> None:
        self._module = IRModule()
        self._open: tuple[str, Sequence[Var]] | None = None

    @contextmanager
    def function(self, name: str, params: Sequence[Var] | None = None) -> Iterator[None]:
        self._open = name, tuple(params or ())
        yield
        if self._open:
            raise ArgumentError(f"the function {name!r} ends without emit_func_output")

    def dataflow(self) -> AbstractContextManager[None]:
        return nullcontext()

    def emit(self, expr: Any, name_hint: str = "") -> Any:
        if isinstance(expr, Call) and name_hint:
            expr.label = name_hint
        return expr

    emit_output = emit

    def emit_func_output(self, output: Any, params: Sequence[Var] | None = None) -> None:
        if self._open is None:
            raise ArgumentError("emit_func_output comes once, inside `with builder.function(...)`")
        (name, declared), self._open = self._open, None
        outputs = tuple(output) if isinstance(output, list | tuple) else (output,)
        _require_exprs(outputs)
        model = Model(partial(_graph, tuple(params or declared), outputs))
        self._module = self._module.with_function(name, model)

    def finalize(self) -> IRModule:
        return self._module

    get = finalize


def _require_exprs(items: Sequence[Any]) -> None:
    for item in items:
        if not isinstance(item, Expr):
            hint = "make a constant with relax.const"
            raise ArgumentTypeError(f"expected an expression, got {type(item).__name__}", hint=hint)


def _graph(params: Sequence[Var], outputs: Sequence[Expr], bound: Mapping[str, Any]) -> ts.Graph:
    names = [param.name_hint for param in params]
    if unknown := bound.keys() - set(names):
        hint = f"the parameters are {', '.join(names)}"
        raise UnknownNameError(f"there is no parameter {min(unknown)!r} to bind", hint=hint)
    graph = ts.Graph()
    values: dict[Expr, Any] = {param: _parameter(graph, param, bound) for param in params}
    for expr in post_order(outputs, lambda expr: expr.operands):
        if isinstance(expr, Call):
            with graph.labelled(expr.label):
                values[expr] = expr.function(*(values[operand] for operand in expr.operands))
        elif isinstance(expr, _Constant):
            values[expr] = graph.constant(expr.data)
        elif expr not in values:
            raise ArgumentError(f"{expr.name_hint!r} is not among the function's `params`")
    for at, output in enumerate(outputs):
        graph.output("output" if len(outputs) == 1 else f"output_{at}", values[output])
    return graph


def _parameter(graph: ts.Graph, param: Var, bound: Mapping[str, Any]) -> Any:
    name, (shape, dtype) = param.name_hint, param.struct_info
    if name not in bound:
        return graph.input(name, shape, dtype)
    data = bound[name]
    clashes = (isinstance(a, int) and a != b for a, b in zip(shape, data.shape, strict=False))
    if data.dtype.name != dtype or data.ndim != len(shape) or any(clashes):
        found = f"{data.dtype}{list(data.shape)}"
        raise ShapeError(f"cannot bind {found} to {name!r}, which is {dtype}{list(shape)}")
    return graph.constant(data, name)


def deferred(operator: Callable[..., Any]) -> Callable[..., Call]:
    """An operator of `ts.ops`, or a plugin, for expressions. Attributes go by keyword."""
    return lambda *operands, **attributes: Call(partial(operator, **attributes), operands)


add = deferred(ops.add)
divide = deferred(ops.divide)
matmul = deferred(ops.matmul)
multiply = deferred(ops.multiply)
relu = deferred(ops.relu)
subtract = deferred(ops.subtract)


def reshape(x: Expr, shape: Sequence[int]) -> Call:
    """As in Relax, a 0 keeps the size of its axis."""
    sizes = list(enumerate(shape))
    return Call(lambda x: ops.reshape(x, [x.shape[at] if n == 0 else n for at, n in sizes]), (x,))


def softmax(data: Expr, axis: int = -1) -> Call:
    return deferred(ops.softmax)(data, axis=axis)


def conv2d(
    data: Expr,
    weight: Expr,
    strides: Steps = 1,
    padding: Steps = 0,
    dilation: Steps = 1,
    groups: int = 1,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
) -> Call:
    _require_layout(data_layout, "NCHW")
    _require_layout(kernel_layout, "OIHW")
    window = {"strides": strides, "pads": padding, "dilations": dilation}
    return deferred(ops.conv)(data, weight, groups=groups, **window)


def max_pool2d(
    data: Expr,
    pool_size: Steps = 1,
    strides: Steps = 1,
    padding: Steps = 0,
    dilation: Steps = 1,
    ceil_mode: bool = False,
    *,
    layout: str = "NCHW",
) -> Call:
    _require_layout(layout, "NCHW")
    window = {"strides": strides, "pads": padding, "dilations": dilation}
    return deferred(ops.max_pool)(data, kernel=pool_size, ceil_mode=ceil_mode, **window)


def _require_layout(layout: str, wanted: str) -> None:
    if layout != wanted:
        hint = f"use {wanted}: the compiler chooses how tensors are stored"
        raise UnsupportedError(f"the layout {layout!r} is not supported", hint=hint)
