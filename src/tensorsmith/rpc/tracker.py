"""Hands out free devices by key: to the highest priority first, and then in order of arrival."""

from __future__ import annotations

import bisect
import itertools
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from tensorsmith.rpc import limits
from tensorsmith.rpc.addresses import Endpoint
from tensorsmith.rpc.channel import Channel, MalformedError
from tensorsmith.rpc.listening import Door
from tensorsmith.rpc.tracking import FAILURE, MAGIC, SUCCESS, Request, encode_message, read_message


@dataclass(eq=False)
class _Peer:
    """A device, a proxy or a client. `offers` maps the match keys that are open to their keys."""

    channel: Channel
    host: str
    about: dict[str, Any] = field(default_factory=dict)
    offers: dict[str, str] = field(default_factory=dict)
    wanted: str | None = None


class _Offer(NamedTuple):
    owner: _Peer
    place: Endpoint
    match: str


class _Wish(NamedTuple):
    urgency: float
    arrival: int
    client: _Peer


@dataclass
class _Queue:
    offers: list[_Offer] = field(default_factory=list)
    wishes: list[_Wish] = field(default_factory=list)


class _Pool:
    def __init__(self, door: Door) -> None:
        self._door = door
        self._lock = threading.Lock()
        self._peers: set[_Peer] = set()
        self._queues: defaultdict[str, _Queue] = defaultdict(_Queue)
        self._arrivals = itertools.count()

    def serve(self, channel: Channel, place: Endpoint) -> None:
        if channel.read(len(MAGIC)) != MAGIC:
            return
        channel.write(MAGIC)
        peer = _Peer(channel, place.host)
        try:
            while True:
                request = read_message(channel, limits.IDLE_SECONDS, limits.TRACKER_REQUEST_BYTES)
                with self._lock:
                    self._peers.add(peer)
                    reply = self._answer(peer, request)
                if reply is not None:
                    channel.write(encode_message(reply))
        finally:
            with self._lock:
                self._forget(peer)

    def _answer(self, peer: _Peer, request: Any) -> Any:
        """None means that the reply is sent when there is a device."""
        match request:
            case _ if peer.wanted is not None:
                raise MalformedError(f"{peer.channel.peer} did not wait for its device")
            case [Request.PING]:
                return SUCCESS
            case [Request.STOP, _]:
                return FAILURE  # Only who started a tracker may stop it.
            case [Request.OFFER, str(key), [int(port), str(match)], *rest] if _short(key, match):
                return self._offer(peer, key, port, match, rest[0] if rest else None)
            case [Request.DEVICE, str(key), _, int(rank) | float(rank)] if _short(key):
                if abs(rank) < 1e100:
                    return self._wish(peer, key, rank)
            case [Request.DESCRIBE, {"key": str(key)} as about] if _short(key):
                peer.about = {"key": key, "addr": _address(about.get("addr"), peer.host)}
                return SUCCESS
            case [Request.SUMMARY]:
                return [SUCCESS, self._summary()]
            case [Request.OPEN_OFFERS]:
                return list(peer.offers)
        raise MalformedError(f"{peer.channel.peer} sent a request that no tracker knows")

    def _offer(self, peer: _Peer, key: str, port: int, match: str, host: Any) -> int:
        # Clients send their code to this address, so it must be one that may take part.
        is_allowed = host is None or (isinstance(host, str) and self._door.allows(host))
        is_new = match not in peer.offers and len(peer.offers) < limits.OFFERS
        if not (is_allowed and is_new and 0 < port < 1 << 16):
            return FAILURE
        peer.offers[match] = key
        self._queues[key].offers.append(_Offer(peer, Endpoint(host or peer.host, port), match))
        self._hand_out(key)
        return SUCCESS

    def _wish(self, peer: _Peer, key: str, priority: float) -> None:
        peer.wanted = key
        bisect.insort(self._queues[key].wishes, _Wish(-priority, next(self._arrivals), peer))
        self._hand_out(key)

    def _hand_out(self, key: str) -> None:
        queue = self._queues[key]
        while queue.offers and queue.wishes:
            offer, client = queue.offers[0], queue.wishes.pop(0).client
            client.wanted = None
            # The whole pool is locked, so a client that cannot take its answer at once loses it.
            if client.channel.try_write(encode_message([SUCCESS, [*offer.place, offer.match]])):
                del queue.offers[0], offer.owner.offers[offer.match]
        if not queue.offers and not queue.wishes:
            del self._queues[key]

    def _forget(self, peer: _Peer) -> None:
        self._peers.discard(peer)
        for key in {*peer.offers.values(), *([] if peer.wanted is None else [peer.wanted])}:
            queue = self._queues[key]
            queue.offers = [offer for offer in queue.offers if offer.owner is not peer]
            queue.wishes = [wish for wish in queue.wishes if wish.client is not peer]
            self._hand_out(key)

    def _summary(self) -> dict[str, Any]:
        servers = [p.about for p in self._peers if p.about.get("key", "").startswith("server:")]
        queues = {about["key"].removeprefix("server:"): _Queue() for about in servers}
        counts = {
            key: {"free": len(queue.offers), "pending": len(queue.wishes)}
            for key, queue in (queues | self._queues).items()
        }
        return {"queue_info": counts, "server_info": servers}


def _short(*texts: str) -> bool:
    return all(len(text) <= limits.GREETING_BYTES for text in texts)


def _address(claimed: Any, host: str) -> list[Any]:
    match claimed:
        case [str() | None as other, int() | str() as port] if _short(other or "", str(port)):
            return [other or host, port]
    return [host, 0]


def run_tracker(door: Door) -> NoReturn:
    door.serve_in_threads(_Pool(door).serve)
