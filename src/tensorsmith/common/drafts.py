"""Files and folders that are still being written, and the removal of those that a kill left.

A draft is told by its name. Its writer holds a lock on it, which ends with the process.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

DRAFT_NAME = re.compile(r"\..+\.[0-9a-f]{12}\.partial", re.DOTALL)
# An empty draft that is younger than this may be about to get its lock.
_NEW_SECONDS = 60

_unfinished: set[Path] = set()


@contextmanager
def draft(final: Path, make: Callable[[Path], object]) -> Iterator[Path]:
    """What `make` makes beside `final`. It is removed at the end, unless it was renamed."""
    sweep(final.parent)
    path = final.with_name(f".{final.name[:48]}.{os.urandom(6).hex()}.partial")
    try:
        _unfinished.add(path)
        make(path)
        with _lock_file(path) as lock:
            with suppress(OSError):  # Where there are no locks, nothing is swept either.
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield path
    finally:
        _remove(path)
        _unfinished.discard(path)


def abandon_drafts() -> None:
    """For a process that must end without unwinding."""
    for path in _unfinished.copy():
        _remove(path)


def sweep(folder: Path) -> None:
    """Remove this user's drafts in `folder` whose writers are gone."""
    with suppress(OSError):
        for path in map(folder.joinpath, filter(DRAFT_NAME.fullmatch, os.listdir(folder))):
            with suppress(OSError):
                status = path.lstat()
                is_begun = len(os.listdir(path)) > 1 if path.is_dir() else status.st_size > 0
                is_old = status.st_mtime < time.time() - _NEW_SECONDS
                if status.st_uid == os.geteuid() and not path.is_symlink() and (is_begun or is_old):
                    with _lock_file(path) as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(path)


def _lock_file(path: Path) -> BinaryIO:
    """Over NFS, only the lock of a file that is open for writing is seen by other machines."""
    return open(path / ".lock", "ab") if path.is_dir() else open(path, "r+b")


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
