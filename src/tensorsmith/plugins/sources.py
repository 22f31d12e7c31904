"""The user's files that a plugin is made from: those it names, and all that they include."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tensorsmith.common.errors import ArgumentError, accessing, originating_in
from tensorsmith.common.files import open_file, replacing
from tensorsmith.plugins.spec import Spec

_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">\n\0]+)[">]', re.MULTILINE)
_SUFFIXES = {"source": (".cc", ".cpp", ".cxx", ".c", ".cu"), "lib": (".a", ".o")}


@dataclass(frozen=True)
class Sources:
    """A snapshot, so that every target is built from the same text.

    `files` are named from `root`. That is the folder `externs`, or lies above it if a file does.
    """

    root: Path
    externs: str
    files: Mapping[str, bytes]

    def name(self, given: str) -> str:
        """The key in `files` of the file that a description calls `given`."""
        return os.path.relpath(self.root / self.externs / given, self.root)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, contents in files.items():
        with accessing(folder / name, "write"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name, durable=False) as file:
            file.write(contents)


def read_sources(specs: Iterable[Spec], externs_dir: Path) -> Sources:
    folder = Path(os.path.abspath(externs_dir))
    found: dict[Path, bytes] = {}

    def read(path: Path) -> None:
        path = Path(os.path.normpath(path))
        if path not in found:
            with open_file(path) as file:
                found[path] = file.read()
            for name in map(os.fsdecode, _INCLUDE.findall(found[path])):
                places = () if os.path.isabs(name) else (path.parent / name, folder / name)
                if included := next(filter(os.path.isfile, places), None):
                    read(included)

    for extern in (extern for spec in specs for extern in spec.externs.values()):
        for key, name in extern.files.items():
            with originating_in(f"{extern.path}[{key!r}]"):
                if key in _SUFFIXES and not name.endswith(_SUFFIXES[key]):
                    raise ArgumentError(f"{name!r} must end in one of {', '.join(_SUFFIXES[key])}")
                if os.path.isabs(name):
                    raise ArgumentError(f"{name!r} must be relative to `externs_dir`")
                read(folder / name)
    root = Path(os.path.commonpath([folder, *found]))
    files = {str(path.relative_to(root)): found[path] for path in sorted(found)}
    return Sources(root, str(folder.relative_to(root)), files)
