"""Ends a command at Ctrl-C or SIGTERM, also while it is in compiled code."""

from __future__ import annotations

import os
import signal
import sys
import threading
from typing import NoReturn

from tensorsmith.common.drafts import abandon_drafts

_PATIENCE_SECONDS = 0.5
_SHOW_CURSOR = b"\x1b[?25h"

_is_unwinding = threading.Event()


def stop_at_signals() -> None:
    """The command unwinds if it can, which removes its drafts and ends its child processes."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _unwind)
    arrivals, bell = os.pipe()
    os.set_blocking(bell, False)
    signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=_watch, args=(arrivals,), daemon=True).start()


def _unwind(number: int, _frame: object) -> NoReturn:
    _is_unwinding.set()
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _watch(arrivals: int) -> None:
    """Python runs a handler only once a native call has returned, which a Loop may never do."""
    for number in iter(lambda: os.read(arrivals, 1)[0], None):
        if signal.getsignal(number) is _unwind and not _is_unwinding.wait(_PATIENCE_SECONDS):
            abandon_drafts()
            if sys.stderr.isatty():
                os.write(sys.stderr.fileno(), _SHOW_CURSOR)
            os._exit(128 + number)
        _is_unwinding.clear()
