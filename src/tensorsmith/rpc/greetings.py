"""How a connection to a server or a proxy begins: each side says its role and its key."""

from __future__ import annotations

import math
import struct
from contextlib import suppress
from typing import NamedTuple

from tensorsmith.common.errors import RemoteError
from tensorsmith.rpc import limits
from tensorsmith.rpc.channel import Channel, MalformedError

MAGIC, DUPLICATE, MISMATCH = 0xFF271, 0xFF272, 0xFF273
WORD = struct.Struct("<i")


class Greeting(NamedTuple):
    """A client's `timeout` is how long its session may last, or else 0."""

    role: str
    key: str
    timeout: float = 0

    def encode(self) -> bytes:
        # TVM's C++ server takes only whole seconds.
        option = f" -timeout={math.ceil(self.timeout)}" if self.timeout else ""
        text = f"{self.role}:{self.key}{option}".encode()
        return WORD.pack(MAGIC) + WORD.pack(len(text)) + text


def is_whole(data: bytes) -> bool:
    """Whether `read_greeting` can accept or refuse `data` without waiting for more."""
    if len(data) < 2 * WORD.size:
        return not WORD.pack(MAGIC).startswith(data[: WORD.size])
    magic, length = struct.unpack_from("<ii", data)
    return bool(magic != MAGIC or length > limits.GREETING_BYTES or len(data) >= 8 + length)


def read_greeting(channel: Channel) -> Greeting:
    start = channel.pending[: WORD.size]
    if not WORD.pack(MAGIC).startswith(start) or channel.read(WORD.size) != WORD.pack(MAGIC):
        raise MalformedError(f"{channel.peer} does not speak the protocol of an RPC server")
    (length,) = WORD.unpack(channel.read(WORD.size))
    if not 0 <= length <= limits.GREETING_BYTES:
        raise MalformedError(f"{channel.peer} sent a greeting of {length:,} bytes")
    name, *options = channel.read(length).decode(errors="replace").split(" ")
    role, _, key = name.partition(":")
    timeout = 0.0
    for option in options:
        with suppress(ValueError):
            timeout = float(option.removeprefix("-timeout="))
    return Greeting(role, key, timeout if 0 < timeout < 1e9 else 0)


def greet(channel: Channel, greeting: Greeting, timeout: float) -> Greeting:
    """The part of the side that dials. A proxy answers only once it has a partner."""
    channel.write(greeting.encode())
    answer = channel.begin(timeout)[: WORD.size]
    if answer == WORD.pack(MISMATCH):
        raise RemoteError(
            f"{channel.peer} has nothing for the key {greeting.key!r}",
            hint="give the server's key; one that has a tracker is reached through that",
        )
    if answer == WORD.pack(DUPLICATE):
        cause = f"another {greeting.role} with the key {greeting.key!r} is waiting"
        raise RemoteError(f"{cause} at {channel.peer}")
    return read_greeting(channel)
