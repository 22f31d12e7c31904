"""The folder that plugins are installed in: their description, their sources and our headers.

It holds nothing of one machine, so it can be moved, and serves every target.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from tensorsmith.common.errors import FileError, MissingFileError, UnsupportedError, accessing
from tensorsmith.common.files import open_file, require_writable
from tensorsmith.compiler.codegen.cache import content_key
from tensorsmith.plugins.package import Package
from tensorsmith.plugins.sources import write_files

_VERSION = 1
_MANIFEST = "plugins.json"


def install(folder: Path, spec: Mapping[str, Any], package: Package) -> None:
    """Functions cannot be stored, so only their names are."""
    files = {f"src/{name}": contents for name, contents in package.sources.files.items()}
    files |= {f"include/{name}": contents for name, contents in package.headers().items()}
    manifest = {
        "version": _VERSION,
        "externs_dir": str(Path("src", package.sources.externs)),
        "operators": {name: one for name, one in spec.items() if not callable(one)},
        "functions": [name for name, one in spec.items() if callable(one)],
        "files": {name: content_key(contents) for name, contents in files.items()},
    }
    files[_MANIFEST] = f"{json.dumps(manifest, indent=2, default=_plain)}\n".encode()
    present = {name for name in files if (folder / name).is_file()}
    with accessing(folder):
        changed = {name for name in present if (folder / name).read_bytes() != files[name]}
    require_writable(side={folder / name: partial(_is_installed, folder, name) for name in changed})
    write_files(folder, {name: files[name] for name in files if name not in present - changed})


def _is_installed(folder: Path, name: str, file: BinaryIO) -> bool:
    """Whether `file` is as an earlier `install` wrote it, and not added or edited since."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if name == _MANIFEST:
            return {"version", "externs_dir", "operators"} <= set(manifest)
        return bool(manifest["files"][name] == content_key(file.read()))
    except (OSError, ValueError, KeyError, TypeError):
        return False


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
