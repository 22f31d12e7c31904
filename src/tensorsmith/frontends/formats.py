"""Tells which format a model's path or name stands for."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Literal, TypeAlias

from tensorsmith.common.files import StrPath

Format: TypeAlias = Literal["onnx", "torch", "mxnet", "transformers"]

_BY_SUFFIX: dict[str, Format] = {
    ".onnx": "onnx",
    ".pt2": "torch",
    ".json": "mxnet",
    ".params": "mxnet",
    ".gguf": "transformers",
}
_OTHER_SUFFIXES = (".so", ".pb", ".pt", ".pth")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def format_of(model: StrPath) -> Format:
    """What is nothing else is taken for ONNX, whose reader says what it is instead."""
    path = Path(model)
    if is_checkpoint(path):
        return "transformers"
    found = _BY_SUFFIX.get(path.suffix.lower(), "onnx")
    # transformers would ask the hub for a file that is missing.
    return "onnx" if found == "transformers" and not os.path.isfile(path) else found


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a folder with a config.json, or is no file and is named as on the hub."""
    if os.path.isfile(path / "config.json"):
        return True
    is_local = os.path.lexists(path) or os.path.lexists(path.parent)
    has_suffix = path.suffix.lower() in (*_BY_SUFFIX, *_OTHER_SUFFIXES)
    return bool(_HUB_NAME.fullmatch(path.as_posix()) and not has_suffix and not is_local)
