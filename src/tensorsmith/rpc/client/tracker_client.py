"""A client's side of a tracker."""

from __future__ import annotations

import ipaddress
import socket
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tensorsmith.common.errors import ArgumentError, Error, RemoteError, RemoteTimeoutError
from tensorsmith.rpc import limits
from tensorsmith.rpc.addresses import Endpoint, check_key, endpoint
from tensorsmith.rpc.channel import Channel, MalformedError, check_seconds
from tensorsmith.rpc.client.remote_session import Session, dial_server
from tensorsmith.rpc.greetings import Greeting
from tensorsmith.rpc.listening import log
from tensorsmith.rpc.tracking import Request, ask, dial_tracker, encode_message, read_message

_MOST_DEAD_DEVICES = 8
_RESTART_SECONDS = 30.0
_REDIAL_SECONDS = 0.25
_SUSPICIOUS_SECONDS = 3.0


class Tracker:
    """Each question has a connection of its own, so threads can share this, and a restart of the
    tracker loses nothing but a place in its queue."""

    def __init__(self, place: Endpoint) -> None:
        self._place = place

    def __repr__(self) -> str:
        return f"<tensorsmith.rpc.Tracker at {self._place}>"

    def request(
        self,
        key: str,
        priority: int = 1,
        session_timeout: float = 0,
        *,
        timeout: float = limits.REPLY_SECONDS,
    ) -> Session:
        """Wait up to `timeout` for a free device. Those with a higher `priority` go first.

        The session is as from `connect`.
        """
        check_key(key)
        if not isinstance(priority, int | float) or not abs(priority) < 2**63:
            raise ArgumentError(f"a priority is a number, got {priority!r}")
        check_seconds(session_timeout, "session_timeout", zero_is_none=True)
        deadline = time.monotonic() + check_seconds(timeout, "timeout")
        dead_devices = 0
        while found := self._await_device(key, priority, deadline):
            place, match = found
            greeting = Greeting("client", match, session_timeout)
            try:
                patience = min(timeout, limits.CONNECT_SECONDS)
                return Session(dial_server(place, greeting, patience, timeout))
            except RemoteError:
                dead_devices += 1
                if dead_devices == _MOST_DEAD_DEVICES or time.monotonic() > deadline:
                    raise
        raise RemoteTimeoutError(
            f"the tracker at {self._place} had no free device {key!r} for {timeout:.4g} s",
            hint="`tensorsmith rpc status` lists its devices",
        )

    def summary(self) -> dict[str, Any]:
        """`queue_info` has the numbers `free` and `pending` for each key, and `server_info` the
        `key` and the `addr` of each server."""
        with dial_tracker(self._place) as channel:
            match ask(channel, Request.SUMMARY):
                case [0, {"queue_info": dict(queues), "server_info": list(servers)} as summary]:
                    if all(isinstance(item, dict) for item in (*queues.values(), *servers)):
                        return dict(summary)
        raise MalformedError(f"{channel.peer} sent no summary")

    def text_summary(self) -> str:
        """The table that `tensorsmith rpc status` prints."""
        return as_table(self.summary())

    def _await_device(
        self, key: str, priority: float, deadline: float
    ) -> tuple[Endpoint, str] | None:
        last_heard = time.monotonic()
        while (left := deadline - time.monotonic()) > 0:
            channel = None
            try:
                with dial_tracker(self._place) as channel:
                    channel.write(encode_message([Request.DEVICE, key, "", priority]))
                    if not channel.is_readable(min(left, _SUSPICIOUS_SECONDS)):
                        self._warn_if_unknown(key)
                    if not channel.is_readable(deadline - time.monotonic()):
                        break
                    return _device(channel, read_message(channel, 1, limits.REPLY_BYTES))
            except RemoteError as error:
                last_heard = time.monotonic() if channel else last_heard
                is_gone = time.monotonic() > min(last_heard + _RESTART_SECONDS, deadline - 1)
                if is_gone or isinstance(error, MalformedError):
                    raise
                time.sleep(_REDIAL_SECONDS)
        return None

    def _warn_if_unknown(self, key: str) -> None:
        with suppress(RemoteError):
            if not any(key in str(server.get("key")) for server in self.summary()["server_info"]):
                log.warning("warning: waiting for %r, which no device at the tracker has", key)


def _device(channel: Channel, reply: Any) -> tuple[Endpoint, str]:
    match reply:
        case [0, [str(host), int(port), str(match)]] if match.isprintable():
            assert isinstance(channel.source, socket.socket)
            with suppress(ValueError, OSError):
                # A device on the tracker's own machine is not on ours.
                tracker = channel.source.getpeername()[0]
                if _is_loopback(host) and not _is_loopback(tracker):
                    host = tracker
            with suppress(Error):
                return endpoint(host, port), match
    raise MalformedError(f"{channel.peer} named no device")


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def key_of(server: Mapping[str, Any]) -> str:
    return str(server.get("key")).removeprefix("server:")


def as_table(summary: Mapping[str, Any]) -> str:
    queues, places = summary["queue_info"], defaultdict(list)
    for server in summary["server_info"]:
        address = server.get("addr")
        places[key_of(server)].append(":".join(map(str, address)) if type(address) is list else "?")
    rows: list[tuple[Any, ...]] = [("key", "servers", "free", "waiting", "addresses")]
    for key in sorted({*queues, *places}):
        counts = (queues.get(key, {}).get(name, 0) for name in ("free", "pending"))
        rows.append((key, len(places[key]), *counts, " ".join(sorted(places[key]))))
    # Anyone may name a device, so control codes must not reach the terminal.
    cells = [[x if x.isprintable() else repr(x) for x in map(str, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
