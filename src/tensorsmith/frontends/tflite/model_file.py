"""A TensorFlow Lite file as plain data, in which every index is valid."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ModelError, UnsupportedError, accessing
from tensorsmith.common.files import StrPath, identify, open_file
from tensorsmith.compiler.graph.graph import MOST_AXES
from tensorsmith.frontends.tflite.flatbuffer import Bytes, DamageError, Table
from tensorsmith.frontends.tflite.schema import OPERATORS, TYPES, read_options

T = TypeVar("T")

_VERSION = 3
_OMITTED = -1
_DETAILS = {1: "custom", 2: "blockwise", 3: "multi-axis"}


@dataclass(frozen=True, eq=False)
class Quantization:
    """One scale and zero point, or one of each for every index of `axis`."""

    scale: NDArray[Any]
    zero_point: NDArray[Any]
    axis: int

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantization) and (
            np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
            and (self.scale.size == 1 or self.axis == other.axis)
        )


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` is -1 where it is open. A constant has `data`, which is its bytes."""

    name: str
    index: int
    dtype: str
    shape: tuple[int, ...]
    data: NDArray[Any] | None = None
    quantization: Quantization | None = None
    sparsity: Table | None = None
    is_variable: bool = False


@dataclass(frozen=True, eq=False)
class Operator:
    """An input that is left out is None. Only a custom operator has `custom` options."""

    name: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any]
    custom: NDArray[Any]

    @property
    def label(self) -> str:
        """The converter joins the names of all the layers that it fused."""
        return self.outputs[0].name.partition(";")[0] if self.outputs else ""


@dataclass(frozen=True, eq=False)
class Subgraph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]


@dataclass(frozen=True, eq=False)
class Signature:
    """A subgraph with names for its inputs and outputs."""

    subgraph: Subgraph
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Model:
    """A file without signatures gets one, with the key "" and the names of the tensors."""

    subgraphs: Sequence[Subgraph]
    signatures: Mapping[str, Signature]
    contents: bytes = field(repr=False)
    # Whether the first sizes of the inputs are known to be equal.
    shares_batch: bool = False

    def subgraph(self, index: int) -> Subgraph:
        return _entry(self.subgraphs, index, "subgraph")


def read_tflite(path: StrPath) -> Model:
    with open_file(path) as file, accessing(path):
        data = file.read()
    if data[4:8] != b"TFL3":
        kind = identify(data[:512]) if data else "empty"
        cause = f"{path} is not a TensorFlow Lite model"
        raise ModelError(f"{cause}: it is {kind}" if kind else cause)
    try:
        return parse_tflite(data)
    except DamageError as error:
        cause = f"{path} is cut short or damaged: {error.cause}"
        raise ModelError(cause, hint="download or convert it again") from None


def parse_tflite(data: bytes) -> Model:
    root = Bytes(data).root()
    if (version := root.scalar(0, "I")) != _VERSION:
        raise UnsupportedError(f"version {version} of TensorFlow Lite's schema is not supported")
    names, buffers = list(map(_operator_name, root.tables(1))), list(map(_buffer, root.tables(4)))
    subgraphs, tensors = [], []
    for table in root.tables(2):
        own = [_tensor(one, at, buffers) for at, one in enumerate(table.tables(0))]
        operators = tuple(_operator(one, names, own) for one in table.tables(3))
        subgraphs.append(Subgraph(_listed(table, 1, own), _listed(table, 2, own), operators))
        tensors.append(own)
    signatures = {}
    for table in root.tables(7):
        subgraph = _entry(subgraphs, at := table.scalar(4, "I"), "subgraph")
        inputs, outputs = (_named(table.tables(slot), tensors[at]) for slot in (0, 1))
        signatures[table.text(2)] = _signature(subgraph, inputs, outputs)
    signatures = signatures or {"": _signature(_entry(subgraphs, 0, "subgraph"), {}, {})}
    return Model(subgraphs, signatures, data)


