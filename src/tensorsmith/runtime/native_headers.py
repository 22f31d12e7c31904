"""Where the parts of a native library lie, by its own headers, which `strip` keeps right.

On a damaged file these may raise one of `UNREADABLE`.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

UNREADABLE = (struct.error, IndexError, OverflowError)

_SEGMENT, _CODE_SIGNATURE = 0x19, 0x1D


class Layout(NamedTuple):
    """`length` is the least that the headers allow.

    `contents` are the code and the data, which tools that strip, rename or sign leave as they are.
    `last` is never all zeros, and all that is loaded lies before it. A tool that keeps the file's
    length changes `headers`.
    """

    length: int
    contents: list[range]
    last: range = range(0)
    headers: range = range(0)


def layout_of(data: mmap.mmap) -> Layout | None:
    """None if `data` is no native library."""
    for magic, read in _FORMATS.items():
        if data[: len(magic)] == magic:
            try:
                return read(data)
            except UNREADABLE:
                return Layout(len(data) + 1, [])
    return None


def _span(start: int, size: int) -> range:
    return range(start, start + size)


def _elf(data: mmap.mmap) -> Layout:
    """Linkers put the table of sections last, and its last entry ends with an alignment."""
    program_bits, relocations, allocated = 1, 4, 0x2
    table, entry_bytes, entries = struct.unpack_from("<40xQ10xHH2x", data)
    end = table + entry_bytes * entries
    if end > len(data) or not entries:
        return Layout(end, [])
    rows = [struct.unpack_from("<4xIQQQQ", data, table + entry_bytes * n) for n in range(entries)]
    contents = [
        _span(offset, size)
        for kind, flags, _, offset, size in sorted(rows, key=lambda row: row[2])
        if kind in (program_bits, relocations) and flags & allocated
    ]
    return Layout(end, contents, range(end - 16, end), range(40, 64))


def _load_commands(data: mmap.mmap, kind: int) -> Iterator[int]:
    count, commands_bytes = struct.unpack_from("<16xII", data)
    at = 32
    for _ in range(min(count, commands_bytes // 8)):
        command, size = struct.unpack_from("<II", data, at)
        if command == kind:
            yield at
        at += max(size, 8)


def _mach_o(data: mmap.mmap) -> Layout:
    """The names of the symbols come last, or else a signature, which spare room may follow."""
    end, contents = 32 + struct.unpack_from("<20xI", data)[0], []
    for at in _load_commands(data, _SEGMENT):
        start, size, count = struct.unpack_from("<40xQQ8xI", data, at)
        end = max(end, start + size)
        sections = (struct.unpack_from("<40xQI", data, at + 72 + 80 * n) for n in range(count))
        contents += [_span(offset, size) for size, offset in sections if offset and size]
    if end > len(data):
        return Layout(end, [])
    stop = end
    if (signature := _signature(data)) is not None:
        stop = signature + (struct.unpack_from(">4xI", data, signature)[0] or 32)
    return Layout(end, contents, range(stop - 32, stop), _before(contents))


def _signature(data: mmap.mmap) -> int | None:
    commands = _load_commands(data, _CODE_SIGNATURE)
    return next((struct.unpack_from("<8xI", data, at)[0] for at in commands), None)


def signed_pages(data: mmap.mmap) -> Iterator[tuple[range, range]]:
    """For the signature that a linker gave a Mach-O file: each page, and where its SHA-256 is."""
    if data[:4] == _MACH_O and (signature := _signature(data)) is not None:
        directory = signature + struct.unpack_from(">16xI", data, signature)[0]
        hashes, limit, size, bits = struct.unpack_from(">16xI12xIB2xB", data, directory)
        for at, start in enumerate(range(0, min(limit, len(data)), 1 << max(bits, 12))):
            page = range(start, min(start + (1 << bits), limit))
            yield page, _span(directory + hashes + size * at, size)


def _pe(data: mmap.mmap) -> Layout:
    (header,) = struct.unpack_from("<60xI", data)
    count, optional_bytes = struct.unpack_from("<6xH12xH", data, header)
    table = header + 24 + optional_bytes
    rows = [struct.unpack_from("<8xI4xII", data, table + 40 * at) for at in range(count)]
    contents = [_span(start, min(used, size)) for used, size, start in rows if size]
    end = max((start + size for _, size, start in rows), default=table)
    return Layout(end, contents, headers=_before(contents))


def _before(contents: list[range]) -> range:
    return range(min((span.start for span in contents), default=0))


def _wasm(data: mmap.mmap) -> Layout:
    """Each section is a byte and a size in base 128. That of the data comes last."""
    code_section, data_section, at, contents = 10, 11, 8, []
    while True:
        kind, size = data[at], 0
        for shift in range(0, 35, 7):
            at += 1
            size |= (data[at] & 0x7F) << shift
            if data[at] < 0x80:
                break
        if kind in (code_section, data_section):
            contents.append(_span(at + 1, size))
        at += 1 + size
        if kind == data_section or at > len(data):
            return Layout(at, contents)


_MACH_O = b"\xcf\xfa\xed\xfe"
_FORMATS: dict[bytes, Callable[[mmap.mmap], Layout]] = {
    b"\x7fELF": _elf,
    _MACH_O: _mach_o,
    b"MZ": _pe,
    b"\0asm": _wasm,
}
