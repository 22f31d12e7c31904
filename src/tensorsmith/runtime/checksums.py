"""The checksums of a library. docs/reference/formats.md describes them.

Users strip, rename and sign libraries, so the code and data have one and the rest has another.
"""

from __future__ import annotations

import hashlib
import mmap
import operator
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from typing import BinaryIO, Literal, TypeAlias

from tensorsmith.common.errors import LibraryError, accessing
from tensorsmith.common.files import StrPath
from tensorsmith.runtime.description import HEADER, MAGIC
from tensorsmith.runtime.native_headers import UNREADABLE, Layout, layout_of, signed_pages

# What a checksum vouches for.
Covered: TypeAlias = Literal["file", "code and data", "nothing"]

# Between two marks: the parity of the headers, and the CRCs of the rest and of the contents.
_SEAL = struct.Struct("<8sQII8s")
_OPENING, _CLOSING = b"checksum", b"\x89sealed\n"
_PIECE = 1 << 20
# This follows the description until the library is linked.
BLANK_SEAL = _SEAL.pack(_OPENING, 0, 0, 0, b"")


def seal(file: BinaryIO) -> None:
    """Fill in the length and the checksums of a linked library, which is open for update."""
    file.flush()
    with mmap.mmap(file.fileno(), 0) as data:
        record, layout = _record(data), layout_of(data)
        assert layout is not None
        if data[record.stop : record.stop + len(_OPENING)] != _OPENING:
            return
        HEADER.pack_into(
            data, record.start, *HEADER.unpack_from(data, record.start)[:-1], len(data)
        )
        parity, rest = _parity(data, layout), _rest_crc(data, layout, record)
        contents = _contents_crc(data, layout, record, parity, rest)
        _SEAL.pack_into(data, record.stop, _OPENING, parity, rest, contents, _CLOSING)
        for place, digest in _page_hashes(data):
            data[place] = digest


def verify(file: BinaryIO, label: StrPath) -> Covered:
    """Read all of a library that `read_description` accepted, and refuse it if it is damaged."""
    with (
        accessing(label),
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        suppress(*UNREADABLE),
    ):
        if covered := _covered(data):
            return covered
    raise LibraryError(
        f"{label} is damaged: its checksum does not match", hint="copy or compile it again"
    )


def _covered(data: mmap.mmap) -> Covered | None:
    record, layout = _record(data), layout_of(data)
    assert layout is not None
    length = HEADER.unpack_from(data, record.start)[-1]
    opening, parity, rest, contents, closing = _SEAL.unpack_from(data, record.stop)
    # Each mark tells of a seal whose other mark is damaged.
    if closing != _CLOSING and not (opening == _OPENING and length):
        return "nothing"
    found = opening, _contents_crc(data, layout, record, parity, rest), closing
    if found != (_OPENING, contents, _CLOSING):
        return None
    if length != len(data) or (parity ^ _parity(data, layout)).bit_count() > 1:
        return "code and data"
    is_signed_right = all(data[place] == digest for place, digest in _page_hashes(data))
    return "file" if is_signed_right and rest == _rest_crc(data, layout, record) else None


def _record(data: mmap.mmap) -> range:
    """The header, the description and its zero byte. The seal comes next."""
    start = data.find(MAGIC)
    return range(start, start + HEADER.size + HEADER.unpack_from(data, start)[2] + 1)


def _with_seal(record: range) -> range:
    return range(record.start, record.stop + _SEAL.size)


def _contents_crc(data: mmap.mmap, layout: Layout, record: range, parity: int, rest: int) -> int:
    parts = (part for span in layout.contents for part in _outside(span, [_with_seal(record)]))
    return zlib.crc32(struct.pack("<QI", parity, rest), _crc(data, [record, *parts]))


def _rest_crc(data: mmap.mmap, layout: Layout, record: range) -> int:
    """A signature covers the seal, so the seal cannot cover the signature's hashes."""
    holes = [_with_seal(record), *layout.contents, *(place for _, place in signed_pages(data))]
    return _crc(data, _outside(range(len(data)), holes))


def _parity(data: mmap.mmap, layout: Layout) -> int:
    """One flipped bit changes one bit of this, and a tool's edit changes many."""
    words = (int.from_bytes(data[at : at + 8], "little") for at in layout.headers[::8])
    return reduce(operator.xor, words, 0)


def _page_hashes(data: mmap.mmap) -> Iterator[tuple[slice, bytes]]:
    for page, place in signed_pages(data):
        yield slice(place.start, place.stop), hashlib.sha256(data[page.start : page.stop]).digest()


def _outside(span: range, holes: Iterable[range]) -> Iterator[range]:
    at = span.start
    for hole in sorted(filter(None, holes), key=lambda hole: hole.start):
        yield range(at, min(hole.start, span.stop))
        at = max(at, hole.stop)
    yield range(at, span.stop)


def _crc(data: mmap.mmap, spans: Iterable[range]) -> int:
    crc = 0
    for span in spans:
        for at in range(span.start, min(span.stop, len(data)), _PIECE):
            crc = zlib.crc32(data[at : min(at + _PIECE, span.stop)], crc)
            # What has been read would otherwise count as a second copy of the weights.
            data.madvise(mmap.MADV_DONTNEED)
    return crc
