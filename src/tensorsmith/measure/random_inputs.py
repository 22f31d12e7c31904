"""Made-up inputs, to compare or to time a model or a kernel on."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tensorsmith.common.errors import ArgumentError, UnknownNameError
from tensorsmith.compiler.ir.dtype import as_dtype
from tensorsmith.measure.comparison import Array, Arrays
from tensorsmith.runtime.abi import NARROW_DTYPES, numpy_dtype
from tensorsmith.runtime.description import Parameter

if TYPE_CHECKING:
    from tensorsmith.compiler.graph.graph import Graph

Shapes: TypeAlias = Mapping[str, Sequence[int | str]]


def random_array(
    parameter: Parameter, random: np.random.Generator, integers: range | None = None
) -> Array:
    """Floats are normal. Without a range of `integers`, bytes are taken for quantised data, and
    wider integers are 1, a valid index and a valid mask."""
    if parameter.dtype in NARROW_DTYPES:
        wide = np.abs(random_array(replace(parameter, dtype="float32"), random))
        return np.asarray(2 * wide).astype(numpy_dtype(parameter.dtype))
    dtype, shape = as_dtype(parameter.dtype), parameter.shape or ()
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) < len(shape):
        hint = "give --shape or --input, or in Python `shapes` or `inputs`"
        raise ArgumentError(f"the input {parameter} has open sizes", hint=hint)
    if dtype.is_float:
        return np.asarray(random.standard_normal(sizes), dtype.numpy)
    if integers is None:
        low, high = map(int, dtype.limits) if dtype.is_integer and dtype.bits == 8 else (1, 1)
        integers = range(low, high + 1)
    return np.asarray(random.integers(integers.start, integers.stop, sizes)).astype(dtype.numpy)


def random_inputs(
    parameters: Sequence[Parameter], given: Arrays, seed: int = 0, integers: range | None = None
) -> Arrays:
    """`given`, completed, in the order of `parameters`."""
    _require_known(given, parameters)
    random = np.random.default_rng(seed)
    return {
        p.name: np.asarray(given[p.name]) if p.name in given else random_array(p, random, integers)
        for p in parameters
    }


def complete_inputs(graph: Graph, given: Mapping[str, Array]) -> Arrays:
    from tensorsmith.compiler.graph.parameters import parameters_of

    return random_inputs(parameters_of(graph), {**graph.defaults, **given})


def with_shapes(parameters: Sequence[Parameter], shapes: Shapes) -> list[Parameter]:
    _require_known(shapes, parameters)
    return [replace(p, shape=tuple(shapes[p.name])) if p.name in shapes else p for p in parameters]


def with_sizes(
    parameters: Sequence[Parameter],
    given: Arrays,
    batch: int = 2,
    length: int = 64,
    mask_covers_cache: bool = False,
) -> list[Parameter]:
    """Those that are not `given`, with a guess for each size that is still open.

    A decoder's mask covers the cached tokens as well as the new ones.
    """
    sizes: dict[int | str, int] = {}
    for p in parameters:
        if p.name in given:
            sizes.update(zip(p.shape or (), given[p.name].shape, strict=False))
    missing, lengths = [p for p in parameters if p.name not in given], []
    # Masks come last, so that only a size that no other input has counts as the mask's own.
    for p in sorted(missing, key=is_mask):
        for axis, size in enumerate(p.shape or ()):
            if isinstance(size, int):
                sizes[size] = size
            elif axis == 0 or "batch" in size.lower():
                sizes.setdefault(size, batch)
            elif not is_mask(p):
                sizes.setdefault(size, length)
                lengths += [size] if size not in lengths else []
            else:
                total = sum(sizes[name] for name in lengths[:2])
                sizes.setdefault(size, total if mask_covers_cache else length)
    return [replace(p, shape=tuple(sizes[size] for size in p.shape or ())) for p in missing]


def is_mask(parameter: Parameter) -> bool:
    return "mask" in parameter.name.lower()


def _require_known(names: Collection[str], parameters: Sequence[Parameter]) -> None:
    if unknown := set(names) - {parameter.name for parameter in parameters}:
        hint = f"the inputs are {', '.join(map(str, parameters)) or 'none'}"
        raise UnknownNameError(f"there is no input {min(unknown)!r}", hint=hint)
