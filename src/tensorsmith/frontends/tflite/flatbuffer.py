"""Reads FlatBuffers and FlexBuffers from a file that may be damaged, so every offset is checked."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ModelError

_FLEX_INTEGERS = {1: "b", 2: "h", 4: "i", 8: "q"}
# By FlexBuffers' number for a type: integers, unsigned integers, floats and booleans.
_FLEX_UNSIGNED = {width: code.upper() for width, code in _FLEX_INTEGERS.items()}
_FLEX_SCALARS = {1: _FLEX_INTEGERS, 2: _FLEX_UNSIGNED, 3: {4: "f", 8: "d"}, 26: _FLEX_UNSIGNED}
_FLEX_MAP = 9
_READS_PER_BYTE = 4


class DamageError(ModelError):
    """The bytes are not what the format says. The reader adds the name of the file."""


class Bytes:
    """Many offsets can lead to one long list, so only a few times the size may be read in all."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._left = _READS_PER_BYTE * len(data)

    def scalar(self, at: int, code: str) -> Any:
        self._require(at, struct.calcsize(code))
        return struct.unpack_from(f"<{code}", self.data, at)[0]

    def array(self, at: int, count: int, code: str) -> NDArray[Any]:
        """A view, which costs nothing however long it is."""
        self._require(at, count * struct.calcsize(code))
        return np.frombuffer(self.data, f"<{code}", count, at)

    def spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise DamageError("its lists overlap")

    def root(self) -> Table:
        return Table(self, self.scalar(0, "I"))

    def _require(self, at: int, size: int) -> None:
        if not 0 <= at <= at + size <= len(self.data):
            raise DamageError(f"it refers to byte {at + size:,}, and has {len(self.data):,}")


@dataclass(frozen=True)
class Table:
    """Fields go by their slots, and types by their codes in `struct`. What is absent is empty."""

    source: Bytes
    at: int

    def scalar(self, slot: int, code: str, default: Any = 0) -> Any:
        field = self._field(slot)
        return self.source.scalar(field, code) if field else default

    def table(self, slot: int) -> Table | None:
        start = self._target(slot)
        return Table(self.source, start) if start else None

    def array(self, slot: int, code: str) -> NDArray[Any]:
        start = self._target(slot)
        return self.source.array(start + 4, start and self.source.scalar(start, "I"), code)

    def numbers(self, slot: int, code: str = "i") -> tuple[Any, ...]:
        array = self.array(slot, code)
        self.source.spend(array.size)
        return tuple(array.tolist())

    def text(self, slot: int) -> str:
        return bytes(self.numbers(slot, "B")).decode(errors="replace")

    def tables(self, slot: int) -> list[Table]:
        first, offsets = self._target(slot) + 4, enumerate(self.numbers(slot, "I"))
        return [Table(self.source, first + 4 * at + offset) for at, offset in offsets]

    def _field(self, slot: int) -> int:
        slots = self.at - self.source.scalar(self.at, "i")
        if 4 + 2 * slot >= self.source.scalar(slots, "H"):
            return 0
        offset: int = self.source.scalar(slots + 4 + 2 * slot, "H")
        return offset and self.at + offset

    def _target(self, slot: int) -> int:
        field = self._field(slot)
        return field and field + int(self.source.scalar(field, "I"))


def flex_numbers(data: bytes) -> dict[str, Any]:
    """The entries of a FlexBuffers map that are single numbers."""
    source = Bytes(data)

    def unsigned(at: int, width: int) -> int:
        if width not in _FLEX_UNSIGNED:
            raise DamageError(f"its options have numbers of {width} bytes")
        return int(source.scalar(at, _FLEX_UNSIGNED[width]))

    def target(at: int, width: int) -> int:
        return at - unsigned(at, width)

    kind, root_width = (unsigned(len(data) - back, 1) for back in (2, 1))
    if kind >> 2 != _FLEX_MAP:
        raise DamageError("its options are not a map")
    values, width = target(len(data) - 2 - root_width, root_width), 1 << (kind & 3)
    keys, key_width = target(values - 3 * width, width), unsigned(values - 2 * width, width)
    count, entries = unsigned(values - width, width), {}
    for at, packed in enumerate(source.array(values + count * width, count, "B").tolist()):
        if code := _FLEX_SCALARS.get(packed >> 2, {}).get(width):
            start = target(keys + at * key_width, key_width)
            key = data[start : data.find(0, start)]
            source.spend(len(key))
            entries[key.decode(errors="replace")] = source.scalar(values + at * width, code)
    return entries
