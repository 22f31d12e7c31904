"""The types of a file's tensors, and the contents of its constants, packed or sparse."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ModelError, UnsupportedError
from tensorsmith.compiler.ir.dtype import DType, as_dtype
from tensorsmith.frontends.tflite.flatbuffer import Table
from tensorsmith.frontends.tflite.model_file import Tensor

# These are held in bytes, and lie in the file with the first of each byte in its lowest bits.
_PACKED = {"int4": ("int8", 4), "uint4": ("uint8", 4), "int2": ("int8", 2)}
_INDEX_TYPES = {1: "i", 2: "H", 3: "B"}
_MOST_SPARSE_BYTES = 1 << 30


def element_type(tensor: Tensor) -> DType:
    name = _PACKED[tensor.dtype][0] if tensor.dtype in _PACKED else tensor.dtype
    if tensor.dtype == "string":
        hint = "convert the model without its steps on text, and pass it numbers"
        raise UnsupportedError(f"the tensor {tensor.name!r} holds text", hint=hint)
    if name.startswith(("complex", "float8", "number", "resource", "variant")):
        raise UnsupportedError(f"the type {name} of {tensor.name!r} is not supported here")
    return as_dtype(name)


def contents(tensor: Tensor) -> NDArray[Any]:
    assert tensor.data is not None
    data, dtype, size = tensor.data, element_type(tensor).numpy, math.prod(tensor.shape)
    if tensor.dtype in _PACKED:
        bits = _PACKED[tensor.dtype][1]
        highest = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        values = (highest.view(dtype) >> (8 - bits)).ravel()
        values = values[:size] if values.size - size < 8 // bits else values
    elif tensor.dtype == "bool":
        values = data != 0
    else:
        values = np.require(data[: data.size - data.size % dtype.itemsize].view(dtype), None, "A")
    if tensor.sparsity:
        return _dense(tensor, tensor.sparsity, values)
    if values.size != size or math.prod(filter(None, tensor.shape)) >> 48:
        raise ModelError(f"the data of {tensor.name!r} does not fill its shape {tensor.shape}")
    return np.reshape(values, tensor.shape)


def _dense(tensor: Tensor, sparsity: Table, values: NDArray[Any]) -> NDArray[Any]:
    """Some axes may be split into blocks. Each axis of that, in the order of the file, either has
    all its indices, or lists for every position in the earlier axes which ones it has."""
    shape, invalid = tensor.shape, ModelError(f"the sparse tensor {tensor.name!r} is invalid")
    if math.prod(filter(None, shape)) * values.itemsize > _MOST_SPARSE_BYTES:
        raise UnsupportedError(f"the sparse tensor {tensor.name!r} would take over 1 GB")
    order, split, levels = sparsity.numbers(0), sparsity.numbers(1), sparsity.tables(2)
    rank = len(shape) + len(split)
    if sorted(order) != [*range(rank)] or len(levels) != rank:
        raise invalid
    sizes, strides = list(shape), [math.prod(shape[at + 1 :]) for at in range(len(shape))]
    for at, axis in enumerate(split, len(shape)):
        block = levels[order.index(at)].scalar(1, "i")
        if not 0 <= axis < len(shape) or block < 1 or sizes[axis] % block:
            raise invalid
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if not level.scalar(0, "b"):
            places = (places[:, None] + np.arange(sizes[axis]) * strides[axis]).ravel()
            continue
        counts, indices = np.diff(_indices(level, 2)), _indices(level, 4)
        is_inside = ((indices >= 0) & (indices < sizes[axis])).all()
        is_whole = counts.size == places.size and counts.sum() == indices.size
        if not (is_inside and is_whole and ((counts >= 0) & (counts <= sizes[axis])).all()):
            raise invalid
        places = np.repeat(places, counts) + indices * strides[axis]
    if places.size != values.size:
        raise invalid
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[places] = values
    return dense.reshape(shape)


def _indices(level: Table, slot: int) -> NDArray[np.int64]:
    code, table = _INDEX_TYPES.get(level.scalar(slot, "B")), level.table(slot + 1)
    return np.array(table.array(0, code) if code and table else (), np.int64)
