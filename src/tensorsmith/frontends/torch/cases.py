"""A model's programs: one for most sizes, and others for the sizes 0 and 1 where that one errs."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tensorsmith.common.errors import Error, UnsupportedError
from tensorsmith.frontends.torch.assumptions import (
    Axis,
    arguments,
    axes,
    doubtful_sizes,
    example_sizes,
    formula,
    noting_decisions,
)
from tensorsmith.frontends.torch.exporting import export

_MOST_TRACES = 24

Prepare = Callable[[ExportedProgram], ExportedProgram]


@dataclass(frozen=True)
class Case:
    """What runs if the inputs have `sizes`, and no earlier case applies: a program or a refusal."""

    sizes: dict[Axis, int]
    program: ExportedProgram | str


def cases_of_program(traced: ExportedProgram, prepare: Prepare) -> list[Case]:
    refusal = "it was exported for larger sizes; compile the module itself"
    doubtful = (sizes for small in (0, 1) for sizes in doubtful_sizes(traced, small, []))
    return [*(Case(sizes, refusal) for sizes in doubtful), Case({}, prepare(traced))]


def cases_of_module(
    module: torch.nn.Module, examples: tuple[Any, Any, Any], prepare: Prepare
) -> list[Case]:
    """`examples` are as `export` takes them. A case comes after all that are narrower than it."""
    cases, traces = list[Case](), itertools.count()

    def explore(sizes: dict[Axis, int], examples: tuple[Any, Any, Any]) -> None:
        with noting_decisions() as in_model:
            traced = export(module, *examples)
        with noting_decisions() as in_operators:
            program = prepare(traced)
        # What PyTorch's decompositions do for empty tensors is only a shortcut.
        for small, decisions in (0, in_model), (1, in_model + in_operators):
            for more in doubtful_sizes(traced, small, decisions):
                narrower = sizes | more
                if any(case.sizes.items() <= narrower.items() for case in cases):
                    continue
                try:
                    if next(traces) >= _MOST_TRACES:
                        raise UnsupportedError("it treats too many small sizes apart; fix some")
                    explore(narrower, _examples(traced, more))
                except Error as error:
                    cases.append(Case(narrower, error.cause.splitlines()[0]))
        cases.append(Case(sizes, program))

    explore({}, examples)
    return cases


def _examples(program: ExportedProgram, fixed: dict[Axis, int]) -> tuple[Any, Any, Any]:
    """Arguments with the `fixed` sizes, and the other open sizes as a `ShapesCollection`."""
    usual, formulas, leaves = example_sizes(program), axes(program), arguments(program)
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for at, example in enumerate(leaves):
        if isinstance(example, torch.Tensor):
            sizes = [fixed.get((at, axis), formulas[at, axis]) for axis in range(example.ndim)]
            shape = [int(formula(size).xreplace(usual)) for size in sizes]
            leaves[at] = torch.zeros(shape, dtype=example.dtype)
            open_axes = [axis for axis, size in enumerate(sizes) if formula(size).free_symbols]
            shapes[leaves[at]] = dict.fromkeys(open_axes, torch.export.Dim.AUTO)
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    return args, kwargs, shapes
