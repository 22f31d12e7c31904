"""Asks a plugin's `infer_output` for the types and shapes of its outputs.

It knows only numbers. So where sizes are open it is tried on many, to find the sizes that are
constant or an input's own. The library asks it for the others at run time, and checks them all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from ctypes import addressof, byref, c_int64, create_string_buffer
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from tensorsmith.common.errors import Error, ExecutionError, ShapeError, UnsupportedError
from tensorsmith.compiler.graph.graph import MOST_AXES
from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.dtype import DType, as_dtype
from tensorsmith.compiler.ir.expr import Dim, Expr, Var
from tensorsmith.compiler.ir.sizes import Shape, normal
from tensorsmith.compiler.ir.traverse import free_variables, substitute
from tensorsmith.plugins.glue import META_TYPES, entry_name
from tensorsmith.plugins.package import Package
from tensorsmith.plugins.spec import Spec
from tensorsmith.runtime import abi
from tensorsmith.runtime.loader import recorded_error

Type: TypeAlias = tuple[DType, Shape]
# None is a size that is known only at run time.
Inferred: TypeAlias = "tuple[DType, tuple[Dim | None, ...]]"

# Small and large, odd and round: whatever a function clamps, rounds or treats apart.
_TRIAL_SIZES = (1, 2, 3, 4, 7, 16, 45, 224, 1009, 6720, 65537, 1 << 20, (1 << 24) + 3)


def flatten(values: Sequence[Any]) -> Iterator[Any]:
    """Arguments as the glue reads them: a list is its length, then its items."""
    for value in values:
        yield from (len(value), *value) if isinstance(value, tuple) else (value,)


def request(inputs: Sequence[Type], attributes: Sequence[Any], *, is_runtime: bool) -> list[Any]:
    """The arguments of an `infer` entry, but for the vector that it fills."""
    types = [part for dtype, shape in inputs for part in (META_TYPES.index(dtype), shape)]
    return list(flatten([*types, *attributes, int(is_runtime)]))


def infer(
    package: Package, spec: Spec, inputs: Sequence[Type], attributes: Sequence[Any]
) -> list[Inferred]:
    open_sizes = list({n: 0 for _, shape in inputs for n in shape if isinstance(n, Expr)})
    trials: list[tuple[dict[Dim, Dim], list[Type]]] = []
    refusals: list[Error] = []
    for values in _assignments(free_variables(open_sizes)):
        sizes: dict[Dim, Dim] = {size: normal(substitute(size, values)) for size in open_sizes}
        if all(isinstance(size, int) and size > 0 for size in sizes.values()):
            types = [(dtype, tuple(sizes.get(n, n) for n in shape)) for dtype, shape in inputs]
            try:
                trials.append((sizes, _call(package, spec, types, attributes)))
            except Error as error:
                refusals.append(error)
    if not trials and not open_sizes:
        raise refusals[0]
    if not trials:
        reason = f" ({refusals[-1].cause})" if refusals else ""
        raise ShapeError(
            f"infer_output accepts none of the values that were tried for the open sizes{reason}",
            hint="fix the sizes that it limits",
        )
    return _generalised(trials)


def _assignments(variables: Sequence[Var]) -> Iterator[dict[Var, Expr]]:
    """All equal, in case they must be, and then each unlike the others."""
    count = len(_TRIAL_SIZES)
    for step in (0, 1, count - 1, 5) if len(variables) > 1 else (0,):
        for first in range(count if variables else 1):
            places = ((first + step * at) % count for at in range(len(variables)))
            yield {v: as_index(_TRIAL_SIZES[at]) for v, at in zip(variables, places, strict=True)}


def _generalised(trials: Sequence[tuple[dict[Dim, Dim], list[Type]]]) -> list[Inferred]:
    if len({tuple((t, len(shape)) for t, shape in outputs) for _, outputs in trials}) > 1:
        raise UnsupportedError(
            "the ranks or types that infer_output gives depend on open sizes", hint="fix those"
        )
    histories = {size: [sizes[size] for sizes, _ in trials] for size in trials[0][0]}
    all_varied = all(len(set(history)) > 1 for history in histories.values())

    def explain(output: int, axis: int) -> Dim | None:
        seen = [outputs[output][1][axis] for _, outputs in trials]
        if len(set(seen)) == 1:
            return seen[0] if all_varied else None
        matches = [size for size, history in histories.items() if history == seen]
        return matches[0] if len(matches) == 1 else None

    return [
        (dtype, tuple(explain(at, axis) for axis in range(len(shape))))
        for at, (dtype, shape) in enumerate(trials[0][1])
    ]


def _call(
    package: Package, spec: Spec, inputs: Sequence[Type], attributes: Sequence[Any]
) -> list[Type]:
    described = np.zeros(len(spec.outputs) * (2 + MOST_AXES), np.int64)
    tensor = abi.Tensor(described.ctypes.data, ndim=1, shape=described.ctypes.shape_as(c_int64))
    given = request(inputs, attributes, is_runtime=False)
    items = [
        *(create_string_buffer(x.encode()) if isinstance(x, str) else x for x in given),
        tensor,
    ]
    values = (abi.Value * len(items))()
    for value, item in zip(values, items, strict=True):
        if isinstance(item, float):
            value.payload.real = item
        else:
            value.payload.integer = item if isinstance(item, int) else addressof(item)
    record = abi.ErrorRecord()
    entry = package.library[entry_name(package.prefix, spec)]
    if entry(values, len(values), byref(record)):
        raise recorded_error(record)
    numbers, outputs = iter(described.tolist()), list[Type]()
    for output in spec.outputs:
        code, rank = islice(numbers, 2)
        if not 0 <= code < len(META_TYPES) or META_TYPES[code] == "unknown":
            raise ExecutionError(f"infer_output gives no type for the output {output.name!r}")
        outputs.append((as_dtype(META_TYPES[code]), tuple(islice(numbers, rank))))
    return outputs
