"""Opening, recognising and replacing the files that users name.

Every file is read through `open_file` and written through `replacing`, so one guard sees both.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from tensorsmith.common.drafts import draft
from tensorsmith.common.errors import ArgumentError, FileError, MissingFileError, accessing, filling

StrPath: TypeAlias = str | os.PathLike[str]
# The real path of each file that a job read, by device and inode. None is a file that it made.
FilesRead: TypeAlias = dict[tuple[int, int], str | None]
# Tells from its contents whether a file is one that we wrote.
IsOurs: TypeAlias = Callable[[BinaryIO], bool]

_JOB: ContextVar[FilesRead] = ContextVar("job")

_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the real file",
    b"PK\x03\x04": "a ZIP archive, such as a PyTorch checkpoint or an .npz file",
    b"\x80\x02": "a pickle, such as a PyTorch checkpoint",
    b"\x80\x04": "a pickle, such as a PyTorch checkpoint",
    b"\x93NUMPY": "a NumPy array",
    b"\x89HDF": "an HDF5 file, such as a Keras model",
    b"\x1f\x8b": "compressed with gzip",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"GGUF": "a GGUF file",
    b"<!doctype": "a web page",
    b"<!DOCTYPE": "a web page",
    b"<html": "a web page",
}


def is_native(head: bytes) -> bool:
    """Whether a file that starts with `head` is ELF, Mach-O, PE or WebAssembly."""
    return head.startswith((b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ", b"\0asm"))


def identify(head: bytes) -> str | None:
    """What a file that starts with `head` is, for a message that says why it is the wrong one."""
    if is_native(head):
        return "a native library or program"
    if head[4:8] == b"TFL3":
        return "a TensorFlow Lite model"
    if head[5:10] == b'\0\0\0{"':
        return "a safetensors file, which holds weights but no graph"
    return next((kind for start, kind in _SIGNATURES.items() if head.startswith(start)), None)


@contextmanager
def job(earlier: FilesRead | None = None) -> Iterator[FilesRead]:
    """Nothing that is read in here, or was read `earlier`, can be written over in here.

    A job inside another is part of it.
    """
    read = _JOB.get({})
    read.update(earlier or {})
    token = _JOB.set(read)
    try:
        yield read
    finally:
        _JOB.reset(token)


def _identity(path: StrPath) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def open_file(path: StrPath) -> BinaryIO:
    """Open a regular file. Opening a pipe to find out would block."""
    with accessing(path):
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
            raise FileError(f"cannot read {path}: it is a device or a pipe, not a file")
        read, identity = _JOB.get({}), _identity(path)
        if read.get(identity, "") is not None:
            read[identity] = os.path.realpath(path)
        return open(path, "rb")


def require_writable(*paths: StrPath | None, side: Mapping[Path, IsOurs] | None = None) -> None:
    """Refuse a set of outputs, before any is written, if writing would fail or lose a file.

    The user named `paths`, of which None is left out. We chose the names of the `side` files.
    """
    taken: dict[Path, StrPath] = {}
    for path in [*(path for path in paths if path is not None), *(side or ())]:
        final = Path(os.path.realpath(path))
        if final in taken:
            raise ArgumentError(f"the outputs {taken[final]} and {path} each need their own file")
        taken[final] = path
        with accessing(path, "write"):
            _require_place(path, final)
            _require_unread(path, final)
    for path, is_ours in (side or {}).items():
        with accessing(path, "write"), suppress(FileNotFoundError), open(path, "rb") as file:
            if file.peek(1) and not is_ours(file):
                raise FileError(
                    f"writing {path} would replace a file that tensorsmith did not write",
                    hint="move it away, or give the output another name",
                )


def _require_place(path: StrPath, final: Path) -> None:
    if final.exists() and not final.is_file():
        kind = "a folder" if final.is_dir() else "a device or a pipe"
        raise FileError(f"cannot write {path}: it is {kind}, not a file")
    if not final.parent.is_dir():
        raise MissingFileError(f"cannot write {path}: there is no folder {final.parent}")
    if not os.access(final.parent, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is not writable")


def _require_unread(path: StrPath, final: Path) -> None:
    source = final.exists() and _JOB.get({}).get(_identity(final))
    # The inode of a file that was deleted since may now be another's.
    if source and os.path.exists(source) and final.samefile(source):
        raise ArgumentError(
            f"writing {path} would replace the model or another input, {source}",
            hint="give the output another name",
        )


def starts_with(head: bytes) -> IsOurs:
    return lambda file: file.read(len(head)) == head


def holds(contents: bytes) -> IsOurs:
    return lambda file: file.read(len(contents) + 1) == contents


def write_npz(file: BinaryIO, arrays: Mapping[str, Any]) -> None:
    """`np.savez` takes names as keywords, so it cannot save an array called "file"."""
    import zipfile

    import numpy as np

    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


@contextmanager
def replacing(path: StrPath, *, mode: int = 0o666, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the name `path` once it is whole.

    The old file is unlinked, not overwritten, so a process that has it mapped is unharmed. Whoever
    could not read it cannot read the new one.
    """
    require_writable(path)
    final = Path(os.path.realpath(path))
    with accessing(path, "write"), filling(final.parent):
        if final.exists():
            old = final.stat().st_mode
            mode &= stat.S_IRWXU | old | (old & 0o044) >> 2
        with draft(final, lambda name: name.touch(mode | 0o600, exist_ok=False)) as name:
            with open(name, "r+b") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            _JOB.get({})[_identity(name)] = None
            name.replace(final)
