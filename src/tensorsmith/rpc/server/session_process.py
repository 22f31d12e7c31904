"""Answers one client's requests, in the process that its code may crash."""

from __future__ import annotations

import mmap
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tensorsmith.common.errors import Error, OutOfMemoryError, RemoteError
from tensorsmith.rpc import failures
from tensorsmith.rpc.channel import Channel
from tensorsmith.rpc.packets import (
    NOTHING_RETURNED,
    U64,
    VERSION,
    Code,
    Packet,
    Stream,
    Tag,
    frame,
    send,
    sequence,
)
from tensorsmith.rpc.server.library import Kernel, Library
from tensorsmith.rpc.server.service import Service

_MOST_BOUND_CALLS = 64
_RESULT_TAGS = {
    type(None): Tag.NONE,
    int: Tag.INT,
    str: Tag.OWNED_STRING,
    bytes: Tag.OWNED_BYTES,
    Stream: Tag.OWNED_BYTES,
}


class Activity:
    """What a worker is doing, in memory that it shares with its supervisor."""

    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, 16)).cast("d")

    def work(self) -> None:
        self._cells[0] = time.monotonic()

    def rest(self, *, is_sending: bool = False) -> None:
        self._cells[0], self._cells[1] = 0, is_sending

    @property
    def working_since(self) -> float | None:
        return self._cells[0] or None

    @property
    def is_sending(self) -> bool:
        return bool(self._cells[1])


class Worker:
    def __init__(self, channel: Channel, activity: Activity, idle_seconds: float) -> None:
        self._channel = channel
        self._activity = activity
        self._idle_seconds = idle_seconds
        self._service = Service()
        # Loops repeat the very same request, which then needs no decoding and no checking.
        self._bound: dict[bytes, Callable[[], None]] = {}

    def serve(self) -> None:
        """Until the client leaves. Raises what ended the session otherwise."""
        channel = self._channel
        try:
            if self._initialise():
                while self._answer(channel.begin(self._idle_seconds)):
                    pass
        except RemoteError as error:
            if not self._activity.is_sending:
                with suppress(RemoteError):
                    channel.write(failures.exception(error))
            raise

    def _initialise(self) -> bool:
        packet = Packet(self._channel)
        if packet.code != Code.INIT:
            raise packet.malformed("a session must begin with its version")
        if packet.blob() == VERSION:
            if packet.values():
                raise RemoteError("this server opens no connections to other servers")
            # No values are the same bytes in the older encoding, whose client so gets far enough
            # to be told what is wrong.
            self._channel.write(frame(Code.RETURN, sequence([])))
            if not failures.is_older(self._channel.begin(self._idle_seconds)):
                return True
        self._channel.write(failures.refusal_of_older())
        return False

    def _answer(self, arrived: bytes) -> bool:
        """Serve the request that starts with `arrived`, unless it is the last."""
        channel, activity, packet = self._channel, self._activity, None
        activity.work()
        try:
            if call := self._bound.get(arrived):
                channel.pending = b""
                call()
                reply: bytes | tuple[Code, bytes, Stream] = NOTHING_RETURNED
            elif (packet := Packet(channel)).code == Code.SHUTDOWN:
                return False
            else:
                reply = self._dispatch(packet, arrived)
        except RemoteError:
            raise
        except Error as error:
            reply = failures.exception(error)
        except MemoryError:
            reply = failures.exception(OutOfMemoryError("the device is out of memory"))
        for _ in packet.chunks() if packet else ():
            pass  # The rest of a request that was refused.
        activity.rest(is_sending=True)
        if isinstance(reply, bytes):
            channel.write(reply)
        else:
            send(channel, *reply)
        activity.rest()
        return True

    def _dispatch(self, packet: Packet, arrived: bytes) -> bytes | tuple[Code, bytes, Stream]:
        service = self._service
        if packet.code == Code.CALL:
            (number,), values = packet.unpack(U64), packet.values()
            callee, arguments = service.callee(number), list(map(service.resolve, values))
            if not isinstance(callee, Kernel):
                return self._result(callee(*arguments))
            call = callee.bind(arguments)
            if len(arrived) == packet.size and len(self._bound) < _MOST_BOUND_CALLS:
                self._bound[arrived] = call
            call()
            return NOTHING_RETURNED
        if packet.code in (Code.READ, Code.WRITE):
            descriptor, (size,) = packet.descriptor(), packet.unpack(U64)
            packet.expect(size if packet.code == Code.WRITE else 0)
            view = service.view(descriptor)
            if packet.code == Code.READ:
                return Code.DATA, b"", Stream.of(view.memory.read(view.start_of(size), size))
            view.memory.write(view.start_of(size), packet)
            return frame(Code.RETURN, sequence([None]))
        if packet.code not in service.system_calls:
            raise packet.malformed(f"it has the unknown code {packet.code}")
        if packet.code in (Code.RELEASE, Code.FREE):
            self._bound.clear()
        return frame(Code.RETURN, sequence([service.system_calls[packet.code](*packet.values())]))

    def _result(self, value: Any) -> bytes | tuple[Code, bytes, Stream]:
        """The reply to a call, which begins with the type of its result."""
        tag = _RESULT_TAGS.get(type(value))
        if tag is None:
            tag = Tag.MODULE if isinstance(value, Library) else Tag.FUNCTION
            value = self._service.keep(value)
        body = sequence([tag, value])
        return (Code.RETURN, body, value) if isinstance(value, Stream) else frame(Code.RETURN, body)
