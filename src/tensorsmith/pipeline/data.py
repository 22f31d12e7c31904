"""The batches that a pipeline runs on, from wherever its configuration says."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tensorsmith.checking.compare import Arrays
from tensorsmith.errors import Error, FileError, accessing
from tensorsmith.files import open_file, replacing, write_npz
from tensorsmith.graph.graph import Graph
from tensorsmith.pipeline.config import Dataset, is_random
from tensorsmith.pipeline.original import Original
from tensorsmith.quantize.data import as_batches
from tensorsmith.runtime.description import Parameter


def load_batches(dataset: Dataset, original: Original) -> list[Arrays]:
    if is_random(dataset.loader):
        return [original.random_batch(seed) for seed in range(dataset.most_batches or 0)]
    try:
        data = dataset.loader.value
        if isinstance(data, str | os.PathLike):
            data = _read(Path(data))
        elif callable(data):
            data = data()
        if isinstance(data, Iterable) and not (isinstance(data, Mapping) or hasattr(data, "shape")):
            data = islice(data, dataset.most_batches)
        return as_batches(data, _taking(original.inputs))[: dataset.most_batches]
    except Error as error:
        batch = (error.origin or "").replace("calibration ", ", ")
        error.origin = f"{dataset.loader.path}{batch}"
        raise


def _taking(inputs: Sequence[Parameter]) -> Graph:
    graph = Graph()
    for parameter in inputs:
        graph.input(parameter.name, parameter.shape or (), parameter.dtype)
    return graph


def _read(path: Path) -> Iterator[Any]:
    """A NumPy file, or a folder of them."""
    with accessing(path):
        paths = sorted(path.glob("*.np[yz]")) if path.is_dir() else [path]
    for one in paths:
        with open_file(one) as file:
            try:
                loaded = np.load(file, allow_pickle=False)
                yield loaded if isinstance(loaded, np.ndarray) else dict(loaded)
            except (ValueError, EOFError, zipfile.BadZipFile):
                raise FileError(f"{one} is not a whole .npy or .npz file of plain arrays") from None


def save_batches(folder: Path, batches: Sequence[Arrays]) -> None:
    with accessing(folder, "write"):
        folder.mkdir(parents=True, exist_ok=True)
    for at, batch in enumerate(batches):
        with replacing(folder / f"{at:04}.npz") as file:
            write_npz(file, batch)
