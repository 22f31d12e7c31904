"""The kernels of a GPU library, as source or as the device's machine code."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Sequence
from typing import NamedTuple

from tensorsmith.common.errors import ArgumentError, LibraryError
from tensorsmith.common.files import StrPath, open_file
from tensorsmith.runtime import abi
from tensorsmith.runtime.description import MAGIC
from tensorsmith.runtime.loader import Instance

SOURCES = ("cu", "cl", "metal")
# What a library can load, with the forms that suit the most devices first.
LOADABLE = ("ptx", "cubin", "metallib", "metal", "cl")


class Code(NamedTuple):
    """`format` is also the suffix of its file. `architecture` is such as 80 for sm_80, or 0."""

    format: str
    architecture: int
    data: bytes


def format_of(path: StrPath) -> str:
    return os.path.splitext(path)[1].removeprefix(".").lower()


def choose(codes: Sequence[Code], formats: Sequence[str]) -> Code:
    for wanted, code in itertools.product(formats, codes):
        if code.format == wanted:
            return code
    held = ", ".join(dict.fromkeys(code.format for code in codes))
    raise ArgumentError(
        f"the device code has no form {' or '.join(map(repr, formats))}", hint=f"it has {held}"
    )


def read_file(path: StrPath) -> Code | None:
    """None unless the suffix is that of device code, and the file is no library."""
    if not isinstance(path, str | os.PathLike) or format_of(path) not in LOADABLE:
        return None
    with open_file(path) as file:
        data = file.read()
    if not data:
        raise LibraryError(f"{path} is empty")
    return None if MAGIC in data else Code(format_of(path), 0, data)


def read_library(table: abi.Devices) -> list[Code]:
    found = itertools.takewhile(bool, map(table.code, itertools.count()))
    return [
        Code(code.format.decode(), code.architecture, ctypes.string_at(code.data, code.size))
        for code in (pointer.contents for pointer in found)
    ]


def attach(instance: Instance, code: Code) -> None:
    if instance.devices is None:
        raise ArgumentError("a library for the CPU takes no device code")
    data = ctypes.cast(ctypes.c_char_p(code.data), ctypes.c_void_p)
    record = abi.DeviceCode(code.format.encode(), code.architecture, data, len(code.data))
    if instance.devices.load_code(instance.handle, record):
        raise instance.error()
