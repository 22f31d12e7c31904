"""The ways to reach a device."""

from __future__ import annotations

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError
from tensorsmith.rpc import limits
from tensorsmith.rpc.addresses import (
    TRACKER_PORT,
    Address,
    check_key,
    endpoint,
    parse_address,
    parse_endpoint,
)
from tensorsmith.rpc.channel import check_seconds
from tensorsmith.rpc.client.remote_session import Session, dial_server
from tensorsmith.rpc.client.ssh import connect_through_ssh
from tensorsmith.rpc.client.tracker_client import Tracker
from tensorsmith.rpc.greetings import Greeting
from tensorsmith.rpc.tracking import dial_tracker


def connect(
    host: str,
    port: int | None = None,
    key: str = "",
    session_timeout: float = 0,
    *,
    timeout: float = limits.REPLY_SECONDS,
) -> Session:
    """Open a session with a server, or through a proxy with its device that has `key`.

    Without a `port`, `host` is an address such as "ssh://user@board" or "tracker://lab:9190/pi".
    The server ends the session after `session_timeout` seconds, unless that is 0. No answer is
    waited for longer than `timeout` seconds.
    """
    check_seconds(session_timeout, "session_timeout", zero_is_none=True)
    check_seconds(timeout, "timeout")
    if not isinstance(host, str):
        raise ArgumentTypeError(f"a host is a string, got {type(host).__name__}")
    if port is None:
        address = parse_address(host)
    elif "://" in host:
        raise ArgumentError(f"the port of {host} belongs in the address")
    else:
        address = Address("tcp", None, host, port, "", {})
    key = check_key(key) or address.key
    if address.scheme == "ssh":
        connection = connect_through_ssh(address, session_timeout, timeout)
    elif address.scheme == "tracker":
        if not key:
            raise ArgumentError(f"{host} names no device", hint="write tracker://HOST:PORT/KEY")
        tracker = connect_tracker(address.host, address.port)
        connection = tracker.request(key, 1, session_timeout, timeout=timeout)._connection
    else:
        greeting = Greeting("client", key, session_timeout)
        connection = dial_server(endpoint(address.host, address.port), greeting, timeout, timeout)
    return Session(connection, address.options)


def connect_tracker(host: str, port: int | None = None) -> Tracker:
    """The tracker at `host`. Without a `port`, that may be "HOST:PORT"."""
    if port is None and isinstance(host, str):
        place = parse_endpoint(host.removeprefix("tracker://"), TRACKER_PORT)
    else:
        place = endpoint(host, port)
    dial_tracker(place).close()
    return Tracker(place)
