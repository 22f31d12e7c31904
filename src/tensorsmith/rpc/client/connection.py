"""A client's requests and their replies, one at a time."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from tensorsmith.common.errors import Error, RemoteError, RemoteTimeoutError, UnsupportedError
from tensorsmith.rpc import failures, limits
from tensorsmith.rpc.channel import Channel, MalformedError
from tensorsmith.rpc.packets import (
    NOTHING_RETURNED,
    U64,
    VERSION,
    Code,
    Handle,
    Packet,
    Stream,
    blob,
    frame,
    sequence,
)

T = TypeVar("T")

_PATIENCE_SECONDS = 60.0
_FAREWELL_SECONDS = 2.0


class Connection:
    """It closes with its last reference. `timeout` is how long a reply may take to begin."""

    def __init__(
        self, channel: Channel, timeout: float, after_closing: Callable[[], None] | None = None
    ) -> None:
        self.peer = channel.peer
        self.timeout = timeout
        self._channel = channel
        self._lock = threading.Lock()
        self._close = weakref.finalize(self, _close, channel, after_closing)
        # At exit a daemon thread may be in a request, and the server notices the hang-up anyway.
        self._close.atexit = False
        self._ending = ""
        self._functions: dict[str, int] = {}
        # The collector can strike in the middle of a request, so what it frees waits for the next.
        self._garbage: deque[bytes] = deque()
        channel.patience = min(timeout, _PATIENCE_SECONDS)
        try:
            self.exchange(frame(Code.INIT, blob(VERSION) + sequence([])))
        except Error as error:
            self.close()
            # A None had the tag of today's handles, and a string another layout.
            if isinstance(error, MalformedError):
                raise RemoteError(f"{self.peer} {failures.OLDER}") from None
            raise

    def close(self) -> None:
        """End the session. A request that another thread is waiting on fails."""
        self._ending = self._ending or "it was closed"
        if self._lock.locked():
            self._channel.hang_up()
        with self._lock:
            self._close()

    def find(self, name: str) -> int:
        """The handle of a server's function, or 0."""
        if name not in self._functions:
            found = self.system_call(Code.FIND, name)
            self._functions[name] = 0 if found is None else self.expect(found, Handle).number
        return self._functions[name]

    def call(self, function: int | str, *arguments: Any) -> Any:
        if isinstance(function, str):
            if not (number := self.find(function)):
                raise UnsupportedError(f"{self.peer} has no function {function}")
            function = number
        tail = arguments[-1] if arguments and isinstance(arguments[-1], Stream) else None
        body = U64.pack(function) + sequence(arguments)
        reply = self.exchange(frame(Code.CALL, body, tail.size if tail else 0), tail)
        return reply[1] if len(reply) > 1 else None

    def ask(self, kind: type[T], function: str, *arguments: Any) -> T:
        return self.expect(self.call(function, *arguments), kind)

    def system_call(self, code: Code, *arguments: Any) -> Any:
        return next(iter(self.exchange(frame(code, sequence(arguments)))), None)

    def expect(self, value: Any, kind: type[T]) -> T:
        if not isinstance(value, kind):
            found = type(value).__name__
            raise MalformedError(f"{self.peer} replied with a {found}, expected a {kind.__name__}")
        return value

    def discard_with(self, owner: object, code: Code, *arguments: Any) -> None:
        """Make this system call once `owner` is gone."""
        request = frame(code, sequence(arguments))
        weakref.finalize(owner, self._garbage.append, request).atexit = False

    def exchange(
        self, request: bytes, tail: Stream | None = None, into: memoryview | None = None
    ) -> list[Any]:
        """The values of the reply. If it is a tensor's data, that goes `into` a buffer."""
        with self._lock:
            if self._ending:
                raise RemoteError(f"the session with {self.peer} is over: {self._ending}")
            try:
                while self._garbage:
                    self._exchange(self._garbage.popleft(), None, None)
                reply = self._exchange(request, tail, into)
            except BaseException as error:
                # After Ctrl-C too: the reply would be taken for that of the next request.
                self._ending = self._ending or str(error) or "it was interrupted"
                self._channel.hang_up()
                self._close()
                raise
        if isinstance(reply, Error):
            raise reply
        return reply

    def _exchange(
        self, request: bytes, tail: Stream | None, into: memoryview | None
    ) -> list[Any] | Error:
        """Gives an error that the session survives, and raises any other."""
        channel = self._channel
        try:
            channel.write(request)
            if tail:
                for chunk in tail.chunks:
                    channel.write(chunk)
        except RemoteError:
            # A server that has ended the session may have said why.
            if channel.pending or channel.is_readable(0):
                self._read(None)
            raise
        try:
            arrived = channel.begin(self.timeout)
        except RemoteTimeoutError:
            cause = f"{self.peer} did not answer in {self.timeout:.4g} s"
            raise RemoteTimeoutError(cause, hint="if it needs longer, raise `timeout`") from None
        if arrived == NOTHING_RETURNED and into is None:
            channel.pending = b""
            return []
        return self._read(into)

    def _read(self, into: memoryview | None) -> list[Any] | Error:
        packet = Packet(self._channel, limits.REPLY_BYTES)
        if packet.code == Code.DATA and into is not None:
            packet.read_into(into)
            return []
        if packet.code != Code.EXCEPTION and (packet.code != Code.RETURN or into is not None):
            raise packet.malformed(f"it has the unexpected code {packet.code}")
        values = [packet.contents() if item is packet else item for item in packet.values()]
        if packet.code == Code.RETURN:
            return values
        error = failures.from_message(self.expect(next(iter(values), None), str))
        if isinstance(error, RemoteError):
            error.origin = self.peer
            raise error
        return error


def _close(channel: Channel, afterwards: Callable[[], None] | None) -> None:
    """The server hangs up once it has cleared up, so the device is free when this returns."""
    channel.patience = _FAREWELL_SECONDS
    with channel, suppress(RemoteError):
        channel.write(frame(Code.SHUTDOWN))
        channel.is_readable(_FAREWELL_SECONDS)
    if afterwards:
        afterwards()
