"""The folder objects of `tvm.support.utils` and of MSC."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Self

from tensorsmith.common.errors import ArgumentError, accessing
from tensorsmith.common.files import StrPath
from tensorsmith.compat.missing import Partial


class Folder(Partial):
    spelling = "tvm.support.utils.TempDirectory"

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).absolute()
        with accessing(path, "make"):
            self.path.mkdir(parents=True, exist_ok=True)

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def relpath(self, name: str) -> str:
        return str(self.path / name)

    def listdir(self) -> list[str]:
        return os.listdir(self.path)

    def create_dir(self, name: str) -> Folder:
        return Folder(self.path / name)

    def remove(self) -> None:
        if Path.cwd().is_relative_to(self.path.resolve()):
            raise ArgumentError(f"{self.path} holds the current folder, so it is not removed")
        shutil.rmtree(self.path, ignore_errors=True)

    destory = remove  # MSC's spelling


class _TemporaryFolder(Folder):
    """It lasts until the end of its `with` block, or its last reference."""

    def __init__(self) -> None:
        super().__init__(tempfile.mkdtemp())
        self._clean = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._clean()


def tempdir() -> Folder:
    return _TemporaryFolder()


def msc_dir(path: StrPath | None = None) -> Folder:
    return _TemporaryFolder() if path is None else Folder(path)
