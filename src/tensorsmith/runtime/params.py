"""TVM's `.params` format: named tensors, little-endian, with no padding.

A library reads such a file itself, in c/params.c. This reader is for Python's own use of one.
"""

from __future__ import annotations

import io
import math
import mmap
import os
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, accessing, originating_in
from tensorsmith.common.files import StrPath, open_file
from tensorsmith.runtime import abi
from tensorsmith.runtime.tensor import Tensor, as_array, tensor

# The contents of a file, or its path.
Params: TypeAlias = bytes | bytearray | memoryview | StrPath

# Holds the fingerprint of how the other tensors were packed.
LAYOUT_RECORD = "tensorsmith.layout"

MAGIC, _RECORD_MAGIC = struct.pack("<Q", 0xF7E58D4F05049CB7), 0xDD5E40F096B4A13F
_HEAD = struct.Struct("<8sQQ")  # magic, checksum or 0, number of names
_RECORD = struct.Struct("<Q8xiiiBBH")  # magic, device type and index, rank, dtype
_COUNT = struct.Struct("<Q")
_MOST_AXES = 64
# The checksum takes a field that TVM reserves and ignores, and covers all that follows.
_CHECKSUM = slice(8, 16)
_CHUNK_WORDS = 1 << 16


def write_params(file: BinaryIO, params: Mapping[str, Any]) -> None:
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise ArgumentTypeError("expected a dict from names to arrays")
    file.write(_HEAD.pack(MAGIC, 0, len(params)))
    for name in map(str.encode, params):
        file.write(_COUNT.pack(len(name)) + name)
    file.write(_COUNT.pack(len(params)))
    for key, value in params.items():
        with originating_in(f"parameter {key!r}"):
            array = as_array(value)
        array = np.asarray(array, abi.numpy_dtype(array.dtype.name), order="C")
        dtype = abi.data_type(array.dtype)
        assert dtype is not None
        file.write(_RECORD.pack(_RECORD_MAGIC, abi.CPU, 0, array.ndim, dtype.code, dtype.bits, 1))
        file.write(struct.pack(f"<{array.ndim + 1}q", *array.shape, array.nbytes))
        file.write(array.reshape(-1).view(np.uint8).data)


def seal_params(file: BinaryIO) -> None:
    """Fill in the checksum of a written file, which is open for update."""
    file.flush()
    with mmap.mmap(file.fileno(), 0) as data:
        data[_CHECKSUM] = _COUNT.pack(_checksum(data))


def has_checksum(data: bytes) -> bool:
    return any(data[_CHECKSUM])


def _checksum(data: bytes | mmap.mmap) -> int:
    """Each word times an odd number of its own. C sums that as fast as it copies."""
    total, odd = 0, np.arange(1, 2 * _CHUNK_WORDS, 2, dtype=np.uint64)
    for at in range(_CHECKSUM.stop, len(data), 4 * _CHUNK_WORDS):
        chunk = data[at : at + 4 * _CHUNK_WORDS]
        words = np.frombuffer(chunk + bytes(-len(chunk) % 4), "<u4")
        total += int(words @ odd[: len(words)])
        odd += 2 * _CHUNK_WORDS
    return total % 2**63 + 2**63


def save_param_dict(params: Mapping[str, Any]) -> bytes:
    """The contents of a `.params` file that holds the arrays of `params`."""
    file = io.BytesIO()
    write_params(file, params)
    return file.getvalue()


def load_param_dict(params: Params) -> dict[str, Tensor]:
    """The tensors of a `.params` file, given its contents or its path."""
    reader = _Reader(data := contents(params))
    magic, checksum, count = reader.unpack(_HEAD)
    if magic != MAGIC:
        raise ArgumentError("these bytes are not a .params file")
    names = [reader.name() for _ in range(count)]
    if (tensors := reader.unpack(_COUNT)[0]) != count:
        raise ArgumentError(f"the .params file has {tensors} tensors, expected {count}")
    result = {}
    for name in names:
        with originating_in(f"parameter {name!r}"):
            result[name] = reader.tensor()
    if reader.rest:
        raise ArgumentError(f"the .params file has {len(reader.rest)} bytes after its last tensor")
    if checksum and checksum != _checksum(data):
        raise ArgumentError("the .params file is damaged: its checksum does not match")
    return result


def contents(params: Params) -> bytes:
    if isinstance(params, bytes | bytearray | memoryview):
        return bytes(params)
    if not isinstance(params, str | os.PathLike):
        kind = type(params).__name__
        raise ArgumentTypeError(f"expected a .params file's contents or path, got {kind}")
    with open_file(params) as file, accessing(params):
        return file.read()


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def take(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise ArgumentError(
                f"the .params file is cut short: expected {size:,} more bytes, "
                f"found {len(self.rest):,}"
            )
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def sized(self) -> memoryview:
        return self.take(self.unpack(_COUNT)[0])

    def name(self) -> str:
        try:
            return str(self.sized(), "utf-8")
        except UnicodeDecodeError:
            raise ArgumentError("the .params file has a name that is not UTF-8") from None

    def tensor(self) -> Tensor:
        magic, _, _, ndim, code, bits, lanes = self.unpack(_RECORD)
        if magic != _RECORD_MAGIC or not 0 <= ndim <= _MOST_AXES:
            raise ArgumentError("the .params file is damaged: expected the start of a tensor")
        name = abi.dtype_name(abi.DataType(code, bits, lanes)) + (f"x{lanes}" if lanes != 1 else "")
        # Old releases of TVM wrote bool as an unsigned integer of one bit, in a whole byte.
        name = "bool" if name == "uint1" else name
        if name not in abi.DTYPES:
            raise ArgumentError(f"its dtype is {name}, expected one of {', '.join(abi.DTYPES)}")
        shape, dtype = self.unpack(struct.Struct(f"<{ndim}q")), abi.numpy_dtype(name)
        data = self.sized()
        possible = all(size >= 0 for size in shape) and math.prod(filter(None, shape)) < 2**60
        if not possible or len(data) != math.prod(shape) * dtype.itemsize:
            raise ArgumentError(f"it has {len(data):,} bytes, which do not fit {name}{list(shape)}")
        return tensor(np.frombuffer(data, dtype).reshape(shape))
