"""Maps a validated library into the process, and owns one instance of it."""

from __future__ import annotations

import _ctypes
import ctypes
import itertools
import os
import platform
import weakref
from typing import Any, BinaryIO

from tensorsmith.errors import ArgumentError, LibraryError
from tensorsmith.files import StrPath
from tensorsmith.runtime import abi

_loads = itertools.count()


class Instance:
    """Threads and working memory in a loaded library. Dropping the last reference unloads it."""

    def __init__(
        self, file: BinaryIO, label: StrPath, description: dict[str, Any], threads: int | None
    ) -> None:
        if threads is not None and (type(threads) is not int or not 0 < threads < 2**31):
            raise ArgumentError(f"threads must be a positive integer, got {threads!r}")
        triple = description["target"]["triple"]
        if triple.split("-")[:2] != [platform.machine(), platform.system().lower()]:
            machine = f"{platform.machine()} {platform.system()}"
            raise LibraryError(f"{label} was compiled for {triple}, and this machine is {machine}")
        try:
            shared = ctypes.CDLL(_unique_path(file))
            entry = shared.tensorsmith_library
        except (OSError, AttributeError) as error:
            raise LibraryError(f"cannot load {label}: {str(error).partition(': ')[2]}") from None
        entry.restype = ctypes.POINTER(abi.Library)
        self.library: abi.Library = entry().contents
        self.handle = ctypes.c_void_p()
        # At exit a daemon thread may be inside a call, and the system frees everything anyway.
        weakref.finalize(self, _unload, self.library, self.handle, shared._handle).atexit = False
        options = abi.Options(ctypes.sizeof(abi.Options), threads or 0)
        if self.library.create(options, self.handle):
            raise self.library.error()


def _unload(library: abi.Library, instance: ctypes.c_void_p, shared: int) -> None:
    library.destroy(instance)
    _ctypes.dlclose(shared)


def _unique_path(file: BinaryIO) -> str:
    """A path to the open `file` that `dlopen` has never seen.

    `dlopen` returns what it already has under a name, even if the file was replaced since. A new
    spelling makes it look at the file, and the descriptor makes that the file we validated.
    """
    path = f"/proc/self/fd/{file.fileno()}"
    folder, name = os.path.split(path if os.path.exists(path) else os.path.abspath(file.name))
    detour = "".join("/." if bit == "1" else "/" for bit in f"{next(_loads):b}")
    return f"{folder}{detour}/{name}"
