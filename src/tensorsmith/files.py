"""Opening, recognising and replacing the files that users name."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from tensorsmith.errors import FileError, MissingFileError, accessing

StrPath: TypeAlias = str | os.PathLike[str]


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


def open_file(path: StrPath) -> BinaryIO:
    """Open a regular file. Opening a pipe to find out would block."""
    with accessing(path):
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
            raise FileError(f"cannot read {path}: it is a device or a pipe, not a file")
        return open(path, "rb")


def require_writable(path: StrPath) -> Path:
    """The file that writing to `path` would make. Long jobs ask first, so as to fail early."""
    final = Path(os.path.realpath(path))
    with accessing(path, "write"):
        if final.exists() and not final.is_file():
            kind = "a folder" if final.is_dir() else "a device or a pipe"
            raise FileError(f"cannot write {path}: it is {kind}, not a file")
        if not final.parent.is_dir():
            raise MissingFileError(f"cannot write {path}: there is no folder {final.parent}")
        if not os.access(final.parent, os.W_OK):
            raise FileError(f"cannot write {path}: its folder is not writable")
    return final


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

    The old file is unlinked, not overwritten, so a process that has it mapped is unharmed.
    """
    final = require_writable(path)
    draft = final.with_name(f".{final.name[:48]}.{os.urandom(6).hex()}.partial")
    with accessing(path, "write"):
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
