"""How long a library must be to be whole, by its own headers, which `strip` keeps right."""

from __future__ import annotations

import mmap
import struct


def whole_length(data: mmap.mmap) -> int | None:
    """The least length that the headers of `data` allow, or None if it is no native library."""
    for magic, measure in _FORMATS.items():
        if data[: len(magic)] == magic:
            try:
                return int(measure(data))
            except (struct.error, IndexError):
                return len(data) + 1
    return None


def _elf(data: mmap.mmap) -> int:
    """Linkers put the table of sections last."""
    offset, entry_bytes, entries = struct.unpack_from("<40xQ10xHH2x", data)
    return int(offset + entry_bytes * entries)


def _mach_o(data: mmap.mmap) -> int:
    segment = 0x19
    count, commands_bytes = struct.unpack_from("<16xII", data)
    at, end = 32, 32 + commands_bytes
    for _ in range(min(count, commands_bytes // 8)):
        command, size = struct.unpack_from("<II", data, at)
        if command == segment:
            end = max(end, sum(struct.unpack_from("<40xQQ", data, at)))
        at += max(size, 8)
    return int(end)


def _pe(data: mmap.mmap) -> int:
    (header,) = struct.unpack_from("<60xI", data)
    count, optional_bytes = struct.unpack_from("<6xH12xH", data, header)
    table = header + 24 + optional_bytes
    ends = (sum(struct.unpack_from("<16xII", data, table + 40 * at)) for at in range(count))
    return int(max(ends, default=table))


def _wasm(data: mmap.mmap) -> int:
    """Each section is a byte and a size in base 128. That of the data comes last."""
    data_section, at = 11, 8
    while True:
        kind, size = data[at], 0
        for shift in range(0, 35, 7):
            at += 1
            size |= (data[at] & 0x7F) << shift
            if data[at] < 0x80:
                break
        at += 1 + size
        if kind == data_section or at > len(data):
            return at


_FORMATS = {b"\x7fELF": _elf, b"\xcf\xfa\xed\xfe": _mach_o, b"MZ": _pe, b"\0asm": _wasm}
