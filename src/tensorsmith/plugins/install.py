"""The folder that plugins are installed in: their description, their sources and our headers.

It holds nothing of one machine, so it can be moved, and serves every target.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorsmith.errors import Error, FileError, MissingFileError, UnsupportedError, accessing
from tensorsmith.files import open_file
from tensorsmith.plugins.package import Package
from tensorsmith.plugins.sources import write_files

_VERSION = 1
_MANIFEST = "plugins.json"


def install(folder: Path, spec: Mapping[str, Any], package: Package) -> None:
    """Functions cannot be stored, so only their names are."""
    manifest = {
        "version": _VERSION,
        "externs_dir": str(Path("src", package.sources.externs)),
        "operators": {name: one for name, one in spec.items() if not callable(one)},
        "functions": [name for name, one in spec.items() if callable(one)],
    }
    files = {f"src/{name}": contents for name, contents in package.sources.files.items()}
    files |= {f"include/{name}": contents for name, contents in package.headers().items()}
    if not _is_installation(folder):
        _require_no_loss(folder, {**files, _MANIFEST: b""})
    text = json.dumps(manifest, indent=2, default=_plain)
    write_files(folder, files | {_MANIFEST: f"{text}\n".encode()})


def _is_installation(folder: Path) -> bool:
    try:
        read_installed(folder)
    except Error:
        return False
    return True


def _require_no_loss(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, contents in files.items():
        with accessing(path := folder / name):
            if path.is_file() and path.read_bytes() != contents:
                raise FileError(f"installing would replace {path}", hint="use an empty folder")


def _plain(item: Any) -> Any:
    if isinstance(item, Mapping):
        return dict(item)
    return item.tolist() if hasattr(item, "tolist") else str(item)


def read_installed(folder: Path) -> tuple[dict[str, Any], Path]:
    """The description and the folder of externs that `install` left."""
    path = folder / _MANIFEST
    if folder.is_dir() and not path.exists():
        raise MissingFileError(f"{folder} has no {_MANIFEST}", hint="`build_plugins` installs one")
    with open_file(path) as file:
        try:
            manifest = json.load(file)
            if (version := manifest["version"]) != _VERSION:
                raise UnsupportedError(f"{path} has version {version}", hint="upgrade tensorsmith")
            absent = {name: _absent(name, folder) for name in manifest["functions"]}
            return manifest["operators"] | absent, folder / manifest["externs_dir"]
        except (ValueError, KeyError, TypeError):
            raise FileError(f"{path} is damaged") from None


def _absent(name: str, folder: Path) -> Any:
    def refuse(*inputs: Any, **attributes: Any) -> None:
        raise UnsupportedError(
            f"{name} is a Python function, which {folder} cannot hold",
            hint="load a .py file that has it in a dict named PLUGINS",
        )

    return refuse
