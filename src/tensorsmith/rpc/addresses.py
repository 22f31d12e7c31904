"""The ways to name a device, a tracker or a proxy."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError
from tensorsmith.rpc import limits

LOOPBACK = "127.0.0.1"
SERVER_PORT, TRACKER_PORT = 9090, 9190

_DEFAULT_PORTS = {"tcp": SERVER_PORT, "tracker": TRACKER_PORT, "ssh": None}
_OPTIONS = ("target", "cpu", "gpu")
_FORMS = "write ssh://USER@HOST, HOST:PORT, HOST:PORT/KEY or tracker://HOST:PORT/KEY"


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Address(NamedTuple):
    """How to reach a device. Only ssh has a `user`, and may leave the `port` to its settings."""

    scheme: str
    user: str | None
    host: str
    port: int | None
    key: str
    options: Mapping[str, str]


def parse_address(text: str) -> Address:
    try:
        parts = urlsplit(text if "://" in text else f"tcp://{text}", allow_fragments=False)
        scheme, host, port = parts.scheme, _as_written(parts), parts.port
    except ValueError as error:
        raise ArgumentError(f"cannot read the address {text!r}: {error}", hint=_FORMS) from None
    user, key = parts.username and unquote(parts.username), unquote(parts.path[1:])
    is_misplaced = bool(key) if scheme == "ssh" else user is not None
    # ssh would take a leading dash for an option.
    is_plain = all(name.isprintable() and name[:1] != "-" for name in (user or "", host or ""))
    if scheme not in _DEFAULT_PORTS or not host or is_misplaced or not is_plain or parts.password:
        shown = text.replace(parts.password, "...") if parts.password else text
        raise ArgumentError(f"cannot read the address {shown!r}", hint=_FORMS)
    options = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
    known = (*_OPTIONS, "python") if scheme == "ssh" else _OPTIONS
    if unknown := options.keys() - known:
        hint = f"the options of {scheme}:// are {', '.join(known)}"
        raise ArgumentError(f"the address has no option {min(unknown)!r}", hint=hint)
    port = _DEFAULT_PORTS[scheme] if port is None else port
    return Address(scheme, user, host, port, check_key(key), options)


def _as_written(parts: SplitResult) -> str:
    """`hostname` is in lower case, which misses a `Host MyBoard` in the settings of ssh."""
    return parts.netloc.rpartition("@")[2].removeprefix("[")[: len(parts.hostname or "")]


def parse_endpoint(text: str, default_port: int) -> Endpoint:
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.netloc == text and parts.username is None:
            return endpoint(parts.hostname, default_port if parts.port is None else parts.port)
    raise ArgumentError(f"cannot read the address {text!r}", hint="write HOST:PORT")


def endpoint(host: object, port: object) -> Endpoint:
    if not isinstance(host, str) or not isinstance(port, int):
        raise ArgumentTypeError(f"expected a host's name and a port, got {host!r} and {port!r}")
    if not host or not host.isprintable() or not 0 < port < 1 << 16:
        raise ArgumentError(f"there is no host {host!r} with the port {port}")
    return Endpoint(host, port)


def check_key(key: object) -> str:
    if not isinstance(key, str):
        raise ArgumentTypeError(f"a key is a string, got {type(key).__name__}")
    if len(key) > limits.KEY_CHARACTERS or " " in key or not key.isprintable():
        hint = f"a key is one word of at most {limits.KEY_CHARACTERS} characters"
        raise ArgumentError(f"cannot use the key {key[: limits.KEY_CHARACTERS]!r}", hint=hint)
    return key