def _entry(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise DamageError(f"it has no {what} {index}")
    return items[index]


def _listed(table: Table, slot: int, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(_entry(tensors, at, "tensor") for at in table.numbers(slot))


def _named(entries: Sequence[Table], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {one.text(0): _entry(tensors, one.scalar(1, "I"), "tensor") for one in entries}


def _signature(
    subgraph: Subgraph, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
) -> Signature:
    def completed(named: Mapping[str, Tensor], all_: Sequence[Tensor], role: str) -> Any:
        result, known = dict(named), set(named.values())
        for at, tensor in enumerate(all_):
            if tensor not in known:
                is_free = tensor.name and tensor.name not in result
                result[tensor.name if is_free else f"{role}_{at}"] = tensor
        return result

    inputs = completed(inputs, subgraph.inputs, "input")
    return Signature(subgraph, inputs, completed(outputs, subgraph.outputs, "output"))


def _operator_name(code: Table) -> str:
    # The field that was there first ends at 127.
    number = max(code.scalar(0, "b"), code.scalar(3, "i"))
    name = OPERATORS.get(number, f"number {number}")
    return code.text(1) if name == "CUSTOM" else name


def _outside(table: Table, inline: int, slot: int) -> NDArray[Any]:
    """Bytes that lie in the field `inline` or, in a file of over 2 GB, behind all the tables."""
    offset, size = table.scalar(slot, "Q"), table.scalar(slot + 1, "Q")
    return table.source.array(offset, size, "B") if offset > 1 else table.array(inline, "B")


def _buffer(table: Table) -> NDArray[Any]:
    return _outside(table, 0, 1)


def _operator(table: Table, names: Sequence[str], tensors: Sequence[Tensor]) -> Operator:
    name = _entry(names, table.scalar(0, "I"), "operator code")
    inputs = (None if at == _OMITTED else _entry(tensors, at, "tensor") for at in table.numbers(1))
    options, custom = read_options(name, table), _outside(table, 5, 9)
    return Operator(name, tuple(inputs), _listed(table, 2, tensors), options, custom)


def _tensor(table: Table, index: int, buffers: Sequence[NDArray[Any]]) -> Tensor:
    name, number, shape = table.text(3), table.scalar(1, "b"), table.numbers(0)
    if table.scalar(10, "I"):
        raise UnsupportedError(f"the weight {name!r} lies in another file, which is not supported")
    if len(shape) > MOST_AXES:
        raise DamageError(f"the tensor {name!r} has {len(shape)} axes")
    data = _entry(buffers, at, "buffer") if (at := table.scalar(2, "I")) else None
    # An empty constant has no bytes to tell it by.
    if (data is None or not data.size) and (math.prod(shape) or table.numbers(7)):
        data, shape = None, table.numbers(7) or shape
    elif data is None:
        data = np.zeros(0, np.uint8)
    if min(shape, default=0) < (_OMITTED if data is None else 0):
        raise DamageError(f"the tensor {name!r} has a negative size")
    dtype = TYPES.get(number, f"number {number}")
    quantization = _quantization(table.table(4), name) if "int" in dtype else None
    return Tensor(
        name, index, dtype, shape, data, quantization, table.table(6), table.scalar(5, "?")
    )


def _quantization(table: Table | None, name: str) -> Quantization | None:
    if table is None:
        return None
    if details := table.scalar(4, "B"):
        kind = _DETAILS.get(details, "an unknown")
        raise UnsupportedError(
            f"the tensor {name!r} has {kind} quantisation, which is not supported"
        )
    scale, zero_point = table.array(2, "f"), table.array(3, "q")
    table.source.spend(scale.size)
    if not np.isfinite(scale).all():
        raise DamageError(f"a scale of the tensor {name!r} is not finite")
    if not scale.any():
        return None
    if zero_point.size not in (1, scale.size):
        raise DamageError(f"the tensor {name!r} has not as many zero points as scales")
    return Quantization(scale, np.broadcast_to(zero_point, scale.shape), table.scalar(6, "i"))
