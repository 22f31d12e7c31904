"""A process for work that may crash or hang.

`multiprocessing` would run the user's script again in each process that it starts.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from tensorsmith.common.errors import ExecutionError
from tensorsmith.runtime.cores import unpin

T = TypeVar("T")


class Worker:
    """It starts at the first call, and again after a call that killed it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[[], T], timeout: float = 0) -> T:
        """A `timeout` of 0 is none."""
        process = self._process = self._process or _start()
        assert process.stdin and process.stdout
        try:
            pickle.dump((function, timeout), process.stdin)
            process.stdin.flush()
            result: T
            result, error = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            raise ExecutionError(_obituary(process.wait(), timeout)) from None
        except BaseException:
            self.close()
            raise
        if error is not None:
            raise error
        return result

    def kill(self) -> None:
        """End the process and any compiler that it runs. Another thread may be in `call`."""
        if process := self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.wait()


def _start() -> subprocess.Popen[bytes]:
    # In a session of its own it does not hear Ctrl-C, which is for its parent to handle.
    process = subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,
    )
    unpin(process.pid)
    return process


def _obituary(status: int, timeout: float) -> str:
    if status == -signal.SIGALRM:
        return f"it did not finish in {timeout:.3g} s"
    return f"it crashed: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"


def serve() -> None:
    """Answer calls until the parent goes. The alarm ends a hung call even if the parent is gone."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            function, timeout = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_REAL, timeout)
            reply: tuple[Any, Exception | None]
            try:
                reply = function(), None
            except Exception as error:
                reply = None, error
            signal.setitimer(signal.ITIMER_REAL, 0)
            pickle.dump(reply, replies)
            replies.flush()
