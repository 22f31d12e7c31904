"""Who may use the server: where it listens, and which requests it reads."""

from __future__ import annotations

import ipaddress
import secrets
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import Request

from tensorsmith.common.errors import ArgumentError
from tensorsmith.text.server.protocol import Refusal

BODY_BYTES = 1 << 20


def listen(host: str, port: int, key: str | None) -> socket.socket:
    if key is not None and not key.strip():
        raise ArgumentError("the key is empty")
    try:
        family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if key is None and not ipaddress.ip_address(place[0]).is_loopback:
            raise ArgumentError(
                f"listening on {host} would let other machines use the model",
                hint="give them a key with --api-key or TENSORSMITH_API_KEY",
            )
        listener = socket.create_server(place, family=family)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"cannot listen on {host}, port {port}: {error}") from None
    # Connections inherit this. Without it, a small write waits 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def admit(request: Request, key: str | None) -> None:
    """A browser tells a page's origin. One whose own name was pointed here shows that as Host."""
    host = request.headers.get("host", "")
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        raise Refusal(403, "web pages of other origins may not use this server")
    if key is None:
        if not _is_local(host):
            raise Refusal(403, "without a key, this server answers only as localhost")
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode(), key.encode()):
        raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")


def _is_local(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False


async def read_body(request: Request) -> bytes:
    """A page can send any other type without asking the server first."""
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "the request needs the header Content-Type: application/json")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > BODY_BYTES:
            raise Refusal(413, f"the request has more than {BODY_BYTES} bytes")
    return bytes(body)
