"""The batches that a pipeline runs on, from wherever its configuration says."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from tensorsmith.common.errors import Error
from tensorsmith.common.files import open_file
from tensorsmith.compiler.graph.graph import Graph
from tensorsmith.measure.array_files import NUMPY_SUFFIXES, array_files, read_numpy
from tensorsmith.measure.comparison import Array, Arrays
from tensorsmith.pipeline.configuration import Dataset, is_random
from tensorsmith.pipeline.original import Original
from tensorsmith.quantize.batches import as_batches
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


def _read(path: Path) -> Iterator[Array | Arrays]:
    for one in array_files(path, NUMPY_SUFFIXES) if path.is_dir() else [path]:
        with open_file(one) as file:
            arrays = read_numpy(file, one)
        yield arrays.get("", arrays)
