"""The build cache: files named by the hash of all that went into them.

Entries appear by rename and never change, so any number of processes can share the folder.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from tensorsmith.files import replacing

# Beyond this, the entries that were used longest ago are removed.
_CAPACITY = 2 << 30
# A scratch folder of this age was left by a build that was killed.
_ABANDONED_SECONDS = 24 * 3600


def content_key(*parts: str | bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = memoryview(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
        digest.update(data.nbytes.to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def cache_folder() -> Path:
    return Path(os.environ.get("TENSORSMITH_CACHE") or platformdirs.user_cache_dir("tensorsmith"))


def _checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for one build. It lies in the cache, since /tmp is often small or not executable."""
    parent = cache_folder() / "scratch"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=parent)
    except OSError:
        folder = tempfile.TemporaryDirectory(prefix="tensorsmith-")
    with folder as name:
        yield Path(name).absolute()


class Cache:
    """A cache that cannot be read or written only makes builds slower."""

    def __init__(self) -> None:
        self._folder = cache_folder() / "build"

    def fetch(self, key: str, path: Path) -> bool:
        """Copy the entry `key` to `path`, unless it is missing or damaged."""
        with suppress(OSError):
            with (self._folder / key).open("rb") as entry, path.open("wb") as copy:
                checksum = entry.read(hashlib.sha256().digest_size)
                shutil.copyfileobj(entry, copy)
            with suppress(OSError):
                os.utime(self._folder / key)
            return _checksum(path) == checksum
        return False

    def store(self, key: str, path: Path) -> None:
        with suppress(OSError):
            if path.stat().st_size <= _CAPACITY // 2:
                self._folder.mkdir(parents=True, exist_ok=True)
                with (
                    path.open("rb") as source,
                    replacing(self._folder / key, durable=False) as entry,
                ):
                    entry.write(_checksum(path))
                    shutil.copyfileobj(source, entry)

    def trim(self) -> None:
        with suppress(OSError):
            entries = [(entry.stat(), entry.path) for entry in os.scandir(self._folder)]
            excess = sum(status.st_size for status, _ in entries) - _CAPACITY
            for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
                if excess <= 0:
                    break
                os.unlink(path)
                excess -= status.st_size
        with suppress(OSError):
            for folder in self._folder.with_name("scratch").iterdir():
                if folder.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    shutil.rmtree(folder)
