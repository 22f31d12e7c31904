"""The processors that builds may use. c/cores.c finds those of a library in the same way."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tensorsmith.common.errors import ArgumentError

_PROCESS, _GROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
_PINNING = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}


def usable_processors() -> int:
    """As many as the affinity mask and the quota, rounded to the nearest, allow."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(_allowed()), *(max(int(quota + 0.5), 1) for quota in _quotas())])


def build_jobs() -> int:
    """How many cores compile."""
    setting = os.environ.get("TENSORSMITH_JOBS", "").strip()
    if setting and not (setting.isdecimal() and int(setting)):
        raise ArgumentError(f"TENSORSMITH_JOBS is {setting!r}, expected a positive number")
    return int(setting or usable_processors())


def build_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(build_jobs(), initializer=unpin)


def unpin(process: int = 0) -> None:
    """Give a new process, or this new thread, the processors that OpenMP took from its starter."""
    if sys.platform == "linux" and (allowed := _allowed()) != os.sched_getaffinity(0):
        os.sched_setaffinity(process, allowed)


def _allowed() -> set[int]:
    """OpenMP pins the thread that loads it to the first of its places. All of them together are
    what the process had before."""
    mask = os.sched_getaffinity(0)
    if _PINNING & os.environ.keys():
        for library in re.findall(r" r-xp [^/\n]*(/.*omp[^/\n]*)\n", _text(_PROCESS / "maps")):
            with suppress(OSError, AttributeError):  # Not all that is named so is OpenMP.
                places = list(_places(ctypes.CDLL(library, os.RTLD_NOLOAD)))
                mask = mask.union(*places) if places[:1] == [mask] else mask
    return mask


def _places(openmp: ctypes.CDLL) -> Iterator[set[int]]:
    for place in range(openmp.omp_get_num_places()):
        processors = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, processors)
        yield set(processors)


def _quotas() -> Iterator[float]:
    for group in _groups():
        version1 = (_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        match (_text(group / "cpu.max") or " ".join(version1)).split():
            case [quota, period] if quota.isdigit():
                yield int(quota) / int(period)


def _groups() -> Iterator[Path]:
    """The control groups that limit the time of this process: its own, and those above."""
    for controllers, path in re.findall(r"^\d+:(.*?):(.*)", _text(_PROCESS / "cgroup"), re.M):
        if controllers and "cpu" not in controllers.split(","):
            continue
        for top in {_GROUPS / controllers, _GROUPS / (controllers and "cpu")}:
            # A container may have only its own part of the hierarchy, which lacks the first names.
            names = Path(path).parts[1:]
            while names and not os.path.exists(top.joinpath(*names)):
                names = names[1:]
            yield from (top.joinpath(*names[:depth]) for depth in range(len(names) + 1))


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
