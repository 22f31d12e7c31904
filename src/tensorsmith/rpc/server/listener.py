"""Finds a server's clients: at its own port, through a tracker, or by dialling a proxy."""

from __future__ import annotations

import os
import select
import socket
import time
from collections.abc import Callable, Sequence
from io import FileIO
from typing import NoReturn

from tensorsmith.common.errors import RemoteError
from tensorsmith.rpc import failures, limits
from tensorsmith.rpc.addresses import Endpoint
from tensorsmith.rpc.channel import Channel, dial, milliseconds, reason
from tensorsmith.rpc.greetings import MISMATCH, WORD, Greeting, greet, is_whole, read_greeting
from tensorsmith.rpc.listening import Door, log
from tensorsmith.rpc.server.supervisor import fork, supervise
from tensorsmith.rpc.tracking import REFRESH_SECONDS, Listing
from tensorsmith.rpc.users import Users


class Sessions:
    """The supervisors that are running. Each ends its session when its socket here closes."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.running: dict[socket.socket, int] = {}

    def __enter__(self) -> Sessions:
        return self

    def __exit__(self, *_: object) -> None:
        for pulse in list(self.running):
            self.end(pulse)

    def start(self, channel: Channel, client: Greeting, leave: Callable[[], None]) -> None:
        """`leave` closes what the new process must not inherit."""

        def run(server: socket.socket) -> None:
            leave()
            for pulse in self.running:
                pulse.close()
            supervise(channel, self._timeout, client.timeout, server)

        try:
            process, pulse = fork(run)
        except OSError as error:
            raise RemoteError(f"cannot start a session: {reason(error)}") from None
        self.running[pulse] = process
        log.info("serving %s", channel.peer)

    def end(self, pulse: socket.socket) -> None:
        pulse.close()
        os.waitpid(self.running.pop(pulse), 0)


class Listener:
    """It runs no code of a client's and never waits for one, so none can stop it.

    With a tracker it serves one client at a time, who has the device to itself.
    """

    def __init__(self, door: Door, key: str, tracker: Endpoint | None, sessions: Sessions) -> None:
        self._door = door
        self._key = key
        self._listing = Listing(tracker, key, door.endpoint) if tracker else None
        self._sessions = sessions
        self._deadlines: dict[Channel, float] = {}  # of those who have not greeted yet

    def run(self) -> NoReturn:
        self._door.announce()
        listing, running, refreshed = self._listing, self._sessions.running, -REFRESH_SECONDS
        while True:
            now = time.monotonic()
            if listing and (now - refreshed >= REFRESH_SECONDS or not (listing.is_free or running)):
                listing.is_free, refreshed = not running, now
                listing.refresh()
            sockets = [self._door.socket, *running, *(one.source for one in self._deadlines)]
            ready = _readable(sockets, REFRESH_SECONDS)
            for pulse in [pulse for pulse in running if pulse.fileno() in ready]:
                self._sessions.end(pulse)
            for channel, deadline in list(self._deadlines.items()):
                if now > deadline:
                    self._drop(channel)
                elif channel.source.fileno() in ready:
                    self._hear(channel)
            if self._door.socket.fileno() in ready and (arrival := self._door.accept()):
                if len(self._deadlines) >= limits.ARRIVALS:
                    self._drop(next(iter(self._deadlines)))
                self._deadlines[arrival[0]] = time.monotonic() + limits.STALL_SECONDS

    def _hear(self, channel: Channel) -> None:
        try:
            channel.fill()
            if not is_whole(channel.pending):
                return
            self._admit(channel, read_greeting(channel))
        except RemoteError as error:
            log.warning("%s", error)
        self._drop(channel)

    def _admit(self, channel: Channel, client: Greeting) -> None:
        listing = self._listing
        fits = listing.claim if listing else self._key.__eq__
        if client.role != "client" or not fits(client.key):
            channel.write(WORD.pack(MISMATCH))
            raise RemoteError(f"refused {channel.peer}, who has the wrong key")
        channel.write(Greeting("server", self._key).encode())
        if len(self._sessions.running) >= limits.SESSIONS:
            refusal = RemoteError(f"the server already has {limits.SESSIONS} sessions")
            channel.write(failures.exception(refusal))
            raise refusal

        def leave() -> None:
            self._door.socket.close()
            for other in self._deadlines.keys() - {channel}:
                other.close()
            if listing:
                listing.close()

        self._sessions.start(channel, client, leave)

    def _drop(self, channel: Channel) -> None:
        del self._deadlines[channel]
        channel.close()


def serve_through_proxy(proxy: Endpoint, key: str, users: Users, sessions: Sessions) -> NoReturn:
    print(f"serving through the proxy at {proxy}", flush=True)
    complaint = ""
    while True:
        try:
            with dial(proxy, "proxy") as channel:
                client = greet(channel, Greeting("server", key), limits.IDLE_SECONDS)
                if client.role != "client":
                    raise RemoteError(f"{proxy} is not a proxy")
                _check_proxy(channel, users)
                sessions.start(channel, client, lambda: None)
            (pulse,), complaint = sessions.running, ""
            while not _readable([pulse], limits.IDLE_SECONDS):
                pass  # The supervisor keeps the time.
            sessions.end(pulse)
        except RemoteError as error:
            if complaint != error.cause:
                complaint = error.cause
                log.warning("%s; trying again", complaint)
            time.sleep(REFRESH_SECONDS)


def _check_proxy(channel: Channel, users: Users) -> None:
    """Any user can open a port. Its end of a connection has an owner only once it has answered."""
    assert isinstance(channel.source, socket.socket)
    try:
        users.check(channel.source)
    except RemoteError as error:
        raise RemoteError(f"refused {channel.peer}: {error}") from None


def _readable(sources: Sequence[socket.socket | FileIO], timeout: float) -> set[int]:
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(milliseconds(timeout))}
