"""Random inputs that a model accepts.

A model does not say which sizes and values are valid, so its structure gives the first guess and
the reference decides.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx

from tensorsmith.checking.compare import Array, Arrays
from tensorsmith.checking.reference import Reference
from tensorsmith.checking.surgery import attribute, nested
from tensorsmith.errors import ExecutionError
from tensorsmith.ir.dtype import as_dtype
from tensorsmith.runtime.description import Parameter

# Lengths that suit text and most networks, then ImageNet's, frames of speech, and the smallest.
_LENGTHS = (64, 224, 512, 16000, 8, 3, 1)
_MOST_ELEMENTS = 1 << 24
_SETTINGS = 8
_KEEP_VALUES = {"Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split"}
_KEEP_VALUES |= {"Gather", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
_TAKE_INDICES = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}


@dataclass(frozen=True)
class _Guess:
    batch: int
    length: int
    positive: bool
    # A decoder's mask covers the cached tokens as well as the new ones.
    mask_covers_cache: bool


def sample(
    model: onnx.ModelProto,
    parameters: Sequence[Parameter],
    given: Arrays,
    reference: Reference,
    seed: int,
) -> tuple[Arrays, Arrays]:
    """`given`, completed with random values of `parameters`, and the reference's outputs."""
    if all(parameter.name in given for parameter in parameters):
        return given, reference.run(given)
    tables = _indexed_tables(model)
    failures, usable = [], []
    for positive in (False, True):
        for guess, shapes in _attempts(parameters, given, positive):
            random = np.random.default_rng(seed)
            known = {name: array.shape for name, array in given.items()} | shapes
            inputs = given | {
                p.name: _draw(p, shapes[p.name], _bound(tables.get(p.name), known), guess, random)
                for p in parameters
                if p.name not in given
            }
            try:
                usable.append((inputs, reference.run(inputs)))
                break
            except ExecutionError as error:
                failures.append(error)
        # NaN would agree with NaN, and prove nothing.
        if usable and all(np.isfinite(x).all() for x in usable[-1][1].values()):
            return usable[-1]
    if usable:
        return usable[0]
    cause = failures[0].cause if failures else "they would be too large"
    raise ExecutionError(
        f"found no random inputs that the model accepts ({cause})",
        hint="give sizes with --shape, or values with --input",
    )


def _attempts(
    parameters: Sequence[Parameter], given: Arrays, positive: bool
) -> Iterator[tuple[_Guess, dict[str, tuple[int, ...]]]]:
    tried = []
    for length, batch, covers in product(_LENGTHS, (2, 1), (False, True)):
        guess = _Guess(batch, length, positive, covers)
        shapes = _shapes(parameters, given, guess)
        if shapes not in tried and not any(
            math.prod(shapes[p.name]) > _MOST_ELEMENTS and shapes[p.name] != p.shape
            for p in parameters
            if p.name in shapes
        ):
            tried.append(shapes)
            yield guess, shapes


def _shapes(
    parameters: Sequence[Parameter], given: Arrays, guess: _Guess
) -> dict[str, tuple[int, ...]]:
    sizes: dict[int | str, int] = {}
    for p in parameters:
        if p.name in given:
            sizes.update(zip(p.shape or (), given[p.name].shape, strict=False))
    # Masks come last, so that only a size that no other input has counts as the mask's own.
    missing = sorted((p for p in parameters if p.name not in given), key=_is_mask)
    lengths = []
    for p in missing:
        for axis, size in enumerate(p.shape or ()):
            if isinstance(size, int):
                sizes[size] = size
            elif axis == 0 or "batch" in size.lower():
                sizes.setdefault(size, guess.batch)
            elif not _is_mask(p):
                sizes.setdefault(size, guess.length)
                lengths += [size] if size not in lengths else []
            else:
                total = sum(sizes[name] for name in lengths[:2])
                sizes.setdefault(size, total if guess.mask_covers_cache else guess.length)
    return {p.name: tuple(sizes[size] for size in p.shape or ()) for p in missing}


def _is_mask(parameter: Parameter) -> bool:
    return "mask" in parameter.name.lower()


def _draw(
    parameter: Parameter,
    shape: tuple[int, ...],
    bound: int | None,
    guess: _Guess,
    random: np.random.Generator,
) -> Array:
    dtype, name = as_dtype(parameter.dtype), parameter.name.lower()
    lowest, highest = (0, 2**24) if dtype.is_float else map(int, dtype.limits)
    values: Array
    if _is_mask(parameter):
        values = np.ones(shape)
        if len(shape) == 2:
            values[1:, shape[1] - shape[1] // 4 :] = 0
    elif bound is not None:
        values = random.integers(0, max(min(bound, highest), 1), shape)
    elif dtype.is_float:
        is_setting = len(shape) <= 1 and math.prod(shape) <= _SETTINGS
        positive = guess.positive or is_setting
        values = random.uniform(0.5, 1, shape) if positive else random.standard_normal(shape)
    elif dtype.bits == 8:
        values = random.integers(lowest, highest + 1, shape)
    elif "len" in name and len(shape) <= 1:
        values = np.full(shape, 1 if guess.positive else guess.length)
    else:
        # Small, in case they are indices or counts, and not zero, in case they divide.
        values = np.ones(shape) if guess.positive else random.integers(1, 4, shape)
    return np.asarray(values).astype(dtype.numpy)


# The size of an indexed axis, or the name and axis of the input that has it.
_Table = int | tuple[str, int]


def _bound(tables: list[_Table] | None, shapes: Mapping[str, Sequence[int]]) -> int | None:
    """The first index that is too large for one of `tables`. For an unknown one only 0 is safe."""
    if tables is None:
        return None
    sizes = [t if isinstance(t, int) else shapes[t[0]][t[1]] for t in tables if _known(t, shapes)]
    return min(sizes, default=1)


def _known(table: _Table, shapes: Mapping[str, Sequence[int]]) -> bool:
    return isinstance(table, int) or table[0] in shapes


def _indexed_tables(model: onnx.ModelProto) -> dict[str, list[_Table]]:
    """For each input whose values are used as indices, what they index."""
    origins = {info.name: {info.name} for info in model.graph.input}
    weights = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
    tables: dict[str, list[_Table]] = {}
    for node in nested(model.graph.node):
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            weights[node.output[0]] = list(node.attribute[0].t.dims)
        elif node.op_type in ("Cast", "DequantizeLinear", "Identity") and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]]
        if node.op_type in _TAKE_INDICES:
            data, axis = node.input[0], int(str(attribute(node, "axis", 0)))
            table: _Table = (data, axis)
            if data in weights:
                table = min(weights[data]) if node.op_type.endswith("ND") else weights[data][axis]
            for name in origins.get(node.input[1], ()):
                tables.setdefault(name, []).append(table)
        if node.op_type in _KEEP_VALUES:
            carriers = node.input if node.op_type == "Concat" else node.input[:1]
            sources = {name for carrier in carriers for name in origins.get(carrier, ())}
            origins.update(dict.fromkeys(node.output, sources))
    return tables
