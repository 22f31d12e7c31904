"""Calibration data in whatever form it was given, as batches that fit the model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tensorsmith.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    ShapeError,
    UnknownNameError,
    originating_in,
)
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.compiler.ir.sizes import format_shape, same_size
from tensorsmith.measure.comparison import Array, Arrays

# The inputs of all layers are in memory at once, for this many samples.
_OPEN_BATCH = 4
# One batch in this many is held out of calibration.
_HELD_OUT = 5


def as_batches(data: Any, graph: Graph) -> list[Arrays]:
    is_one = isinstance(data, Mapping) or hasattr(data, "shape")
    if not is_one and (isinstance(data, str | bytes) or not isinstance(data, Iterable)):
        raise ArgumentTypeError(
            f"calibration data is arrays, or an iterable of batches of them, not {data!r}"
        )
    batches: list[Arrays] = []
    for at, item in enumerate([data] if is_one else data):
        with originating_in(f"calibration batch {at}"):
            batches += _pieces(_named(item, graph), graph)
    if not batches:
        raise ArgumentError("the calibration data is empty")
    return batches


def hold_out(batches: list[Arrays], graph: Graph) -> tuple[list[Arrays], list[Arrays]]:
    """Batches to set the ranges, and others to measure the error. One sample leaves no others."""
    if len(batches) == 1:
        batches = _parted(batches[0], graph)
    held = range(len(batches) - 1, 0, -_HELD_OUT)[::-1]
    return [x for at, x in enumerate(batches) if at not in held], [batches[at] for at in held]


def _parted(batch: Arrays, graph: Graph) -> list[Arrays]:
    """Two batches of the size of `batch`, each filled with a part of its samples."""
    values = [value for value in graph.inputs if value.name in batch]
    everything = (*values, *graph.outputs.values())
    if not all(x.ndim and same_size(x.shape[0], everything[0].shape[0]) for x in everything):
        return [batch]
    if (count := min(map(len, batch.values()), default=0)) < 2:
        return [batch]
    parts = np.split(np.arange(count), [-max(count // _HELD_OUT, 1)])
    return [{name: x[np.resize(part, count)] for name, x in batch.items()} for part in parts]


def _named(item: Any, graph: Graph) -> Arrays:
    inputs = {value.name: value for value in graph.inputs}
    hint = f"the inputs are {', '.join(inputs)}"
    if not isinstance(item, Mapping):
        arrays = item if isinstance(item, tuple | list) else [item]
        if len(arrays) > len(inputs):
            raise ArgumentError(f"it has {len(arrays)} arrays, which is too many", hint=hint)
        item = dict(zip(inputs, arrays, strict=False))
    for name in item:
        if name not in inputs:
            raise UnknownNameError(f"there is no input {name!r}", hint=hint)
    for name in inputs:
        if name not in item and name not in graph.defaults:
            raise UnknownNameError(f"the input {name!r} is missing", hint=hint)
    return {name: _converted(array, inputs[name]) for name, array in item.items()}


def _converted(given: Any, value: Value) -> Array:
    array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    # Bytes where floats belong are most likely pixels that were never normalised.
    is_alike = array.dtype.kind == "f" if value.dtype.is_float else array.dtype.kind in "iub"
    if array.dtype != value.dtype.numpy and not is_alike:
        raise ArgumentTypeError(f"{value.name!r} is {array.dtype}, expected {value.dtype}")
    converted = array.astype(value.dtype.numpy, copy=False)
    if not value.dtype.is_float and not np.array_equal(converted, array):
        raise ArgumentTypeError(f"{value.name!r} has values that {value.dtype} cannot hold")
    return converted


def _pieces(batch: Arrays, graph: Graph) -> Iterator[Arrays]:
    """Cut up samples that are stacked along a new first axis, or along the batch axis."""
    values = [value for value in graph.inputs if value.name in batch]
    arrays = [batch[value.name] for value in values]
    pairs = list(zip(values, arrays, strict=True))
    counts = {array.shape[:1] for array in arrays}
    if len(counts) == 1 and all(array.ndim == value.ndim + 1 for value, array in pairs):
        for at in range(len(arrays[0])):
            yield from _pieces({name: array[at, ...] for name, array in batch.items()}, graph)
        return
    size = _batch_size(values, graph) if len(counts) == 1 and arrays[0].ndim else None
    if size is None or (isinstance(values[0].shape[0], int) and len(arrays[0]) % size):
        pieces = [batch]
    else:
        starts = range(0, len(arrays[0]), size)
        pieces = [{name: array[at : at + size] for name, array in batch.items()} for at in starts]
    for piece in pieces:
        for value in values:
            _require_fit(piece[value.name], value)
        yield piece


def _batch_size(inputs: list[Value], graph: Graph) -> int | None:
    """How many samples make a batch, if the first axis of everything counts samples."""
    if not all(value.ndim for value in inputs):
        return None
    first = inputs[0].shape[0]
    if isinstance(first, int):
        return first if first and all(same_size(x.shape[0], first) for x in inputs) else None
    everything = (*inputs, *graph.outputs.values())
    return _OPEN_BATCH if all(x.ndim and x.shape[0] is first for x in everything) else None


def _require_fit(array: Array, value: Value) -> None:
    sizes = zip(array.shape, value.shape, strict=False)
    if array.ndim != value.ndim or any(isinstance(n, int) and n != m for m, n in sizes):
        shapes = format_shape(array.shape), format_shape(value.shape)
        raise ShapeError(f"{value.name!r} has the shape {shapes[0]}, expected {shapes[1]}")
