"""Runs libraries that have a stopwatch."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from tensorsmith.profiling.stopwatch import Reading, decode
from tensorsmith.profiling.worker import Worker
from tensorsmith.runtime.module import Module, load_module
from tensorsmith.target import Target, processor_model

Arrays: TypeAlias = Mapping[str, NDArray[Any]]

_MOST_RUNS = 1000


@dataclass(frozen=True)
class Result:
    """What one library gave: its own outputs, and the readings of each timed run."""

    outputs: Arrays
    threads: int
    runs: list[list[Reading]] = field(default_factory=list)

    def totals(self, sites: Sequence[int] | None = None) -> list[float]:
        """The seconds that each run spent at `sites`, or at all."""
        chosen = range(len(self.runs[0])) if sites is None else sites
        return [sum(run[at].seconds for at in chosen) for run in self.runs]

    def typical(self, sites: Sequence[int] | None = None) -> float:
        """The first quartile of `totals`. Other programs only ever add time."""
        return sorted(self.totals(sites))[len(self.runs) // 4]


@dataclass(frozen=True)
class Job:
    """Time `libraries` for about `seconds`. They take turns, so all meet the same disturbances."""

    libraries: Sequence[Path]
    inputs: Arrays
    seconds: float
    timeout: float
    fewest_runs: int = 5

    def run(self, load: Callable[[Path], Module]) -> list[Result]:
        modules = [load(path) for path in self.libraries]
        results = []
        for module in modules:
            *outputs, _ = module.run(self.inputs).items()
            results.append(Result(dict(outputs), module.threads))
        deadline = time.monotonic() + self.seconds
        for count in range(_MOST_RUNS):
            if count >= self.fewest_runs and time.monotonic() > deadline:
                break
            for module, result in zip(modules, results, strict=True):
                if len(modules) > 1:
                    # Its threads have gone to sleep, and another's data fills the caches.
                    module.run(self.inputs)
                *_, readings = module.run(self.inputs).values()
                result.runs.append(decode(readings))
        return results


class Device(Protocol):
    """Where libraries run. `machine` is the model of its processor."""

    target: Target
    machine: str

    def measure(self, job: Job) -> list[Result]:
        """Raises a `ts.Error` if a library crashes or outlasts the job's timeout."""


class LocalDevice:
    """This machine. Libraries run in another process, which ends with the `with` block."""

    def __init__(self, threads: int | None = None) -> None:
        self.target = Target()
        self.machine = processor_model()
        self._load = partial(load_module, threads=threads)
        self._worker = Worker()

    def __enter__(self) -> LocalDevice:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    def measure(self, job: Job) -> list[Result]:
        return self._worker.call(partial(job.run, self._load), job.timeout)
