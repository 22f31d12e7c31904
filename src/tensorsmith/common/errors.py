"""Every error that tensorsmith raises, each also the built-in that a Python user would catch."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of all tensorsmith errors: a cause, where it arose, and what to do about it."""

    def __init__(self, cause: str, *, hint: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.hint = hint
        self.origin: str | None = None

    def __str__(self) -> str:
        text = f"{self.origin}: {self.cause}" if self.origin else self.cause
        return f"{text}; {self.hint}" if self.hint else text


class ArgumentError(Error, ValueError):
    """An argument has a value that cannot be used."""


class ArgumentTypeError(Error, TypeError):
    """An argument is of the wrong kind or dtype, or arguments are too few or too many."""


class ShapeError(ArgumentError):
    """Ranks or sizes do not fit together."""


class ContextError(ArgumentError):
    """A language model's context has no room for more tokens."""


class BoundsError(Error, IndexError):
    """An index lies outside its tensor."""


class DivisionError(Error, ZeroDivisionError):
    """An integer was divided by zero."""


class UnknownNameError(Error, KeyError):
    """No input, output or function has the name that was asked for."""


class ScheduleError(Error, ValueError):
    """A schedule would change the result, or cannot be applied."""


class ModelError(Error, ValueError):
    """A model is damaged or invalid."""


class UnsupportedError(Error, NotImplementedError):
    """The request is valid, but tensorsmith cannot compile it."""


class FileError(Error, OSError):
    """A file cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file does not exist."""


class LibraryError(Error, OSError):
    """A library is damaged, is not ours, or cannot run on this machine."""


class OutOfMemoryError(Error, MemoryError):
    """Compiled code could not allocate what it needs."""


class ExecutionError(Error, RuntimeError):
    """Compiled code failed for a reason that has no more specific type."""


class RemoteError(Error, ConnectionError):
    """A remote device cannot be reached, or its session has ended."""


class RemoteTimeoutError(RemoteError, TimeoutError):
    """A remote device did not answer in time, or its session has used up its time."""


class MissingPackageError(Error, ImportError):
    """An optional package is not installed."""

    def __init__(self, purpose: str, package: str, *, extra: str) -> None:
        hint = f"install tensorsmith with the `{extra}` extra, as in `pip install '.[{extra}]'`"
        super().__init__(f"{purpose} needs the package {package}", hint=hint)


class ToolchainError(Error, RuntimeError):
    """The C compiler or the linker failed."""


class InternalError(Error, AssertionError):
    """A bug in tensorsmith."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, hint="this is a bug in tensorsmith, please report it")


@contextmanager
def originating_in(origin: str) -> Iterator[None]:
    """Name `origin` in any error that passes through and has none yet."""
    try:
        yield
    except Error as error:
        error.origin = error.origin or origin
        raise


@contextmanager
def accessing(path: object, verb: str = "read") -> Iterator[None]:
    """Turn the operating system's errors about `path` into ours."""
    try:
        yield
    except Error:
        raise
    except FileNotFoundError:
        raise MissingFileError(f"cannot {verb} {path}: no such file or folder") from None
    except IsADirectoryError:
        raise FileError(f"cannot {verb} {path}: it is a folder, not a file") from None
    except OSError as error:
        raise FileError(f"cannot {verb} {path}: {(error.strerror or str(error)).lower()}") from None


@contextmanager
def filling(folder: object) -> Iterator[None]:
    """Name `folder` if its disk has no room for what is written."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise FileError(f"cannot write to {folder}: {str(error.strerror).lower()}") from None
