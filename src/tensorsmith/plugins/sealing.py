"""Merges ELF objects into one, and makes its symbols local, as GNU objcopy would.

Such an object can be linked beside another C++ runtime, or another plugin with the same names.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tensorsmith.common.files import StrPath
from tensorsmith.compiler.codegen.toolchain import Toolchain

_SECTION = np.dtype(
    [
        *(("name", "<u4"), ("type", "<u4"), ("flags", "<u8"), ("address", "<u8")),
        *(("offset", "<u8"), ("size", "<u8"), ("link", "<u4"), ("info", "<u4"), ("rest", "V16")),
    ]
)
_SYMBOL = np.dtype(
    [("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2"), ("rest", "V16")]
)
_RELOCATION = np.dtype([("offset", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_SYMTAB, _RELA, _SYMTAB_SHNDX = 2, 4, 18
_TABLE_OFFSET, _TABLE_LENGTH = 0x28, 0x3C
_KIND_BITS = 0xF


def merge(
    toolchain: Toolchain, parts: Sequence[StrPath], result: Path, keep: Callable[[str], bool]
) -> None:
    """Of the symbols that `parts` define, `result` shows only those that `keep` accepts."""
    # Without groups, no later link can trade a part of this object for its namesake in another.
    # Sections stay apart, since tables for unwinding do not survive being joined end to end.
    options = ("-r", "--unique", "--force-group-allocation", "--strip-debug")
    toolchain.run("ld.lld", *options, *map(str, parts), "-o", result.name)
    _localise(result, keep)


def _localise(path: Path, keep: Callable[[str], bool]) -> None:
    image = bytearray(path.read_bytes())
    start = int.from_bytes(image[_TABLE_OFFSET : _TABLE_OFFSET + 8], "little")
    # A number too large for the header is in the first section's.
    count = int.from_bytes(image[_TABLE_LENGTH : _TABLE_LENGTH + 2], "little")
    count = count or int(np.frombuffer(image, _SECTION, 1, start)["size"][0])
    sections = np.frombuffer(image, _SECTION, count, start)

    def contents(section: np.void, item: np.dtype[np.generic]) -> np.ndarray:
        return np.frombuffer(image, item, section["size"] // item.itemsize, section["offset"])

    (table,) = np.flatnonzero(sections["type"] == _SYMTAB)
    symbols = contents(sections[table], _SYMBOL)
    strings = int(sections[sections[table]["link"]]["offset"])
    for at in range(sections[table]["info"], len(symbols)):
        begin = strings + int(symbols["name"][at])
        name = image[begin : image.index(0, begin)].decode(errors="replace")
        if symbols["section"][at] and not keep(name):
            symbols["info"][at] &= _KIND_BITS
    # Local symbols come first, and relocations name symbols by position.
    is_global = symbols["info"] > _KIND_BITS
    order = np.argsort(is_global, kind="stable")
    symbols[:] = symbols[order]
    sections["info"][table] = np.count_nonzero(~is_global)
    positions = np.argsort(order)
    for section in sections[sections["type"] == _RELA]:
        relocations = contents(section, _RELOCATION)
        relocations["symbol"] = positions[relocations["symbol"]]
    for section in sections[sections["type"] == _SYMTAB_SHNDX]:
        homes = contents(section, np.dtype("<u4"))
        homes[:] = homes[order]
    path.write_bytes(image)
