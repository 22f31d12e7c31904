"""A library's description of itself, read from the file without executing it."""

from __future__ import annotations

import json
import mmap
import os
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from tensorsmith.common.errors import LibraryError, accessing
from tensorsmith.common.files import StrPath, identify, is_native
from tensorsmith.runtime.native_headers import layout_of

FORMAT_VERSION = 1
MAGIC = b"\x89tensorsmith\r\n\x1a\n"
# The magic, the format version, the length of the JSON that follows, and the length of the file.
HEADER = struct.Struct("<16sIIQ")
_AGAIN = "copy or compile it again"


@dataclass(frozen=True)
class Parameter:
    """An input or output. A size is an int, or a string if it is open. A scalar's shape is None.

    An optional input has a default, which it takes when it is None or left out. A classifier's
    output may have `labels`: what its values stand for if they are integers, or else its columns.
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None
    optional: bool = False
    labels: tuple[int | str, ...] = ()

    def __str__(self) -> str:
        sizes = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.name}: {self.dtype}{sizes}" + (" (optional)" if self.optional else "")


@dataclass(frozen=True)
class Signature:
    """A function's parameters, in the order in which a call passes them."""

    name: str
    parameters: tuple[Parameter, ...]
    is_output: tuple[bool, ...]
    state: Mapping[str, str] = field(default_factory=dict)
    in_place: Mapping[str, int] = field(default_factory=dict)  # each with its outermost axis

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        return tuple(p for p, out in zip(self.parameters, self.is_output, strict=True) if not out)

    @property
    def outputs(self) -> tuple[Parameter, ...]:
        return tuple(p for p, out in zip(self.parameters, self.is_output, strict=True) if out)

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"{self.name}({inputs}) -> ({outputs})"


def signatures(description: dict[str, Any]) -> dict[str, Signature]:
    result = {}
    for function in description["functions"]:
        outputs = [(item, True) for item in function["outputs"]]
        items = [(item, False) for item in function["inputs"]] + outputs
        items.sort(key=lambda pair: pair[0]["position"])
        parameters = tuple(_parameter(item) for item, _ in items)
        name, state = function["name"], (function.get("state", {}), function.get("in_place", {}))
        result[name] = Signature(name, parameters, tuple(out for _, out in items), *state)
    return result


def processor_levels(description: dict[str, Any]) -> list[dict[str, Any]]:
    """The `cpu` and the `features` of each processor that it has code for, the least first."""
    return [description["target"], *description["target"].get("upgrades", ())]


def _parameter(item: dict[str, Any]) -> Parameter:
    shape = None if item["shape"] is None else tuple(item["shape"])
    labels = tuple(item.get("labels", ()))
    return Parameter(item["name"], item["dtype"], shape, item.get("optional", False), labels)


def read_description(file: BinaryIO, label: StrPath) -> dict[str, Any]:
    """Check that `file` is a whole library of ours, and return what it says of itself."""
    size = os.fstat(file.fileno()).st_size
    if size == 0:
        raise LibraryError(f"{label} is empty")
    with accessing(label), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        layout = layout_of(data)
        if layout is None:
            raise _foreign(label, data[:512])
        needed, last, start = layout.length, layout.last, data.find(MAGIC)
        if last and not any(data[last.start : last.stop]):
            raise LibraryError(f"{label} is damaged: it ends in zeros", hint=_AGAIN)
        if start < 0 and size >= needed:
            raise _foreign(label, data[:512], by_tvm=data.find(b"__tvm_") >= 0)
        has_header = 0 <= start <= size - HEADER.size
        _, version, length, recorded = HEADER.unpack_from(data, start) if has_header else [0] * 4
        # `strip` shortens a library and leaves it whole. Its own headers then vouch for it.
        is_whole = size >= needed and (size >= recorded or needed > start)
        if not has_header or not is_whole:
            raise LibraryError(
                f"{label} is cut short: it has {size:,} of {max(needed, recorded):,} bytes",
                hint=_AGAIN,
            )
        text = data[start + HEADER.size : start + HEADER.size + length]
    if version > FORMAT_VERSION:
        raise LibraryError(
            f"{label} has format version {version}, expected {FORMAT_VERSION} at most",
            hint="upgrade tensorsmith",
        )
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        description: dict[str, Any] = json.loads(text)
        if signatures(description) and description["target"]["triple"]:
            return description
    raise LibraryError(f"{label} is damaged: its description cannot be read")


def is_library(file: BinaryIO) -> bool:
    """Whether `file`, which is not empty, is one of ours, whole or not."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return is_native(data[:4]) and data.find(MAGIC) >= 0


def _foreign(label: StrPath, head: bytes, *, by_tvm: bool = False) -> LibraryError:
    kind = "a library built by TVM" if by_tvm else identify(head)
    return LibraryError(
        f"{label} is not a tensorsmith library" + (f": it is {kind}" if kind else ""),
        hint="make one with `tensorsmith compile`",
    )
