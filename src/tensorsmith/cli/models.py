"""For commands that take either a library or the model to make one from, here or on a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import tensorsmith as ts
from tensorsmith import rpc
from tensorsmith.cli.display import showing_progress
from tensorsmith.files import is_native, open_file
from tensorsmith.runtime.description import read_description


def open_library(path: Path, threads: int | None, remote: str | None) -> ts.Module:
    """A remote module keeps its session open."""
    if remote is None:
        return ts.load_module(path, threads=threads)
    with open_file(path) as file:
        read_description(file, path)  # Before waiting for a device, and before sending it.
    return _send(path, rpc.connect(remote), threads)


def open_model(
    path: Path, shapes: Mapping[str, Sequence[int | str]], threads: int | None, remote: str | None
) -> ts.Module:
    with open_file(path) as file:
        if is_native(file.read(4)) or path.suffix == ".so":
            return open_library(path, threads, remote)
    session = None if remote is None else rpc.connect(remote)
    with showing_progress() as progress:
        target = session.target if session else "cpu"
        module = ts.compile(path, target, shapes=shapes, progress=progress)
    with TemporaryDirectory() as folder:
        module.export_library(library := Path(folder, "model.so"))
        if session:
            return _send(library, session, threads)
        return ts.load_module(library, threads=threads)


def _send(library: Path, session: rpc.Session, threads: int | None) -> ts.Module:
    # TVM's servers choose a loader by the suffix.
    name = library.with_suffix(".so").name
    session.upload(library, name)
    return session.load_module(name, threads=threads)
