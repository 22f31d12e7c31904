"""Writes an ELF object that holds only data. An assembler would copy it all into memory, twice."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

PROGBITS, NOTE, _SYMTAB, _STRTAB = 1, 7, 2, 3
ALLOCATED, LARGE = 0x2, 0x10000000

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_IDENTITY = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1
_RELOCATABLE, _GLOBAL_OBJECT, _HIDDEN = 1, 0x11, 2
# Each architecture's number and flags. RISC-V's say compressed instructions and hardware doubles.
_MACHINES = {"x86_64": (62, 0), "aarch64": (183, 0), "riscv64": (243, 0x5)}


@dataclass(frozen=True)
class Section:
    """`write` puts the contents at the end of a file. `symbol` names a place in them."""

    name: str
    kind: int
    flags: int
    alignment: int
    write: Callable[[BinaryIO], object]
    symbol: str
    symbol_offset: int = 0


def write_object(file: BinaryIO, architecture: str, sections: Sequence[Section]) -> None:
    strings, symbols, table = bytearray(1), bytearray(_SYMBOL.size), [bytes(_SECTION.size)]

    def string(text: str) -> int:
        strings.extend(text.encode() + b"\0")
        return len(strings) - len(text) - 1

    def align(alignment: int) -> int:
        file.write(bytes(-file.tell() % alignment))
        return file.tell()

    def add(name: str, kind: int, flags: int, start: int, *rest: int) -> None:
        table.append(_SECTION.pack(string(name), kind, flags, 0, start, file.tell() - start, *rest))

    file.write(bytes(_HEADER.size))
    for section in sections:
        start = align(section.alignment)
        section.write(file)
        place = len(table), section.symbol_offset, 0
        symbols += _SYMBOL.pack(string(section.symbol), _GLOBAL_OBJECT, _HIDDEN, *place)
        add(section.name, section.kind, section.flags, start, 0, 0, section.alignment, 0)
    # Without this empty section, GNU ld would make the program's stack executable.
    add(".note.GNU-stack", PROGBITS, 0, file.tell(), 0, 0, 1, 0)

    start = align(8)
    file.write(symbols)
    add(".symtab", _SYMTAB, 0, start, len(table) + 1, 1, 8, _SYMBOL.size)
    name = string(".strtab")
    table.append(_SECTION.pack(name, _STRTAB, 0, 0, file.tell(), len(strings), 0, 0, 1, 0))
    file.write(strings)

    start = align(8)
    file.writelines(table)
    machine, flags = _MACHINES[architecture]
    sizes = _HEADER.size, 0, 0, _SECTION.size, len(table), len(table) - 1
    file.seek(0)
    file.write(_HEADER.pack(_IDENTITY, _RELOCATABLE, machine, 1, 0, 0, start, flags, *sizes))
