"""Made-up inputs to time a model or a kernel on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.errors import ArgumentError, UnknownNameError
from tensorsmith.graph.graph import Graph
from tensorsmith.ir.dtype import DType
from tensorsmith.ir.sizes import format_shape, static_shape
from tensorsmith.profiling.devices import Arrays


def made_up(shape: Sequence[int], dtype: DType, random: np.random.Generator) -> NDArray[Any]:
    """Bytes are taken for quantised data. Wider integers are 1, a valid index and a valid mask."""
    if dtype.is_float:
        return np.asarray(random.standard_normal(shape), dtype.numpy)
    if dtype.is_integer and dtype.bits == 8:
        low, high = map(int, dtype.limits)
        return np.asarray(random.integers(low, high, shape, endpoint=True), dtype.numpy)
    return np.ones(shape, dtype.numpy)


def complete_inputs(graph: Graph, given: Arrays) -> Arrays:
    names = [value.name for value in graph.inputs]
    if unknown := given.keys() - names:
        hint = f"the inputs are {', '.join(names) or 'none'}"
        raise UnknownNameError(f"there is no input {min(unknown)!r}", hint=hint)
    inputs = {**graph.defaults, **{name: np.asarray(array) for name, array in given.items()}}
    random = np.random.default_rng(0)
    for value in graph.inputs:
        if value.name in inputs:
            continue
        if (shape := static_shape(value.shape)) is None:
            raise ArgumentError(
                f"the input {value.name!r} has open sizes, {format_shape(value.shape)}",
                hint="fix its shape, or give a typical input",
            )
        inputs[value.name] = made_up(shape, value.dtype, random)
    return inputs
