"""Timing that the benchmarks share. Only ratios within one run mean anything: machines drift."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

_ANSWER = "answer: "
# Long enough for the threads of the engine before to stop spinning.
_SETTLING_SECONDS = 0.1


def median_seconds(call: Callable[[], object], seconds: float) -> float:
    """The median time of `call` over about `seconds`, after a warm-up of a third of that."""
    from tensorsmith.measure.call_times import time_calls

    time_calls(call, 3, seconds / 3, warm_up=0)
    return time_calls(call, 3, seconds, warm_up=0).median


class Worker:
    """`script --worker` in a process of its own, answering requests in JSON, a line each.

    Engines that share a process disturb each other with their spinning threads.
    """

    def __init__(self, script: str, threads: int = 1) -> None:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        environment["ORT_DISABLE_TELEMETRY"] = "1"
        command, pipe = [sys.executable, script, "--worker"], subprocess.PIPE
        self._process = subprocess.Popen(
            command, env=environment, stdin=pipe, stdout=pipe, text=True
        )

    def ask(self, **request: Any) -> Any:
        time.sleep(_SETTLING_SECONDS)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith(_ANSWER):
                return json.loads(line.removeprefix(_ANSWER))
        raise RuntimeError(f"the worker failed on {request}")

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def serve(answer: Callable[..., Any]) -> None:
    """The other end of a `Worker`."""
    for line in sys.stdin:
        print(_ANSWER + json.dumps(answer(**json.loads(line))), flush=True)


def speed_up(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median of the rounds' ratios, from which a drifting machine largely cancels."""
    return statistics.median(b / a for a, b in zip(ours, theirs, strict=True))


def in_turns(calls: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    """The seconds of each of our own `calls` in each round. They can share a process."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, seconds in zip(calls, times, strict=True):
            time.sleep(0.01)  # The last library's threads stop spinning.
            seconds.append(median_seconds(call, 0.15))
    return times


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A Markdown table, ready for docs/performance.md. Each row appears as soon as it is known."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def fma_peak() -> Callable[[], float]:
    """A function that measures one core's multiply-adds a second, on a cached register tile."""
    import tensorsmith as ts
    from tensorsmith import te

    processor = ts.Target().processor
    rows, columns = 6, processor.registers // 8 * processor.vector_bytes // 4
    depth, repeats = 64, 4096
    a, b = te.placeholder((depth, rows), name="a"), te.placeholder((depth, columns), name="b")
    r, k = te.reduce_axis((0, repeats), "r"), te.reduce_axis((0, depth), "k")
    c = te.compute((rows, columns), lambda i, j: te.sum(a[k, i] * b[k, j], axis=[r, k]), "c")
    schedule = te.create_schedule(c.op)
    tile = schedule[schedule.cache_write(c, "local")]
    outer, inner = tile.split(k, 4)
    tile.reorder(r, outer, inner, *tile.op.axis)
    tile.unroll(inner)
    tile.unroll(tile.op.axis[0])
    tile.vectorize(tile.op.axis[1])
    module = ts.build(schedule, [a, b, c])
    arrays = [np.ones(tensor.shape, np.float32) for tensor in (a, b, c)]
    return lambda: rows * columns * depth * repeats / median_seconds(lambda: module(*arrays), 0.15)
