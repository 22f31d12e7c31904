"""Random inputs that a model accepts.

A model does not say which sizes and values are valid, so its structure gives the first guess and
the reference decides.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product

import numpy as np
import onnx

from tensorsmith.common.errors import ExecutionError
from tensorsmith.compiler.ir.dtype import as_dtype
from tensorsmith.measure.checking.references import Reference
from tensorsmith.measure.checking.surgery import attribute, nested
from tensorsmith.measure.comparison import Array, Arrays, is_finite
from tensorsmith.measure.random_inputs import is_mask, random_array, with_sizes
from tensorsmith.runtime.abi import NARROW_DTYPES
from tensorsmith.runtime.description import Parameter

# Lengths that suit text and most networks, then ImageNet's, frames of speech, and the smallest.
_LENGTHS = (64, 224, 512, 16000, 8, 3, 1)
_MOST_ELEMENTS = 1 << 24
_SETTINGS = 8
_KEEP_VALUES = {"Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split"}
_KEEP_VALUES |= {"Gather", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
_TAKE_INDICES = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}
# ONNX Runtime's lookups, with the positions of their indices and tables.
_EMBEDDINGS = {
    **dict.fromkeys(("EmbedLayerNormalization", "QEmbedLayerNormalization"), ((0, 2), (1, 4))),
    "GatherBlockQuantized": ((1, 0),),
}


def sample(
    model: onnx.ModelProto,
    parameters: Sequence[Parameter],
    given: Arrays,
    reference: Reference,
    seed: int,
) -> tuple[Arrays, Arrays]:
    """`given`, completed with random values of `parameters`, and the reference's outputs."""
    return sample_with(reference.run, _indexed_tables(model), parameters, given, seed)


def sample_with(
    run: Callable[[Arrays], Arrays],
    tables: Mapping[str, Sequence[_Table]],
    parameters: Sequence[Parameter],
    given: Arrays,
    seed: int,
) -> tuple[Arrays, Arrays]:
    """The same for any model that `run` runs, and whose inputs index `tables`."""
    if all(parameter.name in given for parameter in parameters):
        return given, run(given)
    failures, usable = [], []
    for positive in (False, True):
        for length, missing in _attempts(parameters, given):
            random, inputs = np.random.default_rng(seed), dict(given)
            shapes = {name: x.shape for name, x in given.items()}
            shapes |= {p.name: _sizes(p) for p in missing}
            for p in missing:
                bound = _bound(tables.get(p.name), shapes)
                inputs[p.name] = _draw(p, bound, length, positive, random).astype(p.dtype)
            try:
                usable.append((inputs, run(inputs)))
                break
            except ExecutionError as error:
                failures.append(error)
        # NaN would agree with NaN, and prove nothing.
        if usable and is_finite(usable[-1][1]):
            return usable[-1]
    if usable:
        return usable[0]
    cause = failures[0].cause if failures else "they would be too large"
    raise ExecutionError(
        f"found no random inputs that the model accepts ({cause})",
        hint="give sizes with --shape, or values with --input",
    )


def _attempts(
    parameters: Sequence[Parameter], given: Arrays
) -> Iterator[tuple[int, list[Parameter]]]:
    tried = []
    for length, batch, covers in product(_LENGTHS, (2, 1), (False, True)):
        missing = with_sizes(parameters, given, batch, length, covers)
        guessed = [p for p in missing if p not in parameters]
        if missing not in tried and all(math.prod(_sizes(p)) <= _MOST_ELEMENTS for p in guessed):
            tried.append(missing)
            yield length, missing


def _sizes(parameter: Parameter) -> tuple[int, ...]:
    return tuple(map(int, parameter.shape or ()))


def _draw(
    p: Parameter, bound: int | None, length: int, positive: bool, random: np.random.Generator
) -> Array:
    if p.dtype in NARROW_DTYPES:
        return random_array(p, random)
    dtype, shape = as_dtype(p.dtype), _sizes(p)
    if is_mask(p):
        values = np.ones(shape)
        if len(shape) == 2:
            values[1:, shape[1] - shape[1] // 4 :] = 0
        return values
    if bound is not None:
        highest = 2**24 if dtype.is_float else int(dtype.limits[1])
        return np.asarray(random.integers(0, max(min(bound, highest), 1), shape))
    if dtype.is_float and (positive or (len(shape) <= 1 and math.prod(shape) <= _SETTINGS)):
        return np.asarray(random.uniform(0.5, 1, shape))
    if dtype.is_float or dtype.bits == 8:
        return random_array(p, random, range(2) if dtype == "bool" else None)
    if "len" in p.name.lower() and len(shape) <= 1:
        return np.full(shape, 1 if positive else length)
    # Small, in case they are indices or counts, and not zero, in case they divide.
    return random_array(p, random, None if positive else range(1, 4))


# The size of an indexed axis, or the name and axis of the input that has it.
_Table = int | tuple[str, int]


def _bound(tables: Sequence[_Table] | None, shapes: Mapping[str, Sequence[int]]) -> int | None:
    """The first index that is too large for one of `tables`. For an unknown one only 0 is safe."""
    if tables is None:
        return None
    known = [table for table in tables if isinstance(table, int) or table[0] in shapes]
    return min((t if isinstance(t, int) else shapes[t[0]][t[1]] for t in known), default=1)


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
        for at, rows in _EMBEDDINGS.get(node.op_type, ()):
            for name in origins.get(node.input[at], ()) if node.input[rows] in weights else ():
                tables.setdefault(name, []).append(weights[node.input[rows]][0])
        if node.op_type in _KEEP_VALUES:
            carriers = node.input if node.op_type == "Concat" else node.input[:1]
            sources = {name for carrier in carriers for name in origins.get(carrier, ())}
            origins.update(dict.fromkeys(node.output, sources))
    return tables
