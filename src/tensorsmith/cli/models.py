"""For commands that take either a library or the model to make one from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import tensorsmith as ts
from tensorsmith.cli.display import showing_progress
from tensorsmith.files import is_native, open_file


def open_model(
    path: Path, shapes: Mapping[str, Sequence[int | str]], threads: int | None
) -> ts.Module:
    with open_file(path) as file:
        if is_native(file.read(4)) or path.suffix == ".so":
            return ts.load_module(path, threads=threads)
    with showing_progress() as progress:
        module = ts.compile(path, shapes=shapes, progress=progress)
    with TemporaryDirectory() as folder:
        module.export_library(library := Path(folder, "model.so"))
        return ts.load_module(library, threads=threads)
