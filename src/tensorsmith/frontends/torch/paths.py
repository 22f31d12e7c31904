"""Decides which of a model's cases the library holds, and which sizes it refuses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tensorsmith.compiler.graph.sizing import Sizing
from tensorsmith.compiler.ir.build import all_of, any_of, as_index, logical_not
from tensorsmith.compiler.ir.expr import FALSE, TRUE, Dim, Expr
from tensorsmith.compiler.ir.stmt import verbatim
from tensorsmith.frontends.torch.assumptions import Axis
from tensorsmith.frontends.torch.cases import Case
from tensorsmith.frontends.torch.equivalence import computes_alike
from tensorsmith.frontends.torch.guards import require_guards, require_ranges

_SCALARS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@dataclass(frozen=True)
class Path:
    """It is taken if `condition` holds, and that of no earlier path."""

    condition: Expr
    sizes: dict[Axis, int]
    program: ExportedProgram


def choose_paths(cases: Sequence[Case], inputs: Mapping[str, Any], sizing: Sizing) -> list[Path]:
    """`inputs` are the values of the user's arguments, in order, by the names of placeholders."""
    values, reachable = list(inputs.values()), []
    for case in cases:
        tests = (as_index(values[at].shape[axis]) == n for (at, axis), n in case.sizes.items())
        if (condition := sizing.decide(all_of(*tests))) is not FALSE:
            reachable.append((condition, case))
        if condition is TRUE:
            break

    def require(applies: Expr, condition: Expr | bool, message: str, *details: Dim) -> None:
        sizing.require(any_of(logical_not(applies), condition), message, *details)

    paths, last = list[Path](), reachable[-1][1].program
    remains: Expr = TRUE
    for condition, case in reachable:
        here, program = partial(require, all_of(remains, condition)), case.program
        remains = all_of(remains, logical_not(condition))
        if isinstance(program, str) or _interface(program) != _interface(last):
            why = (
                program
                if isinstance(program, str)
                else "its outputs then have other ranks or types"
            )
            sizes = (
                f"{values[at].name}.shape[{axis}] is {n}" for (at, axis), n in case.sizes.items()
            )
            here(False, verbatim(f"the model cannot run when {' and '.join(sizes)}: {why}"))
        else:
            require_ranges(program, inputs, here)
            require_guards(program, inputs, here)
            paths.append(Path(condition, case.sizes, program))
    return _necessary(paths)


def _interface(program: ExportedProgram | str) -> Any:
    if isinstance(program, str):
        return None
    results = pytree.tree_leaves(program.graph.output_node().args)
    examples = [x.meta.get("val") if hasattr(x, "meta") else x for x in results]
    kinds = [
        (x.dtype, x.ndim) if hasattr(x, "dtype") else _SCALARS.get(type(x), type(x))
        for x in examples
    ]
    return program.call_spec.out_spec, kinds


def _necessary(paths: list[Path]) -> list[Path]:
    """Mostly the last program does what the others do, and a call may fall through to it."""
    *special, last = paths
    kept = list[Path]()
    for path in reversed(special):
        would_meet = any(path.sizes | later.sizes == later.sizes | path.sizes for later in kept)
        if would_meet or not computes_alike(last.program, path.program):
            kept.insert(0, path)
    return [*kept, last]
