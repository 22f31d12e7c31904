"""The server as a program: for `tensorsmith rpc server`, for its one file, and for ssh."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from io import FileIO
from typing import NoReturn

from tensorsmith.common.errors import ArgumentError, Error
from tensorsmith.rpc import limits
from tensorsmith.rpc.addresses import LOOPBACK, SERVER_PORT, TRACKER_PORT, check_key, parse_endpoint
from tensorsmith.rpc.channel import Channel, check_seconds
from tensorsmith.rpc.listening import Door, log_to_stderr
from tensorsmith.rpc.server.listener import Listener, Sessions, serve_through_proxy
from tensorsmith.rpc.server.supervisor import STOP_SIGNALS, supervise
from tensorsmith.rpc.users import Users

# Ends whatever a login has printed.
READY = b"\0tensorsmith is ready\0"

HELP = {
    "host": "The address to listen on. Any but loopback needs --allow.",
    "port": "The port to listen on. 0 picks a free one.",
    "allow": "A network that may connect, such as 192.168.1.0/24. Repeat it for more.",
    "allow_user": "Another user of this machine who may connect, or all. Repeat it for more.",
    "key": "The name that clients ask for. It is not a secret.",
    "tracker": "Offer devices at this tracker.",
    "proxy": "Dial this proxy, and open no port.",
    "timeout": "The seconds that a request may take, or a client may be silent.",
}


def run_server(
    host: str,
    port: int,
    allow: Sequence[str],
    allow_user: Sequence[str],
    key: str,
    tracker: str | None,
    proxy: str | None,
    timeout: float,
) -> NoReturn:
    check_key(key)
    if not key and (tracker or proxy):
        raise ArgumentError("a server at a tracker or a proxy needs a name", hint="give --key")
    if proxy is not None and (tracker or allow or (host, port) != (LOOPBACK, SERVER_PORT)):
        hint = "give --host, --port, --allow and --tracker to the proxy"
        raise ArgumentError("with --proxy the server opens no port", hint=hint)
    _unwind_on_signals()
    log_to_stderr()
    with Sessions(check_seconds(timeout, "--timeout")) as sessions:
        if proxy is not None:
            serve_through_proxy(
                parse_endpoint(proxy, SERVER_PORT), key, Users(allow_user), sessions
            )
        place = None if tracker is None else parse_endpoint(tracker, TRACKER_PORT)
        Listener(Door(host, port, allow, allow_user), key, place, sessions).run()


def serve_standard_streams(lifetime: float) -> None:
    """One session, which ssh carries. What libraries print goes to standard error."""
    channel = Channel("the client", FileIO(os.dup(0)), FileIO(os.dup(1), "w"))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    _unwind_on_signals()
    channel.write(READY)
    supervise(channel, limits.SESSION_SECONDS, lifetime)


def _unwind_on_signals() -> None:
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def main() -> None:
    parser = argparse.ArgumentParser(description="Run tensorsmith libraries for other machines.")
    parser.add_argument("--host", default=LOOPBACK, help=HELP["host"])
    parser.add_argument("--port", default=SERVER_PORT, type=int, help=HELP["port"])
    parser.add_argument("--allow", default=[], action="append", help=HELP["allow"])
    parser.add_argument("--allow-user", default=[], action="append", help=HELP["allow_user"])
    parser.add_argument("--key", default="", help=HELP["key"])
    parser.add_argument("--tracker", metavar="HOST:PORT", help=HELP["tracker"])
    parser.add_argument("--proxy", metavar="HOST:PORT", help=HELP["proxy"])
    parser.add_argument(
        "--timeout", default=limits.SESSION_SECONDS, type=float, help=HELP["timeout"]
    )
    parser.add_argument("--through-ssh", type=float, help=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    try:
        if (lifetime := options.pop("through_ssh")) is None:
            run_server(**options)
        serve_standard_streams(lifetime)
    except Error as error:
        sys.exit(f"error: {error}")
