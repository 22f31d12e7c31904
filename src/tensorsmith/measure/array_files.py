"""Reads arrays from .npy, .npz and ONNX .pb files. An array without a name has the name ""."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tensorsmith.common.errors import FileError, accessing, originating_in
from tensorsmith.common.files import StrPath
from tensorsmith.measure.comparison import Arrays

NUMPY_SUFFIXES = (".npy", ".npz")


def array_files(path: Path, suffixes: Collection[str]) -> list[Path]:
    """The file `path`, or those in that folder."""
    with accessing(path):
        path.stat()
        found = sorted(path.iterdir()) if path.is_dir() else [path]
    if not (files := [file for file in found if file.suffix.lower() in suffixes]):
        hint = "save the model's inputs as .npy or .npz files"
        raise FileError(f"there are no arrays in {path}", hint=hint)
    return files


def read_numpy(file: BinaryIO, path: StrPath) -> Arrays:
    try:
        loaded = np.load(file, allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"{path} is cut short or holds no plain array: {error}") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise FileError(f"{path} is a ZIP archive of other things than arrays")
    return arrays


def read_tensor_proto(file: BinaryIO, path: StrPath) -> Arrays | None:
    import onnx
    from google.protobuf.message import DecodeError

    from tensorsmith.frontends.onnx.external import confine
    from tensorsmith.frontends.onnx.reader import read_tensor

    try:
        tensor = onnx.TensorProto.FromString(file.read())
    except DecodeError:
        return None
    if not tensor.data_type:
        return None
    with originating_in(str(path)):
        confine(tensor, Path(path))
        return {tensor.name: read_tensor(tensor, Path(path).parent)}
