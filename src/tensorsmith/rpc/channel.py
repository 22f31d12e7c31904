"""Bytes to and from a peer, over a socket or a pair of pipes. Every wait here has an end."""

from __future__ import annotations

import os
import select
import socket
import time
from contextlib import suppress
from io import FileIO

from tensorsmith.common.errors import ArgumentError, RemoteError, RemoteTimeoutError
from tensorsmith.rpc import limits
from tensorsmith.rpc.addresses import Endpoint

_READ_BYTES = 64 << 10
# A peer that vanishes without a word is noticed after a minute, even in the middle of a reply.
_KEEPALIVE = {
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPALIVE": 10,
    "TCP_KEEPINTVL": 10,
    "TCP_KEEPCNT": 5,
    "TCP_USER_TIMEOUT": 60_000,
}
_SPIN_SECONDS = 100e-6
_MOST_NAPS = 255
_LONGEST_POLL_MS = 2**31 - 1


class MalformedError(RemoteError):
    """The peer has broken the protocol, so nothing more that it sends can be understood."""


class Channel:
    """`pending` holds what has arrived and is not read yet."""

    def __init__(
        self,
        peer: str,
        source: socket.socket | FileIO,
        sink: FileIO | None = None,
        patience: float | None = None,
    ) -> None:
        self.peer = peer
        self.pending = b""
        self.patience = patience or limits.STALL_SECONDS
        self.source = source
        self._sink = sink or source
        self._in, self._out = source.fileno(), self._sink.fileno()
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(self._in, select.POLLIN)
        self._writable.register(self._out, select.POLLOUT)
        self._waited, self._progress = 0.0, 0
        self._naps = self._penalty = 0
        for descriptor in self._in, self._out:
            os.set_blocking(descriptor, False)

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._in = self._out = -1
        self.source.close()
        self._sink.close()

    def hang_up(self) -> None:
        """End the conversation, which wakes any thread that waits on it."""
        if isinstance(self.source, socket.socket):
            with suppress(OSError):
                self.source.shutdown(socket.SHUT_RDWR)

    def is_readable(self, timeout: float) -> bool:
        """Whether more than is `pending` arrives within `timeout`, if only the end."""
        return bool(self._readable.poll(milliseconds(timeout)))

    def begin(self, timeout: float) -> bytes:
        """Wait for the start of a message. Gives `pending`."""
        self._waited = self._progress = 0
        if not self.pending:
            self._naps -= 1
            is_there = self._naps < 0 and self._spin()
            if not is_there and not self._readable.poll(milliseconds(timeout)):
                raise RemoteTimeoutError(f"{self.peer} sent nothing for {timeout:.4g} s")
            self.fill()
        return self.pending

    def fill(self) -> int:
        """Add what has arrived to `pending`, and give its size."""
        try:
            data = os.read(self._in, _READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise self._lost(error) from None
        if not data:
            raise self._lost()
        self.pending += data
        return len(data)

    def read(self, size: int) -> bytes:
        if size > _READ_BYTES:
            self.read_into(memoryview(whole := bytearray(size)))
            return bytes(whole)
        while len(self.pending) < size:
            self._wait(self._readable)
            self._advance(self.fill())
        data, self.pending = self.pending[:size], self.pending[size:]
        return data

    def read_into(self, view: memoryview) -> None:
        done = min(len(view), len(self.pending))
        view[:done], self.pending = self.pending[:done], self.pending[done:]
        while done < len(view):
            try:
                count = os.readv(self._in, [view[done : done + (1 << 30)]])
            except BlockingIOError:
                self._wait(self._readable)
                continue
            except OSError as error:
                raise self._lost(error) from None
            if not count:
                raise self._lost()
            self._advance(count)
            done += count

    def write(self, data: bytes | memoryview) -> None:
        self._waited = self._progress = 0
        while True:
            try:
                count = os.write(self._out, data)
            except BlockingIOError:
                count = 0
            except OSError as error:
                raise self._lost(error) from None
            if count == len(data):
                return
            data = memoryview(data)[count:]
            self._advance(count)
            self._wait(self._writable)

    def try_write(self, data: bytes) -> bool:
        """Write all of `data` without waiting, or else hang up."""
        with suppress(OSError):
            if os.write(self._out, data) == len(data):
                return True
        self.hang_up()
        return False

    def _spin(self) -> bool:
        """Wait a moment awake, since waking up takes longer than a small call. That is of no use
        if the peer is slow or needs this very core, so each failure puts off the next try."""
        poll, end = self._readable.poll, time.monotonic() + _SPIN_SECONDS
        while time.monotonic() < end:
            if poll(0):
                self._penalty -= self._penalty > 0
                return True
        self._naps = self._penalty = min(2 * self._penalty + 1, _MOST_NAPS)
        return False

    def _wait(self, poller: select.poll) -> None:
        """Waits add up until there is real progress, so that a trickle counts as a stall."""
        start, left = time.monotonic(), self.patience - self._waited
        if left < 0 or not poller.poll(milliseconds(left)):
            raise RemoteTimeoutError(f"{self.peer} stalled for {self.patience:.4g} s in a message")
        self._waited += time.monotonic() - start

    def _advance(self, count: int) -> None:
        self._progress += count
        if self._progress >= limits.PROGRESS_BYTES:
            self._waited = self._progress = 0

    def _lost(self, error: OSError | None = None) -> RemoteError:
        if error is None:
            return RemoteError(f"{self.peer} closed the connection")
        return RemoteError(f"lost the connection to {self.peer}: {reason(error)}")


def milliseconds(seconds: float) -> float:
    """A timeout for `poll`, to which a negative one means for ever."""
    return 0 if seconds < 0 else min(seconds * 1e3, _LONGEST_POLL_MS)


def check_seconds(seconds: object, name: str, *, zero_is_none: bool = False) -> float:
    if isinstance(seconds, int | float) and (0 < seconds < 1e9 or (zero_is_none and not seconds)):
        return float(seconds)
    raise ArgumentError(f"{name} must be a positive number of seconds, got {seconds!r}")


def reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()


def over_tcp(connection: socket.socket, peer: str) -> Channel:
    with suppress(OSError):  # The peer may have gone already, which the first read will say.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    connection.setblocking(False)
    return Channel(peer, connection)


def dial(place: Endpoint, role: str) -> Channel:
    peer = f"the {role} at {place}"
    try:
        connection = socket.create_connection(place, limits.CONNECT_SECONDS)
    except (OSError, UnicodeError) as error:
        raise RemoteError(f"cannot reach {peer}: {reason(error)}") from None
    return over_tcp(connection, peer)
