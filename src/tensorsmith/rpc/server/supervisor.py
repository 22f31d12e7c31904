"""Gives a client a process and a folder, and takes both away however the session ends."""

from __future__ import annotations

import ctypes
import math
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from tensorsmith.common.errors import RemoteError, RemoteTimeoutError
from tensorsmith.rpc import failures
from tensorsmith.rpc.channel import Channel, milliseconds, reason
from tensorsmith.rpc.listening import log
from tensorsmith.rpc.server.session_process import Activity, Worker

STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
# Tells that the peer has hung up, without reading what it sent before.
_HANG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)
_PR_SET_PDEATHSIG = 1


def fork(run: Callable[[socket.socket], object]) -> tuple[int, socket.socket]:
    """Start a process, in a group of its own. Each side has a socket that closes with the other."""
    ours, theirs = socket.socketpair()
    with theirs:
        if process := os.fork():
            return process, ours
        status = 1
        try:
            ours.close()
            os.setsid()
            run(theirs)
            status = 0
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)


def supervise(
    channel: Channel, timeout: float, lifetime: float = 0, server: socket.socket | None = None
) -> None:
    """Serve until the client leaves, `lifetime` is over, or the socket to the `server` closes.

    A request may take `timeout` seconds, and the client may be silent for as long.
    """
    activity = Activity()
    try:
        folder = tempfile.mkdtemp(prefix="tensorsmith-rpc-")
        try:
            verdict = _watch(channel, activity, folder, timeout, lifetime or math.inf, server)
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        verdict = RemoteError(f"the server cannot start a session: {reason(error)}")
    if verdict:
        log.warning("%s: %s", channel.peer, verdict)
        # In the middle of a reply, the client would take these bytes for data.
        if not activity.is_sending:
            with suppress(RemoteError):
                channel.write(failures.exception(verdict))


def _watch(
    channel: Channel,
    activity: Activity,
    folder: str,
    timeout: float,
    lifetime: float,
    server: socket.socket | None,
) -> RemoteError | None:
    """Gives the error that the client has still to hear of."""

    def work(_: socket.socket) -> None:
        if server:
            server.close()
        _enter(folder)
        try:
            Worker(channel, activity, timeout).serve()
        except RemoteError as error:
            log.info("%s", error)
        activity.rest()

    end = time.monotonic() + lifetime
    worker, pulse = fork(work)
    try:
        poller = select.poll()
        poller.register(channel.source, _HANG_UP)
        for connection in filter(None, (pulse, server)):
            poller.register(connection, select.POLLIN)
        while not (ready := dict(poller.poll(milliseconds(min(end - time.monotonic(), 0.5))))):
            now = time.monotonic()
            if now >= end:
                return RemoteTimeoutError(f"the session has used up its {lifetime:.4g} s")
            if now - (activity.working_since or now) > timeout:
                return RemoteTimeoutError(f"a request took more than the server's {timeout:.4g} s")
        if server and server.fileno() in ready:
            return RemoteError("the server is stopping")
        if pulse.fileno() not in ready:
            return None
    finally:
        for kill in os.kill, os.killpg:
            with suppress(ProcessLookupError, PermissionError):
                kill(worker, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        pulse.close()
    if not status and not activity.working_since:
        return None
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return RemoteError(f"the session crashed: {cause}")


def _enter(folder: str) -> None:
    os.chdir(folder)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    if sys.platform == "linux":
        # A kernel that hangs must not outlive a supervisor that was killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
