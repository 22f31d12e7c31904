"""Searches the parameters of kernels' schedules, timing each kernel on its own."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed, wait
from functools import cached_property, partial
from pathlib import Path

from tensorsmith.common.errors import Error, ExecutionError, RemoteError
from tensorsmith.compiler.choices import Choices
from tensorsmith.compiler.driver.tuning_log import Trial
from tensorsmith.compiler.lang.pickling import pack
from tensorsmith.measure.profiling.timed_runs import Result
from tensorsmith.tuning.builders import BUILD_TIMEOUT, LocalProcesses
from tensorsmith.tuning.campaign import PROMISING, Options, Session
from tensorsmith.tuning.candidates import Workload, build_candidate
from tensorsmith.tuning.panel import Panel
from tensorsmith.tuning.verdicts import KERNEL_TOLERANCE, ratio, require_same

_CLUSTER_BATCH = 32
# The seconds and the fewest runs of a first look at a candidate, and of a closer one.
_GLANCE, _CLOSE_LOOK = (0.1, 3), (0.4, 15)
_FIRST_CALL_SECONDS = 10.0

_log = logging.getLogger("tensorsmith")


class Task:
    """A kernel to tune, in which the model spends `seconds`."""

    def __init__(
        self, session: Session, key: str, name: str, workload: Workload, seconds: float
    ) -> None:
        self.key = key
        self.name = name
        self.seconds = seconds
        self._session = session
        self._workload = workload
        self._begun: list[Options] = []
        self._default: Path | None = None
        self._call_seconds = _FIRST_CALL_SECONDS
        workload.schedule(session.device.target, choices := Choices())
        self._offered = choices.offered

    @property
    def priority(self) -> float:
        """Kernels get candidates in proportion to their time."""
        return self.seconds / (1 + len(self._tried()))

    def untried(self) -> Options | None:
        """A candidate that differs by one decision from the best one that still has such."""
        tried = self._tried()
        for options in self._session.ranking(self.key):
            for candidate in neighbours(options, self._offered):
                if frozenset(candidate.items()) not in tried:
                    return candidate
        return None

    def build(self, options: Options) -> Future[bytes]:
        self._begun.append(options)
        session = self._session
        return session.executor.submit(
            build_candidate, self._packed, options, session.device.target
        )

    def prepare(self) -> Path:
        """Build and run the default, to which candidates are compared. Raises if that fails."""
        with self._session.lock:
            if self._default is None:
                path = self._session.new_path()
                path.write_bytes(build_candidate(self._packed, {}, self._session.device.target))
                self._default = path
        (result,) = self._measure([self._default], 0, 1)
        self._session.threads = result.threads
        self._call_seconds = result.totals()[0] + 0.02
        return self._default

    def duel(self, library: bytes, *, closely: bool) -> tuple[list[float], list[float]]:
        """The times of the default and of `library`, which must give the same results."""
        default, path = self._default or self.prepare(), self._session.new_path()
        path.write_bytes(library)
        try:
            old, new = self._measure([default, path], *(_CLOSE_LOOK if closely else _GLANCE))
        finally:
            path.unlink()
        require_same(new.outputs, old.outputs, KERNEL_TOLERANCE)
        calls = old.runs[0][0].calls
        return [time / calls for time in old.totals()], [time / calls for time in new.totals()]

    def judge(self, options: Options, build: Future[bytes]) -> None:
        """Record how a candidate does. Raises if it is the default or the device that fails."""
        default, session = self._default or self.prepare(), self._session
        try:
            library = build.result()
            found = 1.0
            if library != default.read_bytes():
                found = ratio(*self.duel(library, closely=False))
            if found < PROMISING:
                # The luckiest of many short measurements is too good to be true.
                found = ratio(*self.duel(library, closely=True))
            trial = Trial(self.key, options, session.threads, ratio=round(found, 4) or None)
        except RemoteError:
            raise
        except Error as error:
            self.prepare()
            trial = Trial(self.key, options, session.threads, error=str(error)[:500])
        session.record(trial)

    @cached_property
    def _packed(self) -> bytes:
        return pack(self._workload, self._workload.outputs)

    def _tried(self) -> set[frozenset[tuple[str, int]]]:
        logged = [trial.choices for trial in self._session.trials(self.key)]
        return {frozenset(options.items()) for options in (*logged, *self._begun)} - {frozenset()}

    def _measure(self, libraries: list[Path], seconds: float, runs: int) -> list[Result]:
        inputs = self._workload.sample()
        return self._session.measure(libraries, inputs, seconds, runs, self._call_seconds)


def neighbours(options: Options, offered: Mapping[str, Sequence[int]]) -> Iterator[Options]:
    """`options` with one decision changed. A decision that is left out has its default."""
    changes = [
        (abs(math.log((option + 1) / (options.get(name, default) + 1))), name, option)
        for name, (default, *others) in offered.items()
        for option in (default, *others)
    ]
    # Small steps go first, but one for each decision before a second for any.
    steps = sorted(change for change in changes if change[0])
    rank = {step: sum(s[1] == step[1] for s in steps[:at]) for at, step in enumerate(steps)}
    for _, name, option in sorted(steps, key=rank.__getitem__):
        changed = {**options, name: option}
        if option == offered[name][0]:
            del changed[name]
        if changed:
            yield changed


def search(session: Session, tasks: Sequence[Task], reserve: float) -> None:
    """Try candidates until none is left, or only `reserve` seconds are."""
    executor = session.executor
    is_local = isinstance(executor, LocalProcesses) and session.device.is_local
    least = 2 * executor.count if isinstance(executor, LocalProcesses) else _CLUSTER_BATCH
    while session.seconds_left > reserve:
        devices = session.device.count
        size = max(least, 2 * devices)
        builds: dict[Future[bytes], tuple[Task, Options]] = {}
        # A task that ran out of candidates may have new ones after the last batch.
        remaining = list(tasks)
        while remaining and len(builds) < size:
            task = max(remaining, key=lambda task: task.priority)
            if options := task.untried():
                builds[task.build(options)] = task, options
            else:
                remaining.remove(task)
        if not builds:
            return
        try:
            if is_local:
                # Compilers would disturb the measurements.
                wait(builds, session.seconds_left - reserve)
            dropped = _judge_all(session, builds, Panel(devices), reserve)
        finally:
            for build in builds:
                build.cancel()
        tasks = [task for task in tasks if task not in dropped]


def _judge_all(
    session: Session,
    builds: Mapping[Future[bytes], tuple[Task, Options]],
    panel: Panel,
    reserve: float,
) -> set[Task]:
    """Gives the tasks that cannot be tuned. What is no candidate's fault stays out of the log."""
    dropped: set[Task] = set()
    pending, faults = set(builds), []

    def judge(task: Task, options: Options, build: Future[bytes]) -> None:
        try:
            task.judge(options, build)
        except RemoteError:
            raise
        except Error as error:
            _log.warning("warning: cannot tune %r: %s", task.name, error)
            dropped.add(task)

    while pending and (left := session.seconds_left - reserve) > 0:
        try:
            build = next(as_completed(pending, min(left, 2 * BUILD_TIMEOUT)))
        except TimeoutError:
            break
        pending.remove(build)
        task, options = builds[build]
        session.report("searching schedules")
        if build.cancelled() or not isinstance(build.exception(), Error | None):
            faults.append("it was cancelled" if build.cancelled() else repr(build.exception()))
            _log.warning("warning: a candidate for %r was not built: %s", task.name, faults[-1])
        elif task not in dropped:
            panel.start(partial(judge, task, options, build))
    panel.finish()
    is_stalled = len(pending) == len(builds) and session.seconds_left > reserve + 1
    if is_stalled or len(faults) == len(builds) > 1:
        cause = faults[0] if faults else f"none was done in {2 * BUILD_TIMEOUT:.0f} s"
        hint = "it needs workers that have this version of tensorsmith"
        raise ExecutionError(f"the executor builds no candidates: {cause}", hint=hint)
    return dropped
