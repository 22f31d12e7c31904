"""Maps a validated library into the process, and owns one instance of it.

The RPC server uses this where there is only the standard library.
"""

from __future__ import annotations

import _ctypes
import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from tensorsmith.common.errors import ArgumentError, Error, ExecutionError, LibraryError
from tensorsmith.common.files import StrPath
from tensorsmith.common.target import this_machine
from tensorsmith.runtime import abi


class Host(NamedTuple):
    """Runs global functions for compiled code, and gives back the exceptions that they raised."""

    function: Any  # an abi.HostFunction
    claim_exception: Callable[[int], BaseException]


class Mapping:
    """A library's code in the process. Dropping the last reference unloads it."""

    def __init__(self, shared: ctypes.CDLL) -> None:
        weakref.finalize(self, _ctypes.dlclose, shared._handle).atexit = False


def require_threads(threads: object) -> None:
    if threads is not None and (type(threads) is not int or not 0 < threads < 2**31):
        raise ArgumentError(f"threads must be a positive integer, got {threads!r}")


class Instance:
    """Threads and working memory in a loaded library. `devices` is None unless it is for a GPU."""

    def __init__(
        self,
        file: BinaryIO,
        label: StrPath,
        description: dict[str, Any],
        threads: int | None,
        host: Host | None = None,
    ) -> None:
        require_threads(threads)
        triple = description["target"]["triple"]
        if triple != (machine := this_machine()):
            raise LibraryError(f"{label} was compiled for {triple}, and this machine is {machine}")
        try:
            shared = ctypes.CDLL(_unique_path(file))
            entry = shared.tensorsmith_library
        except (OSError, AttributeError) as error:
            raise LibraryError(f"cannot load {label}: {str(error).partition(': ')[2]}") from None
        self.mapping = Mapping(shared)
        entry.restype = ctypes.POINTER(abi.Library)
        if (version := entry().contents.abi_version) != abi.ABI_VERSION:
            raise LibraryError(
                f"{label} has ABI version {version}, expected {abi.ABI_VERSION}",
                hint="upgrade tensorsmith",
            )
        self.library: abi.Library = entry().contents
        has_devices = self.library.size > abi.Library.devices.offset and self.library.devices
        self.devices: abi.Devices | None = self.library.devices.contents if has_devices else None
        self.handle = ctypes.c_void_p()
        # At exit a daemon thread may be inside a call, and the system frees everything anyway.
        weakref.finalize(self, _destroy, self.library, self.handle, self.mapping).atexit = False
        self._host = host
        options = abi.Options(ctypes.sizeof(abi.Options), threads or 0)
        if host:
            options.host = host.function
        if self.library.create(options, self.handle):
            raise self.error()

    def error(self) -> BaseException:
        """This thread's most recent failure, as an exception."""
        record = self.library.last_error().contents
        if record.cause and self._host:
            return self._host.claim_exception(record.cause)
        return recorded_error(record)


def recorded_error(record: abi.ErrorRecord) -> Error:
    kind = abi.ERROR_TYPES.get(record.kind.decode(), ExecutionError)
    return kind(record.message.decode(errors="replace").rstrip())


def _destroy(library: abi.Library, instance: ctypes.c_void_p, _keeps_code: Mapping) -> None:
    library.destroy(instance)


def _unique_path(file: BinaryIO) -> str:
    """A path to the open `file` that names no other file, now or later.

    `dlopen` returns what it already has under a name, even if the file was replaced since. So the
    path spells out the file's identity in slashes and dots, and the descriptor makes it the file
    that we validated.
    """
    path = f"/proc/self/fd/{file.fileno()}"
    folder, name = os.path.split(path if os.path.exists(path) else os.path.abspath(file.name))
    status = os.fstat(file.fileno())
    identity = f"{status.st_dev:064b}{status.st_ino:064b}"
    detour = "".join("/." if bit == "1" else "/" for bit in identity)
    return f"{folder}{detour}/{name}"
