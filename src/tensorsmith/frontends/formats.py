"""Tells which format a model's path or name stands for."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Literal, TypeAlias

from tensorsmith.common.errors import accessing
from tensorsmith.common.files import StrPath, open_file
from tensorsmith.frontends.foreign_files import FOREIGN_SUFFIXES, refuse_foreign

Format: TypeAlias = Literal[
    "onnx", "torch", "mxnet", "transformers", "tflite", "keras", "saved_model"
]

_BY_SUFFIX: dict[str, Format] = {
    ".onnx": "onnx",
    ".pt2": "torch",
    ".json": "mxnet",
    ".params": "mxnet",
    ".gguf": "transformers",
    ".tflite": "tflite",
    ".keras": "keras",
    ".h5": "keras",
    ".hdf5": "keras",
}
_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
_SUFFIXES = (*_BY_SUFFIX, *FOREIGN_SUFFIXES, ".so", ".pb", ".pt", ".pth")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def format_of(model: StrPath) -> Format:
    """A format that we know and do not read is refused. What is unknown is taken for ONNX."""
    path = Path(model)
    if all(os.path.isfile(path / name) for name in ("config.json", "model.weights.h5")):
        return "keras"
    if is_checkpoint(path):
        return "transformers"
    if path.name in _SAVED_MODELS or any(os.path.isfile(path / name) for name in _SAVED_MODELS):
        return "saved_model"
    head = b""
    if not os.path.isdir(path):
        with open_file(path) as file, accessing(path):
            head = file.read(512)
    if head[4:8] == b"TFL3":
        return "tflite"
    found = _BY_SUFFIX.get(path.suffix.lower(), "onnx")
    refuse_foreign(path, head, found)
    return found


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a folder with a config.json, or is no file and is named as on the hub."""
    if os.path.isfile(path / "config.json"):
        return True
    is_local = os.path.lexists(path) or os.path.lexists(path.parent)
    is_named = _HUB_NAME.fullmatch(path.as_posix()) and path.suffix.lower() not in _SUFFIXES
    return bool(is_named and not is_local)
