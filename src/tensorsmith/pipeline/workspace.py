"""The folder that a pipeline writes to, which may hold files of the user's too."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from tensorsmith.common.errors import accessing
from tensorsmith.common.files import IsOurs, replacing, require_writable, starts_with, write_npz
from tensorsmith.measure.comparison import Arrays
from tensorsmith.runtime.description import is_library

_IS_REPORT = starts_with(b'{\n  "version": 1,\n  "success"')
_BATCH_FOLDERS = ("inputs", "outputs")


class Workspace:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._report, self.library = folder / "report.json", folder / "model.so"
        _make(folder)
        side: dict[Path, IsOurs] = {self._report: _IS_REPORT, self.library: is_library}
        if not self._report.exists():
            # Our batches look like any others, but never come without a report.
            for name in _BATCH_FOLDERS:
                side |= dict.fromkeys(
                    folder.glob(f"{name}/[0-9][0-9][0-9][0-9].npz"), lambda _: False
                )
        require_writable(side=side)

    def save_batches(self, inputs: Sequence[Arrays], outputs: Sequence[Arrays]) -> None:
        files: dict[Path, Arrays] = {}
        for name, batches in zip(_BATCH_FOLDERS, (inputs, outputs), strict=True):
            _make(folder := self._folder / name)
            files |= {folder / f"{at:04}.npz": batch for at, batch in enumerate(batches)}
        require_writable(*files)
        for path, batch in files.items():
            with replacing(path) as file:
                write_npz(file, batch)

    def save_report(self, text: str) -> None:
        with replacing(self._report) as file:
            file.write(f"{text}\n".encode())


def _make(folder: Path) -> None:
    with accessing(folder, "write"):
        folder.mkdir(parents=True, exist_ok=True)
