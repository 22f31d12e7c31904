"""Keeps every device busy with a candidate. Which device gets which is up to their tracker."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable


class Panel:
    """Makes up to `size` calls at once, and raises what they raise.

    Its threads are daemons, as a pool's are not: Ctrl-C must not wait for a queue at a tracker.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._running = 0
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def start(self, call: Callable[[], None]) -> None:
        """Returns once there is room for another call."""
        if self._size == 1:
            call()
            return
        self._running += 1
        threading.Thread(target=self._run, args=[call], daemon=True).start()
        self._wait_for(self._size - 1)

    def finish(self) -> None:
        self._wait_for(0)

    def _run(self, call: Callable[[], None]) -> None:
        try:
            call()
        except BaseException as error:
            self._outcomes.put(error)
        else:
            self._outcomes.put(None)

    def _wait_for(self, most_running: int) -> None:
        while self._running > most_running:
            error = self._outcomes.get()
            self._running -= 1
            if error:
                raise error
