"""All that decides what a model compiles to, beside the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensorsmith.common.errors import ArgumentError
from tensorsmith.common.target import Target
from tensorsmith.compiler.choices import Tuning
from tensorsmith.compiler.graph.graph import Graph
from tensorsmith.compiler.products.instructions import PRECISIONS
from tensorsmith.compiler.products.weight_formats import FORMATS
from tensorsmith.frontends import import_model

# Hears the name of a stage, and how many of its steps are done out of how many.
Progress: TypeAlias = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """The progress report that reports nothing."""


@dataclass(frozen=True)
class Options:
    """The parameters of `ts.compile`, with `tuning` read from its log."""

    target: Target
    shapes: Mapping[str, Sequence[int | str]] | None = None
    constants: Mapping[str, Any] | None = None
    example_inputs: Any = None
    dynamic_shapes: Any = None
    plugins: Mapping[str, Any] | None = None
    winograd: bool = True
    tuning: Tuning = field(default_factory=dict)
    weights: str | None = None
    state: Mapping[str, Any] | None = None
    precision: str = "f32"

    def __post_init__(self) -> None:
        if self.weights is not None and self.weights not in [*FORMATS]:
            hint = f"use {', '.join(FORMATS)}"
            raise ArgumentError(f"weights cannot be stored as {self.weights!r}", hint=hint)
        if self.precision not in [*PRECISIONS]:
            hint = f"use {', '.join(PRECISIONS)}"
            raise ArgumentError(f"products cannot multiply in {self.precision!r}", hint=hint)

    def read(self, model: Any) -> Graph:
        given = self.shapes, self.constants, self.example_inputs, self.dynamic_shapes, self.plugins
        return import_model(model, *given, self.weights)

    @property
    def key(self) -> str:
        """Those that still matter once the model is read."""
        return repr((self.target, self.winograd, self.tuning, self.weights, self.precision))
