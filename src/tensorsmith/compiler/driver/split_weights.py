"""Exports that keep a model's weights apart from its code.

Either the whole model stays in the library and only the block of weights moves to a `.params`
file, or the model becomes TVM's three files: a library of kernels, a graph of calls to them in
JSON, and the weights. The files of one export carry the same fingerprint of the weights' layout.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ArgumentError, UnsupportedError
from tensorsmith.common.files import StrPath, replacing
from tensorsmith.compiler.codegen.cache import content_key
from tensorsmith.compiler.codegen.library_data import Weights
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.expr import Const
from tensorsmith.compiler.ir.names import Names
from tensorsmith.compiler.ir.program import Entry, Kernel, Program
from tensorsmith.compiler.ir.stmt import Allocate, Block, Invoke, Output, Stmt, View
from tensorsmith.runtime.abi import numpy_dtype
from tensorsmith.runtime.params import LAYOUT_RECORD, seal_params, write_params

_GRAPH_VERSION = 1
_FINGERPRINT_DIGITS = 32


@dataclass(frozen=True)
class Split:
    """A program without its weights, and what goes in the files beside its library."""

    program: Program
    layout: str
    params: dict[str, NDArray[Any]]
    graph: str = ""

    def write(
        self, params: StrPath, graph: StrPath | None, write_library: Callable[[], None]
    ) -> None:
        """No file is replaced until the others are ready."""
        with ExitStack() as files:
            write_params(file := files.enter_context(replacing(params)), self.params)
            seal_params(file)
            if graph is not None:
                files.enter_context(replacing(graph)).write(self.graph.encode())
            write_library()


def split_weights(program: Program, weights: Weights) -> Split:
    if not any(array.nbytes for _, array in weights):
        raise ArgumentError("this module has no weights to export")
    layout = _fingerprint(program, "block")
    return Split(program, layout, _with_layout({"weights": _block(program, weights)}, layout))


def split_graph(program: Program, weights: Weights) -> Split:
    if len(program.entries) != 1:
        raise _not_a_graph("it has several functions")
    if program.entries[0].state:
        raise _not_a_graph("it has state")
    graph = _GraphBuilder(program, _block(program, weights))
    layout = _fingerprint(program, "graph")
    metadata = {"tensorsmith": {"version": _GRAPH_VERSION, "layout": layout}}
    text = json.dumps(graph.tables() | {"metadata": metadata})
    kernels = Program(tuple(map(_entry, program.kernels)), program.kernels)
    return Split(kernels, layout, _with_layout(graph.params, layout), text)


def _fingerprint(program: Program, form: str) -> str:
    """The code says how it reads its weights, so models that differ only in values share this."""
    defaults = [list(entry.defaults.values()) for entry in program.entries]
    return content_key(form, str(program), repr(defaults))[:_FINGERPRINT_DIGITS]


def _with_layout(params: dict[str, NDArray[Any]], layout: str) -> dict[str, NDArray[Any]]:
    return params | {LAYOUT_RECORD: np.frombuffer(layout.encode(), np.uint8)}


def _block(program: Program, weights: Weights) -> NDArray[np.uint8]:
    block = np.zeros(_static_shape(program.weights) if program.weights else 0, np.uint8)
    for offset, array in weights:
        block[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
    return block


def _not_a_graph(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"only a static model can be exported as a graph, and {reason}",
        hint="fix its sizes with `shapes`, or export it without a graph",
    )


def _static_shape(buffer: Buffer) -> tuple[int, ...]:
    sizes = tuple(size for size in buffer.shape if isinstance(size, int))
    if len(sizes) != buffer.ndim:
        raise _not_a_graph(f"a size of {buffer.name!r} is open")
    return sizes


def _tensors(parameters: tuple[Any, ...]) -> list[Buffer]:
    tensors = [item for item in parameters if isinstance(item, Buffer)]
    if len(tensors) != len(parameters):
        raise _not_a_graph("this one passes sizes or scalars")
    return tensors


def _entry(kernel: Kernel) -> Entry:
    """`kernel` as a function that takes its inputs and then its outputs."""
    written = set(kernel.outputs)
    parameters = _tensors(kernel.parameters)
    inputs = {
        p: replace(p, name=f"input{at}") for at, p in enumerate(parameters) if p not in written
    }
    results = [p for p in parameters if p in written]
    outputs = {p: replace(p, name=f"output{at}") for at, p in enumerate(results)}
    outer = inputs | outputs
    call = Invoke(kernel.name, tuple(outer[p] for p in parameters))
    shapes = tuple(map(Output, outputs.values()))
    return Entry(kernel.name, tuple(outer.values()), tuple(outputs.values()), call, shapes)


def _straight_line(stmt: Stmt) -> Iterator[View | Invoke]:
    match stmt:
        case Block(statements):
            for inner in statements:
                yield from _straight_line(inner)
        case Allocate():
            yield from _straight_line(stmt.body)
        case View() | Invoke():
            yield stmt
        case _:
            raise _not_a_graph("this one has control flow or sizes that depend on data")


@dataclass(frozen=True)
class _Tensor:
    reference: tuple[int, int, int]  # the node, which of its outputs, and an unused version
    shape: tuple[int, ...]
    dtype: str
    storage: int


@dataclass
class _Node:
    name: str
    function: str | None
    inputs: list[_Tensor]
    outputs: list[_Tensor] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        if self.function is None:
            return {"op": "null", "name": self.name, "inputs": []}
        attrs = {
            "func_name": self.function,
            "num_inputs": str(len(self.inputs)),
            "num_outputs": str(len(self.outputs)),
            "flatten_data": "0",
        }
        inputs = [tensor.reference for tensor in self.inputs]
        return {"op": "tvm_op", "name": self.name, "attrs": attrs, "inputs": inputs}


class _GraphBuilder:
    """Follows the host program: each call is a node, and each slot of the arena a storage."""

    def __init__(self, program: Program, block: NDArray[np.uint8]) -> None:
        (entry,) = program.entries
        self.params: dict[str, NDArray[Any]] = {}
        self._nodes: list[_Node] = []
        self._values: dict[Buffer, _Tensor] = {}
        self._places: dict[Buffer, tuple[Buffer, int]] = {}
        self._storages: dict[tuple[Buffer, int], int] = {}
        self._names = Names({LAYOUT_RECORD, *(p.name for p in entry.parameters)})
        self._block = block
        for buffer in _tensors(entry.parameters):
            _static_shape(buffer)
            if buffer not in entry.outputs:
                self._placeholder(buffer.name, buffer)
            if buffer in entry.defaults:
                self._weight(buffer.name, buffer, entry.defaults[buffer][0])
        kernels = {kernel.name: kernel for kernel in program.kernels}
        for stmt in _straight_line(entry.body):
            if isinstance(stmt, Invoke):
                self._call(kernels[stmt.kernel], _tensors(stmt.arguments))
            elif not isinstance(stmt.offset, Const):
                raise _not_a_graph(f"the place of {stmt.buffer.name!r} is not fixed")
            elif stmt.base is program.weights:
                name = self._names.fresh(f"p{len(self.params)}")
                self._weight(name, stmt.buffer, int(stmt.offset.value))
                self._placeholder(name, stmt.buffer)
            else:
                self._places[stmt.buffer] = stmt.base, int(stmt.offset.value)
        # A head has the name of its node, so each output gets a node of its own.
        self._heads = [self._view(out.name, self._value(out), out) for out in entry.outputs]

    def tables(self) -> dict[str, Any]:
        tensors = [tensor for node in self._nodes for tensor in node.outputs]
        rows = np.cumsum([0, *(len(node.outputs) for node in self._nodes)])
        return {
            "nodes": [node.as_json() for node in self._nodes],
            "arg_nodes": [at for at, node in enumerate(self._nodes) if node.function is None],
            "heads": [head.reference for head in self._heads],
            "node_row_ptr": rows.tolist(),
            "attrs": {
                "shape": ["list_shape", [tensor.shape for tensor in tensors]],
                "dltype": ["list_str", [tensor.dtype for tensor in tensors]],
                "storage_id": ["list_int", [tensor.storage for tensor in tensors]],
            },
        }

    def _add(self, node: _Node, outputs: list[tuple[Buffer, int]]) -> list[_Tensor]:
        for at, (like, storage) in enumerate(outputs):
            reference = (len(self._nodes), at, 0)
            dtype = str(like.dtype.stored)
            node.outputs.append(_Tensor(reference, _static_shape(like), dtype, storage))
        self._nodes.append(node)
        return node.outputs

    def _storage(self, buffer: Buffer) -> int:
        place = self._places.get(buffer, (buffer, 0))
        return self._storages.setdefault(place, len(self._storages))

    def _value(self, buffer: Buffer) -> _Tensor:
        if buffer not in self._values:
            raise _not_a_graph(f"no single kernel computes {buffer.name!r}")
        return self._values[buffer]

    def _weight(self, name: str, buffer: Buffer, offset: int) -> None:
        dtype = numpy_dtype(str(buffer.dtype.stored))
        self.params[name] = np.ndarray(_static_shape(buffer), dtype, self._block, offset)

    def _placeholder(self, name: str, buffer: Buffer) -> None:
        (self._values[buffer],) = self._add(
            _Node(name, None, []), [(buffer, self._storage(buffer))]
        )

    def _view(self, name: str, source: _Tensor, like: Buffer) -> _Tensor:
        return self._add(_Node(name, "__nop", [source]), [(like, source.storage)])[0]

    def _call(self, kernel: Kernel, arguments: list[Buffer]) -> None:
        inputs, outputs = [], {}
        for parameter, argument in zip(_tensors(kernel.parameters), arguments, strict=True):
            if parameter in kernel.outputs:
                outputs[argument] = parameter, self._storage(argument)
                continue
            value = self._value(argument)
            if (value.shape, value.dtype) != (parameter.shape, str(parameter.dtype.stored)):
                value = self._view(self._names.fresh("view"), value, parameter)
            inputs.append(value)
        node = _Node(self._names.fresh(kernel.name), kernel.name, inputs)
        self._values.update(zip(outputs, self._add(node, list(outputs.values())), strict=True))
