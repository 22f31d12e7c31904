"""Names every operator of a model that a GPU cannot run, in one error."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tensorsmith.errors import ScheduleError, UnsupportedError
from tensorsmith.ir.program import Kernel
from tensorsmith.lang.lowering.gpu.launches import split_launches
from tensorsmith.target import Gpu


@contextmanager
def refusing_by_name(
    kernels: Sequence[Kernel], origins: Mapping[str, Sequence[str]], gpu: Gpu | None
) -> Iterator[None]:
    """If one of `kernels` is refused inside, try them all. `origins` names what each computes."""
    try:
        yield
    except (ScheduleError, UnsupportedError):
        if not (gpu and origins and (reasons := _reasons(kernels, origins, gpu))):
            raise
        listed = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in reasons.items())
        raise UnsupportedError(f"these operators cannot run on {gpu.kind}: {listed}") from None


def _reasons(
    kernels: Sequence[Kernel], origins: Mapping[str, Sequence[str]], gpu: Gpu
) -> dict[str, dict[str, None]]:
    reasons: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for kernel in kernels:
        try:
            split_launches(kernel, gpu)
        except (ScheduleError, UnsupportedError) as error:
            reasons[error.cause].update(dict.fromkeys(origins[kernel.name]))
    return reasons
