"""Ports that are open, and to whom. The server, the tracker and the proxy all listen here."""

from __future__ import annotations

import ipaddress
import logging
import resource
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from tensorsmith.common.errors import ArgumentError, Error, RemoteError
from tensorsmith.rpc import limits
from tensorsmith.rpc.addresses import Endpoint
from tensorsmith.rpc.channel import Channel, over_tcp, reason
from tensorsmith.rpc.users import Users

log = logging.getLogger("tensorsmith.rpc")

# All that a client can be told, since who is refused hears nothing.
MAY_BE_REFUSED = "its log may say that it needs --allow for this machine, or --allow-user"
_LOOPBACK_NETWORKS = ("127.0.0.0/8", "::1")


class Door:
    """A listening socket that lets in only the networks in `allow`, by default loopback, and from
    this machine only its own user and `users`."""

    def __init__(
        self, host: str, port: int, allow: Sequence[str] = (), users: Sequence[str] = ()
    ) -> None:
        self._users = Users(users)
        names = [name.strip() for option in allow for name in option.split(",")]
        try:
            self._networks = [ipaddress.ip_network(name) for name in names or _LOOPBACK_NETWORKS]
        except ValueError as error:
            hint = "write networks such as 192.168.1.0/24"
            raise ArgumentError(f"cannot read --allow: {error}", hint=hint) from None
        if not 0 <= port < 1 << 16:
            raise ArgumentError(f"there is no port {port}")
        try:
            family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            if not names and not ipaddress.ip_address(place[0]).is_loopback:
                raise ArgumentError(
                    f"listening on {host} would let other machines run code here",
                    hint="name those that may with --allow NETWORK, or use ssh:// instead",
                )
            self.socket = socket.create_server(place, family=family, backlog=limits.CONNECTIONS)
        except (OSError, UnicodeError) as error:
            cause = reason(error).partition(" (while")[0]
            raise RemoteError(f"cannot listen on {Endpoint(host, port)}: {cause}") from None
        self.socket.setblocking(False)
        self.endpoint = Endpoint(*self.socket.getsockname()[:2])

    def allows(self, host: str) -> bool:
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return False
        return any(address in network for network in self._networks)

    def accept(self) -> tuple[Channel, Endpoint] | None:
        try:
            connection, (host, port, *_) = self.socket.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return None
        except OSError as error:
            log.warning("cannot accept a connection: %s", reason(error))
            time.sleep(0.1)  # It stays in the queue, so the caller would spin.
            return None
        peer = Endpoint(host, port)
        try:
            if not self.allows(host):
                raise RemoteError("--allow does not name it")
            self._users.check(connection)
        except RemoteError as error:
            log.warning("refused %s: %s", peer, error)
            connection.close()
            return None
        return over_tcp(connection, str(peer)), peer

    def announce(self) -> None:
        print(f"listening on {self.endpoint}", flush=True)

    def serve_in_threads(self, serve: Callable[[Channel, Endpoint], None]) -> NoReturn:
        """Give each connection a thread. What goes wrong in one closes only that one."""

        def attend(channel: Channel, peer: Endpoint) -> None:
            try:
                serve(channel, peer)
            except Error as error:
                log.debug("%s", error)
            finally:
                channel.close()

        _raise_file_limit()
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        self.announce()
        while True:
            if not poller.poll(1000) or not (arrival := self.accept()):
                continue
            if threading.active_count() <= limits.CONNECTIONS:
                with suppress(RuntimeError):  # The system may run out of threads sooner.
                    threading.Thread(target=attend, args=arrival, daemon=True).start()
                    continue
            log.warning("refused %s: there are too many connections", arrival[1])
            arrival[0].close()


def _raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * limits.CONNECTIONS + 64
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
