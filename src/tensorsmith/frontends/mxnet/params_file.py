"""Reads MXNet's `.params` files, which share only their suffix with TVM's."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ModelError, UnsupportedError, accessing, originating_in
from tensorsmith.common.files import StrPath, identify, open_file

_LIST_MAGIC = struct.pack("<Q", 0x112)
# Each version of an array's record starts with its own number. The first began with the rank.
_WIDE_SIZES, _WITH_STORAGE, _WITH_SCALARS = range(0xF993FAC8, 0xF993FACB)
_MOST_AXES = 32
_DTYPES = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")


def element_type(code: int) -> str:
    if not 0 <= code < len(_DTYPES):
        raise UnsupportedError(f"MXNet's element type number {code} is not supported")
    return _DTYPES[code]


def read_weights(path: StrPath) -> dict[str, NDArray[Any]]:
    """The arrays by name, without the prefix that tells weights from running statistics."""
    with open_file(path) as file, accessing(path):
        data = file.read()
    if not data.startswith(_LIST_MAGIC):
        kind = identify(data[:512])
        raise ModelError(
            f"{path} does not hold MXNet weights" + (f": it is {kind}" if kind else "")
        )
    reader = _Reader(data)
    with originating_in(str(path)):
        arrays = [reader.array() for _ in range(reader.number("16xQ"))]
        names = [bytes(reader.take(reader.number("Q"))) for _ in range(reader.number("Q"))]
        if len(names) != len(arrays):
            raise ModelError(f"it has {len(arrays)} arrays and {len(names)} names")
    return {
        name.decode(errors="replace").removeprefix("arg:").removeprefix("aux:"): array
        for name, array in zip(names, arrays, strict=True)
        if array is not None
    }


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._rest = memoryview(data)

    def take(self, size: int) -> memoryview:
        if size > len(self._rest):
            raise ModelError("it is cut short or damaged", hint="download or export it again")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def number(self, layout: str) -> int:
        return int(struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))[0])

    def array(self) -> NDArray[Any] | None:
        """None is an array that was never given a value."""
        start = self.number("I")
        if start in (_WITH_STORAGE, _WITH_SCALARS) and self.number("i") != 0:
            raise UnsupportedError(
                "it has a sparse array", hint="convert it with tostype('default')"
            )
        is_wide = start in (_WIDE_SIZES, _WITH_STORAGE, _WITH_SCALARS)
        rank = self.number("i") if is_wide else start
        if rank == (-1 if start == _WITH_SCALARS else 0):
            return None
        if not 0 <= rank <= _MOST_AXES:
            raise ModelError(f"it is damaged: an array has {rank} axes")
        shape = [self.number("q" if is_wide else "I") for _ in range(rank)]
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**60:
            raise ModelError(f"it is damaged: an array has the shape {shape}")
        dtype = np.dtype(element_type(self.number("8xi")))  # after the device that held it
        # The copy is aligned, which the file's arrays need not be.
        data = self.take(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape).copy()
