"""Which user of this machine is at the other end of a connection, and whether that one may be."""

from __future__ import annotations

import errno
import os
import pwd
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tensorsmith.common.errors import ArgumentError, RemoteError

_EVERYONE = "all"
_TABLES = {4: "/proc/net/tcp", 16: "/proc/net/tcp6"}  # by the bytes of an address
_MAPPED = bytes(10) + b"\xff\xff"
_REMEDY = f"use ssh://, or trust every user here with --allow-user {_EVERYONE}"


class Users:
    """The user of this process, and those in `names`. Other machines' users cannot be known."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        names = [name.strip() for option in names for name in option.split(",")]
        self._takes_all = _EVERYONE in names
        self._numbers = {os.geteuid(), *(_number(name) for name in names if name != _EVERYONE)}

    def check(self, connection: socket.socket) -> None:
        """Raise the reason why the peer is refused, if it is."""
        if self._takes_all:
            return
        try:
            here, there = connection.getsockname(), connection.getpeername()
        except OSError:
            raise RemoteError("it has hung up") from None
        if not _is_this_machine(connection.family, there):
            return
        if (owner := _owner(there, here)) is None:
            raise RemoteError(f"it has hung up, or the system does not tell its user; {_REMEDY}")
        if owner not in self._numbers:
            raise RemoteError(f"it belongs to another user, whom --allow-user {owner} would let in")


def _number(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        hint = f"give a user's name or number, or {_EVERYONE}"
        raise ArgumentError(f"cannot read --allow-user: there is no {name!r}", hint=hint) from None


def _is_this_machine(family: int, place: Any) -> bool:
    """Only an address of its own can be bound. In doubt, it is one."""
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((place[0], 0, *place[2:]))
    except OSError as error:
        return error.errno != errno.EADDRNOTAVAIL or place[0].startswith("127.")
    return True


def _owner(source: Any, destination: Any) -> int | None:
    """The user of the socket that is connected so. One of IPv6 may carry an IPv4 connection."""
    for size, table in _TABLES.items():
        ends = f" {_as_listed(source, size)} {_as_listed(destination, size)} "
        with suppress(OSError), open(table, encoding="ascii") as rows:
            for row in rows:
                # A socket that was closed has no inode, and is listed as root's.
                if ends in row and (fields := row.split())[9] != "0":
                    return int(fields[7])
    return None


def _as_listed(place: Any, size: int) -> str:
    host = place[0].partition("%")[0]
    packed = socket.inet_pton(socket.AF_INET6, host if ":" in host else f"::ffff:{host}")
    words = struct.iter_unpack("=I", packed.removeprefix(_MAPPED) if size == 4 else packed)
    return "".join(f"{word:08X}" for (word,) in words) + f":{place[1]:04X}"
