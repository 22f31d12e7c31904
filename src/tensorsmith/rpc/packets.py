"""The packets of a session, and the values in them: TVM's encoding since its release 0.22."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, BinaryIO, NamedTuple

from tensorsmith.common.errors import ArgumentTypeError, RemoteError
from tensorsmith.rpc import limits
from tensorsmith.rpc.channel import Channel, MalformedError

VERSION = b"0.8.0"
I32, U64 = struct.Struct("<i"), struct.Struct("<Q")

_HEADER = struct.Struct("<Qi")
_TENSOR = struct.Struct("<QiiiBBH")  # memory, device type and index, rank, dtype
_INT, _FLOAT, _DTYPE, _DEVICE = map(struct.Struct, ("<q", "<d", "<BBH4x", "<ii"))
_CHUNK_BYTES = 256 << 10


class Code(IntEnum):
    SHUTDOWN = 1
    INIT = 2
    CALL = 3
    RETURN = 4
    EXCEPTION = 5
    READ = 6
    WRITE = 7
    DATA = 8
    FIND = 9
    RELEASE = 10
    SELECT_DEVICE = 11
    ATTRIBUTE = 12
    ALLOCATE_BYTES = 13
    FREE = 14
    SYNCHRONIZE = 15
    COPY = 16
    ALLOCATE = 17
    CREATE_STREAM = 18
    FREE_STREAM = 19
    SET_STREAM = 20
    CURRENT_STREAM = 21


class Tag(IntEnum):
    NONE = 0
    INT = 1
    BOOL = 2
    FLOAT = 3
    HANDLE = 4
    DTYPE = 5
    DEVICE = 6
    TENSOR = 7
    STRING = 8
    BYTES = 9
    SMALL_STRING = 11
    SMALL_BYTES = 12
    OWNED_STRING = 65
    OWNED_BYTES = 66
    FUNCTION = 68
    MODULE = 73
    OBJECT = 115


class Attribute(IntEnum):
    EXISTS = 0
    THREADS = 1
    WARP = 2
    SHARED_BYTES = 3
    VERSION = 4
    NAME = 5
    MULTIPROCESSORS = 7
    BLOCK = 8
    MEMORY_BYTES = 14


class Handle(NamedTuple):
    number: int
    tag: Tag = Tag.HANDLE


class Place(NamedTuple):
    """A device, numbered as in DLPack."""

    type: int
    number: int


class ElementType(NamedTuple):
    code: int
    bits: int
    lanes: int


class Descriptor(NamedTuple):
    """A dense tensor, `offset` bytes into the memory that has the handle `memory`."""

    memory: int
    place: Place
    dtype: ElementType
    shape: tuple[int, ...]
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ((self.dtype.bits * self.dtype.lanes + 7) // 8)

    def encode(self) -> bytes:
        rank = len(self.shape)
        start = _TENSOR.pack(self.memory, *self.place, rank, *self.dtype)
        return start + struct.pack(f"<{rank}qQ", *self.shape, self.offset)


class Stream(NamedTuple):
    """Bytes that end a packet, and are never all in memory at once."""

    size: int
    chunks: Iterable[bytes | memoryview]

    @staticmethod
    def of(data: bytes | memoryview) -> Stream:
        return Stream(len(data), [data])

    @staticmethod
    def from_file(file: BinaryIO) -> Stream:
        """The stream closes `file` once it has been read."""

        def chunks(left: int) -> Iterator[memoryview]:
            with file:
                buffer = memoryview(bytearray(min(left, _CHUNK_BYTES)))
                while left:
                    if not (count := file.readinto(buffer[:left])):  # type: ignore[attr-defined]
                        raise RemoteError(f"{file.name} was cut short while it was being sent")
                    left -= count
                    yield buffer[:count]

        size = file.seek(0, 2)
        file.seek(0)
        return Stream(size, chunks(size))


def encode(value: Any) -> bytes:
    """One value with its tag. Of a stream, all but the contents."""
    match value:
        case None:
            return I32.pack(Tag.NONE)
        case bool():
            return I32.pack(Tag.BOOL) + _INT.pack(value)
        case int():
            return I32.pack(Tag.INT) + _INT.pack(value)
        case float():
            return I32.pack(Tag.FLOAT) + _FLOAT.pack(value)
        case str():
            return I32.pack(Tag.STRING) + blob(value.encode(errors="replace"))
        case bytes():
            return I32.pack(Tag.BYTES) + blob(value)
        case Stream():
            return I32.pack(Tag.BYTES) + U64.pack(value.size)
        case Handle():
            return I32.pack(value.tag) + U64.pack(value.number)
        case Place():
            return I32.pack(Tag.DEVICE) + _DEVICE.pack(*value)
        case ElementType():
            return I32.pack(Tag.DTYPE) + _DTYPE.pack(*value)
        case Descriptor():
            return I32.pack(Tag.TENSOR) + value.encode()
    raise ArgumentTypeError(f"a {type(value).__name__} cannot be sent")


def blob(data: bytes) -> bytes:
    return U64.pack(len(data)) + data


def sequence(values: Sequence[Any]) -> bytes:
    return I32.pack(len(values)) + b"".join(map(encode, values))


def frame(code: int, body: bytes = b"", more: int = 0) -> bytes:
    """A packet, or the start of one that has `more` bytes."""
    return _HEADER.pack(I32.size + len(body) + more, code) + body


def send(channel: Channel, code: int, body: bytes, tail: Stream | None = None) -> None:
    channel.write(frame(code, body, tail.size if tail else 0))
    for chunk in tail.chunks if tail else ():
        channel.write(chunk)


NOTHING_RETURNED = frame(Code.RETURN, sequence([Tag.NONE, None]))


class Packet:
    """A packet that is being read: `left` bytes are still to come.

    Bytes that end a sequence are left unread, and the packet itself stands for them.
    """

    def __init__(self, channel: Channel, inline_bytes: int = limits.INLINE_BYTES) -> None:
        self._channel = channel
        self._allowance = inline_bytes
        self.left = 0
        # The protocol allows empty packets, which mean nothing.
        for _ in range(limits.VALUES):
            self.left = self.left or U64.unpack(channel.read(U64.size))[0]
            if self.left:
                break
        self.size = U64.size + self.left
        if self.left > limits.PACKET_BYTES:
            raise self.malformed(f"it has {self.left:,} bytes, {limits.PACKET_BYTES:,} at most")
        (self.code,) = self.unpack(I32)

    def malformed(self, cause: str) -> MalformedError:
        return MalformedError(f"{self._channel.peer} sent a malformed packet: {cause}")

    def take(self, size: int) -> bytes:
        if size > self.left:
            raise self.malformed("it ends in the middle of a value")
        if size > self._allowance:
            raise self.malformed("its values are too large")
        self._allowance -= size
        self.left -= size
        return self._channel.read(size)

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def blob(self) -> bytes:
        return self.take(*self.unpack(U64))

    def descriptor(self) -> Descriptor:
        memory, kind, index, rank, *dtype = self.unpack(_TENSOR)
        if not 0 <= rank <= limits.AXES:
            raise self.malformed(f"a tensor has the rank {rank}")
        *shape, offset = struct.unpack(f"<{rank}qQ", self.take(8 * rank + 8))
        if min(shape, default=0) < 0:
            raise self.malformed(f"a tensor has the size {min(shape)}")
        return Descriptor(memory, Place(kind, index), ElementType(*dtype), tuple(shape), offset)

    def values(self) -> list[Any]:
        """The sequence that is the rest of the packet."""
        (count,) = self.unpack(I32)
        if not 0 <= count <= limits.VALUES:
            raise self.malformed(f"it has {count:,} values, {limits.VALUES:,} at most")
        values = [self._value(is_last=at == count - 1) for at in range(count)]
        if not values or values[-1] is not self:
            self.expect(0)
        return values

    def expect(self, size: int) -> None:
        if self.left != size:
            raise self.malformed(f"{self.left:,} bytes are left in it, expected {size:,}")

    def read_into(self, view: memoryview) -> None:
        """The rest of the packet, which must fill `view`."""
        self.expect(len(view))
        self.left = 0
        self._channel.read_into(view)

    def chunks(self) -> Iterator[memoryview]:
        """The rest of the packet. Each chunk overwrites the one before."""
        buffer = memoryview(bytearray(min(self.left, _CHUNK_BYTES)))
        while self.left:
            chunk = buffer[: self.left]
            self.left -= len(chunk)
            self._channel.read_into(chunk)
            yield chunk

    def contents(self) -> bytes:
        """The rest of the packet. Memory grows with what arrives, not with what is claimed."""
        return b"".join(map(bytes, self.chunks()))

    def _value(self, *, is_last: bool) -> Any:
        (tag,) = self.unpack(I32)
        if tag in (Tag.SMALL_STRING, Tag.SMALL_BYTES, Tag.OWNED_STRING, Tag.OWNED_BYTES):
            (owner,) = self.unpack(I32)
            if owner not in (Tag.OWNED_STRING, Tag.OWNED_BYTES):
                raise self.malformed(f"a string has the type {owner}")
            tag = Tag.STRING if owner == Tag.OWNED_STRING else Tag.BYTES
        match tag:
            case Tag.NONE:
                return None
            case Tag.INT:
                return self.unpack(_INT)[0]
            case Tag.BOOL:
                return bool(self.unpack(_INT)[0])
            case Tag.FLOAT:
                return self.unpack(_FLOAT)[0]
            case Tag.HANDLE | Tag.FUNCTION | Tag.MODULE:
                return Handle(self.unpack(U64)[0], Tag(tag))
            case Tag.OBJECT:
                self.unpack(I32)
                return Handle(*self.unpack(U64))
            case Tag.DTYPE:
                return ElementType(*self.unpack(_DTYPE))
            case Tag.DEVICE:
                return Place(*self.unpack(_DEVICE))
            case Tag.TENSOR:
                return self.descriptor()
            case Tag.STRING:
                return self.blob().decode(errors="replace")
            case Tag.BYTES if is_last:
                self.expect(*self.unpack(U64))
                return self
            case Tag.BYTES:
                return self.blob()
        raise self.malformed(f"a value has the unknown tag {tag}")
