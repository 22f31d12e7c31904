"""Joins clients to servers that can only dial out, such as phones, and relays their bytes."""

from __future__ import annotations

import socket
import threading
import time
from dataclasses import dataclass
from typing import NoReturn

from tensorsmith.rpc import limits
from tensorsmith.rpc.addresses import Endpoint
from tensorsmith.rpc.channel import Channel
from tensorsmith.rpc.greetings import DUPLICATE, MISMATCH, WORD, Greeting, read_greeting
from tensorsmith.rpc.listening import Door, log
from tensorsmith.rpc.tracking import REFRESH_SECONDS, Listing


@dataclass(eq=False)
class _Party:
    """`partner` is this party's own copy of the other's socket, so each thread closes its own."""

    channel: Channel
    greeting: Greeting
    listing: Listing | None
    partner: Channel | None = None

    def takes(self, other: _Party) -> bool:
        """Whether this waiting party is the one for `other`."""
        if self.greeting.role == other.greeting.role:
            return False
        key = other.greeting.key
        return self.listing.claim(key) if self.listing else key == self.greeting.key


class _Switchboard:
    def __init__(self, door: Door, tracker: Endpoint | None) -> None:
        self._door = door
        self._tracker = tracker
        self._lock = threading.Lock()
        self._waiting: list[_Party] = []

    def serve(self, channel: Channel, _: Endpoint) -> None:
        greeting, listing = read_greeting(channel), None
        if self._tracker and greeting.role == "server":
            listing = Listing(self._tracker, greeting.key, self._door.endpoint)
        party = _Party(channel, greeting, listing)
        try:
            if refusal := self._admit(party):
                channel.write(WORD.pack(refusal))
            elif partner := party.partner or self._await_partner(party):
                _relay(channel, partner)
            else:
                channel.write(WORD.pack(MISMATCH))
        finally:
            self._withdraw(party)
            if party.partner:
                party.partner.hang_up()
                party.partner.close()
            if listing:
                listing.close()

    def _admit(self, party: _Party) -> int | None:
        """Pair `party` or let it wait, or else give the reason to refuse it."""
        role, key, _ = party.greeting
        if role not in ("client", "server") or not key:
            return MISMATCH
        with self._lock:
            if other := next((one for one in self._waiting if one.takes(party)), None):
                self._waiting.remove(other)
                party.partner, other.partner = _copy(other.channel), _copy(party.channel)
            elif self._tracker and role == "client":
                return MISMATCH
            elif not self._tracker and any(x.greeting[:2] == (role, key) for x in self._waiting):
                return DUPLICATE
            else:
                self._waiting.append(party)
                return None
        log.info("joining %s and %s for the key %r", party.channel.peer, other.channel.peer, key)
        # The one that waited is told last, since its thread relays whatever it says at once.
        party.channel.write(other.greeting.encode())
        party.partner.write(party.greeting.encode())
        return None

    def _await_partner(self, party: _Party) -> Channel | None:
        is_server = party.greeting.role == "server"
        deadline = time.monotonic() + (limits.IDLE_SECONDS if is_server else limits.PAIRING_SECONDS)
        while not party.partner and time.monotonic() < deadline:
            if party.listing:
                party.listing.refresh()
            # It speaks once it has a partner. Before that, it can only have hung up.
            if party.channel.pending or party.channel.is_readable(REFRESH_SECONDS):
                break
        self._withdraw(party)
        return party.partner

    def _withdraw(self, party: _Party) -> None:
        with self._lock:
            if party in self._waiting:
                self._waiting.remove(party)


def _copy(channel: Channel) -> Channel:
    assert isinstance(channel.source, socket.socket)
    return Channel(channel.peer, channel.source.dup(), patience=limits.REPLY_SECONDS)


def _relay(source: Channel, sink: Channel) -> NoReturn:
    while True:
        data, source.pending = source.begin(limits.IDLE_SECONDS), b""
        sink.write(data)


def run_proxy(door: Door, tracker: Endpoint | None) -> NoReturn:
    door.serve_in_threads(_Switchboard(door, tracker).serve)
