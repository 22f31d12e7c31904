"""The tracker's protocol, as its clients and its devices speak it: a length, then JSON."""

from __future__ import annotations

import ipaddress
import json
import secrets
import time
from enum import IntEnum
from typing import Any

from tensorsmith.common.errors import RemoteError
from tensorsmith.rpc import limits
from tensorsmith.rpc.addresses import Endpoint
from tensorsmith.rpc.channel import Channel, MalformedError, dial
from tensorsmith.rpc.greetings import WORD
from tensorsmith.rpc.listening import MAY_BE_REFUSED, log

MAGIC = WORD.pack(0x2F271)
SUCCESS, FAILURE = 0, -1
REFRESH_SECONDS = 1.0
# A client that has been given a device has this long to arrive.
_CLAIM_SECONDS = 5.0


class Request(IntEnum):
    PING = 1
    STOP = 2
    OFFER = 3
    DEVICE = 4
    DESCRIBE = 5
    SUMMARY = 6
    OPEN_OFFERS = 7


def encode_message(message: Any) -> bytes:
    text = json.dumps(message).encode()
    return WORD.pack(len(text)) + text


def read_message(channel: Channel, timeout: float, most_bytes: int) -> Any:
    channel.begin(timeout)
    (length,) = WORD.unpack(channel.read(WORD.size))
    if not 0 < length <= most_bytes:
        raise MalformedError(f"{channel.peer} sent a message of {length:,} bytes")
    try:
        return json.loads(channel.read(length))
    except (ValueError, RecursionError):
        raise MalformedError(f"{channel.peer} sent a message that is not JSON") from None


def dial_tracker(place: Endpoint) -> Channel:
    channel = dial(place, "tracker")
    try:
        channel.write(MAGIC)
        if channel.read(len(MAGIC)) == MAGIC:
            return channel
    except RemoteError as error:
        channel.close()
        error.hint = f"it may be no tracker, or {MAY_BE_REFUSED}"
        raise
    channel.close()
    raise MalformedError(f"{place} is not a tracker")


def ask(channel: Channel, *request: Any, timeout: float | None = None) -> Any:
    channel.write(encode_message(request))
    return read_message(channel, timeout or limits.STALL_SECONDS, limits.REPLY_BYTES)


class Listing:
    """Keeps a device that is reached at `door` listed at a tracker, through the tracker's restarts.

    While the device `is_free`, one use of it is on offer, to the client that gives `match`.
    """

    def __init__(self, tracker: Endpoint, key: str, door: Endpoint) -> None:
        self.is_free = True
        self.match: str | None = None
        self._tracker = tracker
        self._key = key
        self._port = door.port
        # Given no host, a tracker takes the one that it hears from.
        self._host = None if ipaddress.ip_address(door.host).is_unspecified else door.host
        self._channel: Channel | None = None
        self._last_open = 0.0
        self._complaint = ""

    def claim(self, match: str) -> bool:
        """Whether `match` is what is on offer. If so, the device is no longer free."""
        if not self.is_free or match != self.match:
            return False
        self.is_free, self.match = False, None
        return True

    def refresh(self) -> None:
        """To be called every `REFRESH_SECONDS`, and when the device becomes free."""
        try:
            channel = self._channel or self._join()
            offers = ask(channel, Request.OPEN_OFFERS)
            if isinstance(offers, list) and self.match in offers:
                self._last_open = time.monotonic()
            elif self.is_free and (self.match is None or self._is_unclaimed()):
                self.match = f"{self._key}:{secrets.token_hex(8)}"
                self._last_open = time.monotonic()
                self._tell(Request.OFFER, self._key, (self._port, self.match), self._host)
            self._complaint = ""
        except RemoteError as error:
            self.close()
            if self._complaint != str(error):
                self._complaint = str(error)
                log.warning("%s; trying again", error)

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def _is_unclaimed(self) -> bool:
        return time.monotonic() - self._last_open > _CLAIM_SECONDS + REFRESH_SECONDS

    def _join(self) -> Channel:
        self._channel, self.match = dial_tracker(self._tracker), None
        about = {"key": f"server:{self._key}", "addr": (self._host, self._port)}
        self._tell(Request.DESCRIBE, about)
        return self._channel

    def _tell(self, *request: Any) -> None:
        assert self._channel
        if ask(self._channel, *request) != SUCCESS:
            hint = "its --allow must name the address that --host gives here"
            raise RemoteError(f"{self._channel.peer} refuses this device", hint=hint)
