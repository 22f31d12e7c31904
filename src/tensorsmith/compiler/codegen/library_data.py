"""The data of a library: its description and its weights, neither of which passes through C."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from numpy.typing import NDArray

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.common.target import Target
from tensorsmith.compiler.codegen import elf
from tensorsmith.compiler.codegen.c_support import quote
from tensorsmith.compiler.codegen.gpu.image import DeviceImage
from tensorsmith.compiler.codegen.toolchain import Toolchain
from tensorsmith.runtime.checksums import BLANK_SEAL
from tensorsmith.runtime.description import FORMAT_VERSION, HEADER, MAGIC

# Each array with its offset in the block of weights, in increasing order.
Weights: TypeAlias = Sequence[tuple[int, NDArray[Any]]]

_ALIGNMENT = 64
# Code reaches constants by 32-bit offsets, unless the weights can be put out of the way.
_MOST_NEARBY_BYTES = 2 * 10**9
_NOTE_OWNER = b"tensorsmith\0"
# The library looks for this byte, so it notices zeros in place of its tail whoever loads it.
_END_OF_WEIGHTS = b"\xff"

_INCLUDER = r"""#define TS_QUOTED(text) #text
#define TS_TEXT(text) TS_QUOTED(text)
#define TS_LABEL(name) TS_TEXT(__USER_LABEL_PREFIX__) TS_TEXT(name)
#if defined(__APPLE__)
#define TS_DATA(name, elf) ".const\n.private_extern " TS_LABEL(name) "\n"
#elif defined(_WIN32)
#define TS_DATA(name, elf) ".section .rdata, \"dr\"\n"
#elif defined(__wasm__)
#define TS_DATA(name, elf) \
  ".section .rodata." TS_LABEL(name) ", \"\", @\n.hidden " TS_LABEL(name) "\n"
#else
#define TS_DATA(name, elf) ".section " elf "\n.hidden " TS_LABEL(name) "\n"
#endif
#if defined(__wasm__)
#define TS_DATA_END(name, size) ".size " TS_LABEL(name) ", " #size "\n"
#else
#define TS_DATA_END(name, size) ".text\n"
#endif
#define TS_INCLUDE(name, elf, alignment, file, start, size)                                    \
  __asm__(TS_DATA(name, elf) ".balign " #alignment "\n.globl " TS_LABEL(name) "\n" TS_LABEL(name) \
          ":\n.incbin " #file ", " #start ", " #size "\n" TS_DATA_END(name, size))
"""


@dataclass(frozen=True)
class Data:
    """`prefix` goes before the names of the two symbols, `ts_record` and `ts_weights`. A GPU's
    library has `device` code too."""

    description: dict[str, Any]
    weights: Weights
    prefix: str = ""
    device: DeviceImage | None = None

    @property
    def weight_bytes(self) -> int:
        return max((offset + array.nbytes for offset, array in self.weights), default=0)

    def record(self) -> bytes:
        """The description as a reader finds it, padded so that weights could follow."""
        text = json.dumps(self.description).encode()
        record = HEADER.pack(MAGIC, FORMAT_VERSION, len(text), 0) + text + b"\0" + BLANK_SEAL
        return record + bytes(-len(record) % _ALIGNMENT)

    def write_weights(self, file: BinaryIO) -> None:
        start = file.tell()
        for offset, array in self.weights:
            file.write(bytes(start + offset - file.tell()))
            file.write(array.reshape(-1).view("uint8").data)
        file.write(_END_OF_WEIGHTS)

    def write(self, file: BinaryIO) -> None:
        """The file that `includer` names."""
        file.write(self.record())
        self.write_weights(file)

    def includer(self, file_name: str) -> str:
        """C that has the assembler take both symbols from a file."""
        name, start, size = quote(file_name), len(self.record()), self.weight_bytes + 1
        near = quote(".rodata")
        far = quote('.lrodata, "al"') if self.weight_bytes > _MOST_NEARBY_BYTES else near
        return (
            f"{_INCLUDER}"
            f"TS_INCLUDE(ts_record, {near}, 1, {name}, 0, {start});\n"
            f"TS_INCLUDE(ts_weights, {far}, {_ALIGNMENT}, {name}, {start}, {size});\n"
        )


def _has_far_sections(target: Target) -> bool:
    return target.triple.startswith("x86_64-linux")


def check_size(data: Data, target: Target) -> None:
    if data.weight_bytes > _MOST_NEARBY_BYTES and not _has_far_sections(target):
        raise UnsupportedError(
            f"a library for {target.triple} holds at most {_MOST_NEARBY_BYTES:,} bytes of weights, "
            f"and this model has {data.weight_bytes:,}",
            hint="only x86-64 Linux takes more",
        )


def data_object(toolchain: Toolchain, data: Data, prelude: str) -> Path:
    """An object with both symbols. `prelude` is C that renames them as `data.prefix` says."""
    if toolchain.system.format != "ELF":
        with (toolchain.folder / "data.bin").open("wb") as file:
            data.write(file)
        return toolchain.uncached_object("data", prelude + data.includer("data.bin"))
    record = data.record()
    note = struct.pack("<III", len(_NOTE_OWNER), len(record), 1) + _NOTE_OWNER
    far = _has_far_sections(toolchain.target)
    sections = [
        # As a note, the description lies at the start of the file.
        elf.Section(
            *(".note.tensorsmith", elf.NOTE, elf.ALLOCATED, 4),
            write=lambda file: file.write(note + record),
            symbol=f"{data.prefix}ts_record",
            symbol_offset=len(note),
        ),
        elf.Section(
            ".lrodata" if far else ".rodata.weights",
            *(elf.PROGBITS, elf.ALLOCATED | (elf.LARGE if far else 0), _ALIGNMENT),
            write=data.write_weights,
            symbol=f"{data.prefix}ts_weights",
        ),
    ]
    with (toolchain.folder / "data.o").open("wb") as file:
        elf.write_object(file, toolchain.target.processor.architecture, sections)
    return toolchain.folder / "data.o"
