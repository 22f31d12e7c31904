"""What every step of tuning shares: the log, the device, the executor and the clock."""

from __future__ import annotations

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from tensorsmith.common.errors import Error, RemoteError
from tensorsmith.common.files import StrPath
from tensorsmith.compiler.driver import tuning_log
from tensorsmith.compiler.driver.options import Progress
from tensorsmith.compiler.driver.tuning_log import Gain, Origin, Trial
from tensorsmith.measure.comparison import Arrays
from tensorsmith.measure.profiling.timed_runs import Device, Job, Result

Options: TypeAlias = Mapping[str, int]

# A candidate that gains less than this is taken for noise.
PROMISING = 0.98
# A measurement that lasts this much longer than it should has hung.
_PATIENCE_SECONDS = 10.0
_PATIENCE_FACTOR = 10


@dataclass(eq=False)
class Session:
    """`tuning` holds the confirmed choices. Trials count only if made with the same `threads`."""

    _log: StrPath
    _budget: float
    device: Device
    executor: Executor
    _folder: Path
    _progress: Progress

    def __post_init__(self) -> None:
        self.threads = 0
        # Candidates are judged in threads, but the log and the compiler take one at a time.
        self.lock = threading.Lock()
        self.new_entries: list[Trial | Gain] = []
        self._start = time.monotonic()
        self._numbers = itertools.count()
        self._origin = Origin.of(self.device.target, self.device.machine)
        entries = tuning_log.resume(self._log, self._origin)
        self.tuning = tuning_log.kept(entries)
        self._trials: defaultdict[tuple[str, int], list[Trial]] = defaultdict(list)
        for entry in entries:
            self._remember(entry)

    @property
    def seconds_left(self) -> float:
        return self._start + self._budget - time.monotonic()

    def report(self, stage: str) -> None:
        spent = min(self._budget - self.seconds_left, self._budget)
        self._progress(stage, round(spent), round(self._budget))

    def new_path(self) -> Path:
        return self._folder / f"library{next(self._numbers)}.so"

    def trials(self, key: str) -> list[Trial]:
        return self._trials[key, self.threads]

    def ranking(self, key: str) -> list[Options]:
        """The candidates that worked, the fastest first, with the default among them."""
        timed = [(trial.ratio, trial.choices) for trial in self.trials(key) if trial.ratio]
        return [options for _, options in sorted([(PROMISING, {}), *timed], key=lambda t: t[0])]

    def proposal(self, key: str) -> Options | None:
        """The best candidate, if it beats the default and is not in use yet."""
        best = self.ranking(key)[0]
        return best if best and best != self.tuning.get(key) else None

    def record(self, entry: Trial | Gain) -> None:
        with self.lock:
            tuning_log.append(self._log, self._origin, entry)
            self.new_entries.append(entry)
            self._remember(entry)

    def measure(
        self, libraries: Sequence[Path], inputs: Arrays, seconds: float, runs: int, each: float
    ) -> list[Result]:
        """One call should take `each` seconds. A failure may be the device's, so it is retried."""
        expected = seconds + 2 * len(libraries) * (runs + 1) * each
        job = Job(libraries, inputs, seconds, _PATIENCE_SECONDS + _PATIENCE_FACTOR * expected, runs)
        try:
            return self.device.measure(job)
        except RemoteError:
            raise
        except Error:
            return self.device.measure(job)

    def _remember(self, entry: Trial | Gain) -> None:
        if isinstance(entry, Trial):
            self._trials[entry.key, entry.threads].append(entry)
        else:
            self.tuning.update(entry.tuning)
