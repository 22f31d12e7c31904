"""Times calls one by one, by Python's clock or by that of the device that runs them."""

from __future__ import annotations

import math
import statistics
import time
import timeit
from collections.abc import Callable, Iterable

from tensorsmith.runtime.timing import Timings

# No answer of a device may take long enough to be given up on.
_BATCH_SECONDS = 1.0


def time_calls(
    call: Callable[[], object], fewest: int, seconds: float = 0, warm_up: int = 1
) -> Timings:
    """Calls to `warm_up` start the threads and map the weights, and do not count."""
    for _ in range(warm_up):
        call()
    return time_batches(lambda count: timeit.repeat(call, repeat=count, number=1), fewest, seconds)


def time_batches(batch: Callable[[int], Iterable[float]], fewest: int, seconds: float) -> Timings:
    """At least `fewest` calls, for about `seconds`. `batch` makes some and gives their times."""
    times: list[float] = []
    count, deadline = fewest, time.perf_counter() + seconds
    while count > 0:
        times += batch(count)
        left = min(deadline - time.perf_counter(), _BATCH_SECONDS)
        count = math.ceil(left / max(statistics.fmean(times), 1e-5))
    return Timings(tuple(times))
