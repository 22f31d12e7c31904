"""Reads ONNX files and the tensors in them, and says what is wrong with one that cannot be read."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tensorsmith.common.errors import ArgumentTypeError, ModelError, UnsupportedError, accessing
from tensorsmith.common.files import StrPath, identify, open_file
from tensorsmith.compiler.ir.dtype import DType, as_dtype
from tensorsmith.frontends.onnx import external
from tensorsmith.frontends.onnx.narrow_types import NARROW_TYPES

_MOST_SPARSE_BYTES = 1 << 30


def read_model(path: StrPath) -> onnx.ModelProto:
    """External data stays in its files, which are checked to be the model's own."""
    with open_file(path) as file, accessing(path):
        data = file.read()
    if not data:
        raise ModelError(f"{path} is empty")
    if kind := identify(data[:512]):
        raise ModelError(f"{path} is not an ONNX model: it is {kind}")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise UnsupportedError(f"{path} has subgraphs that are nested too deep") from None
        model.Clear()
    if model.HasField("graph") and (model.opset_import or model.ir_version < 3):
        external.confine(model, Path(path))
        return model
    # Every exporter starts with the field `ir_version`, a small number.
    if data[0] == 0x08 and data[1:2] < b"\x20":
        raise ModelError(f"{path} is cut short or damaged", hint="download or export it again")
    raise ModelError(f"{path} is not an ONNX model")


def load_external_data(model: onnx.ModelProto, folder: Path | None) -> None:
    """Bring the weights into `model`, so that copies of it need no folder."""
    for tensor in list(external.external_tensors(model)):
        tensor.CopyFrom(onnx.numpy_helper.from_array(read_tensor(tensor, folder), tensor.name))


def element_type(code: int) -> DType:
    try:
        return as_dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, ArgumentTypeError):
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code).lower() if known else f"number {code}"
        raise UnsupportedError(f"the element type {name} is not supported") from None


def numpy_type(code: int) -> np.dtype[Any]:
    return (NARROW_TYPES.get(code) or element_type(code)).numpy


def read_tensor(tensor: onnx.TensorProto, folder: Path | None) -> NDArray[Any]:
    """The contents of `tensor`. External data is looked for in `folder`."""
    dtype = numpy_type(tensor.data_type)
    if any(size < 0 for size in tensor.dims):
        raise ModelError(f"the tensor {tensor.name!r} has a negative size")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return _external(tensor, dtype, folder)
    try:
        return np.asarray(onnx.numpy_helper.to_array(tensor), dtype)
    except ValueError:
        shape = tuple(tensor.dims)
        raise ModelError(f"the data of {tensor.name!r} does not fill its shape {shape}") from None


def _external(tensor: onnx.TensorProto, dtype: np.dtype[Any], folder: Path | None) -> NDArray[Any]:
    if folder is None:
        raise external.refusal(tensor, "which was not loaded", "pass the model's path instead")
    info = external.entries(tensor)
    if not info.get("offset", "0").isdecimal():
        raise external.refusal(tensor, f"at the invalid offset {info['offset']!r}")
    shape, offset = tuple(tensor.dims), int(info.get("offset", "0"))
    narrow = NARROW_TYPES.get(tensor.data_type)
    needed = -(-math.prod(shape) * (narrow.info.bits if narrow else 8 * dtype.itemsize) // 8)
    if info.get("length", str(needed)) != str(needed):
        cause = f"with length {info['length']} where its shape needs {needed}"
        raise external.refusal(tensor, cause)
    path = folder / external.location(tensor)
    with open_file(path) as file, accessing(path):
        size = file.seek(0, 2)
        if size < offset + needed:
            cause = f"which is cut short: it has {size:,} of {offset + needed:,} bytes"
            raise external.refusal(tensor, cause)
        file.seek(offset)
        if narrow:
            packed = onnx.TensorProto(dims=shape, data_type=tensor.data_type)
            packed.raw_data = file.read(needed)
            return onnx.numpy_helper.to_array(packed)
        return np.fromfile(file, dtype, math.prod(shape)).reshape(shape)


def read_sparse_tensor(tensor: onnx.SparseTensorProto, folder: Path | None) -> NDArray[Any]:
    values, indices = read_tensor(tensor.values, folder), read_tensor(tensor.indices, folder)
    if math.prod(tensor.dims) * values.itemsize > _MOST_SPARSE_BYTES:
        raise UnsupportedError(f"the sparse tensor {tensor.values.name!r} would take over 1 GB")
    try:
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (IndexError, ValueError):
        raise ModelError(f"the sparse tensor {tensor.values.name!r} is invalid") from None
    return dense


def read_initializer(
    tensor: onnx.TensorProto | onnx.SparseTensorProto, folder: Path | None
) -> NDArray[Any]:
    if isinstance(tensor, onnx.SparseTensorProto):
        return read_sparse_tensor(tensor, folder)
    return read_tensor(tensor, folder)
