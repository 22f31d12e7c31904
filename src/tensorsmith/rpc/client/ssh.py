"""A session through the user's own ssh. The server is sent along, and runs from memory."""

from __future__ import annotations

import os
import re
import shlex
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from typing import IO

from tensorsmith.common.errors import ArgumentError, RemoteError, RemoteTimeoutError
from tensorsmith.rpc.addresses import Address
from tensorsmith.rpc.bundle import server_source
from tensorsmith.rpc.channel import Channel, reason
from tensorsmith.rpc.client.connection import Connection
from tensorsmith.rpc.server.entry_point import READY

# Long enough to type a password.
_LOGIN_SECONDS = 120.0
_EXIT_SECONDS = 5.0
# No terminal, no forwarding of any kind, and a dead link is noticed within a minute.
_OPTIONS = ("-T", "-a", "-x", "-oClearAllForwardings=yes", "-oServerAliveInterval=15")
# A `Host` entry that was written for logging in must leave us our command, its streams and its
# process. OpenSSH before 8.7 does not know the last three.
_OVERRIDES = (
    *("IgnoreUnknown=*", "RemoteCommand=none", "PermitLocalCommand=no", "ControlMaster=no"),
    *("SessionType=default", "StdinNull=no", "ForkAfterAuthentication=no"),
)
_NOT_FOUND = 127


def connect_through_ssh(address: Address, session_timeout: float, timeout: float) -> Connection:
    source, peer = server_source(), f"the server on {address.host}"
    ours, theirs = socket.socketpair()
    with theirs, tempfile.TemporaryFile() as errors:
        command = _command(address, len(source), session_timeout)
        try:
            end = theirs.fileno()
            process = subprocess.Popen(command, stdin=end, stdout=end, stderr=errors)
        except OSError as error:
            ours.close()
            raise RemoteError(f"cannot run {command[0]}: {reason(error)}") from None
        theirs.close()
        channel = Channel(peer, ours, patience=min(timeout, _LOGIN_SECONDS))
        try:
            channel.write(source)
            _skip_login(channel)
        except BaseException as error:
            channel.close()
            _end(
                process, 0 if isinstance(error, KeyboardInterrupt | TimeoutError) else _EXIT_SECONDS
            )
            if isinstance(error, RemoteError):
                raise _failure(address, error, process, errors) from None
            raise
    return Connection(channel, timeout, partial(_end, process))


def _command(address: Address, size: int, session_timeout: float) -> list[str]:
    try:
        words = shlex.split(os.environ.get("TENSORSMITH_SSH", "")) or ["ssh"]
    except ValueError as error:
        raise ArgumentError(f"cannot read TENSORSMITH_SSH: {error}") from None
    ssh = [*map(os.path.expanduser, words), *_OPTIONS, *(f"-o{one}" for one in _OVERRIDES)]
    ssh += ["-l", address.user] if address.user else []
    ssh += ["-p", str(address.port)] if address.port else []
    program = f"import sys; exec(sys.stdin.buffer.read({size}))"
    python = _quoted_path(address.options.get("python", "python3"))
    arguments = shlex.join(["-I", "-c", program, f"--through-ssh={session_timeout}"])
    return [*ssh, "--", address.host, f"{python} {arguments}"]


def _quoted_path(path: str) -> str:
    """Only a leading ~/ or ~USER/ is left for the device's shell to expand."""
    home = found[0] if (found := re.match(r"~[\w.-]*/", path)) else ""
    return home + shlex.quote(path.removeprefix(home))


def _skip_login(channel: Channel) -> None:
    deadline = time.monotonic() + channel.patience
    while READY not in channel.pending:
        if time.monotonic() > deadline or not channel.is_readable(deadline - time.monotonic()):
            raise RemoteTimeoutError(f"nothing happened for {channel.patience:.4g} s")
        channel.pending = channel.pending[-len(READY) :]
        channel.fill()
    channel.pending = channel.pending.partition(READY)[2]


def _end(process: subprocess.Popen[bytes], grace: float = _EXIT_SECONDS) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(grace)
    process.kill()
    process.wait()


def _failure(
    address: Address, error: RemoteError, process: subprocess.Popen[bytes], errors: IO[bytes]
) -> RemoteError:
    errors.seek(max(errors.seek(0, os.SEEK_END) - 4096, 0))
    lines = errors.read().decode(errors="replace").strip().splitlines()
    said = lines[-1].removeprefix("error: ") if lines else None
    cause = error.cause if isinstance(error, TimeoutError) or not said else said
    hint = "name its Python with ?python=PATH" if process.returncode == _NOT_FOUND else None
    return type(error)(f"cannot start a server on {address.host} through ssh: {cause}", hint=hint)
