"""Checks a model that is not ONNX, by its outputs, against the runtime of the tool that made it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tensorsmith.common.errors import ArgumentError, Error, ExecutionError, MissingPackageError
from tensorsmith.measure.checking.accepted_inputs import sample_with
from tensorsmith.measure.comparison import Array, Arrays, Comparison, compare
from tensorsmith.measure.random_inputs import Shapes, with_shapes
from tensorsmith.runtime.description import Parameter
from tensorsmith.runtime.module import Module

USUAL_TOLERANCE = 1e-4
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}
STALE = (
    "the library also differs from a new build of this model, so it was compiled from other "
    "weights, with other options or by another version"
)


@dataclass
class Report:
    reference: str
    tolerance: float
    inputs: Arrays
    outputs: list[Comparison]
    notes: list[str] = field(default_factory=list)
    first: tuple[str, Comparison] | None = None

    @property
    def agrees(self) -> bool:
        return self.first is None and all(output.agrees for output in self.outputs)


class OutputCheck(ABC):
    """The model at `path` against `library`, or by default against what `build` makes of it."""

    # The peer's name in the report.
    reference: str
    # The packages that the peer needs, each with the extra that installs it.
    needs: Sequence[tuple[str, str]] = ()

    def __init__(
        self, path: Path, build: Callable[[Path], Module], library: Module | None = None
    ) -> None:
        for package, extra in self.needs:
            if find_spec(package) is None:
                raise MissingPackageError(f"checking {path}", package, extra=extra)
        self.path, self.module = path, library or build(path)

    @abstractmethod
    def expected(self, inputs: Arrays) -> Arrays:
        """The peer's outputs, by our names. It may raise anything for inputs that it refuses."""

    def actual(self, inputs: Arrays) -> Arrays:
        return self.module.session().run(self.taken(inputs))

    def taken(self, inputs: Arrays) -> Arrays:
        """A library lacks the inputs that were fixed as constants."""
        return {p.name: inputs[p.name] for p in self.parameters if p.name in inputs}

    @property
    def parameters(self) -> list[Parameter]:
        """The inputs to draw. State starts as it does in a session."""
        function = self.module[self.module.entry_name]
        return [p for p in function.inputs if p.name not in function.state]

    def index_limits(self) -> Mapping[str, int]:
        """For inputs that index a table, its length."""
        return {}

    def usual_tolerance(self) -> float:
        function = self.module[self.module.entry_name]
        dtypes = {p.dtype for p in (*function.inputs, *function.outputs)}
        return max(TOLERANCES.get(dtype, USUAL_TOLERANCE) for dtype in dtypes)

    def compare(self, name: str, actual: Array, expected: Array, tolerance: float) -> Comparison:
        return compare(name, actual, expected, tolerance)

    def typed(self, constants: Mapping[str, Any]) -> Arrays:
        """The inputs that were fixed when compiling. `expected` gives them the model's types."""
        return {name: np.asarray(value) for name, value in constants.items()}

    def run(
        self, given: Arrays, shapes: Shapes, tolerance: float | None = None, seed: int = 0
    ) -> Report:
        """Compare on `given`, and on random values for the other inputs."""
        tolerance = self.usual_tolerance() if tolerance is None else tolerance
        parameters = with_shapes(self.parameters, shapes)
        tables = {name: [limit] for name, limit in self.index_limits().items()}
        inputs, expected = sample_with(self._run_peer, tables, parameters, given, seed)
        actual = self.actual(inputs)
        if not expected or expected.keys() - actual.keys():
            raise self.foreign(f"it gives {list(actual)}, but the model gives {list(expected)}")
        outputs = [self.compare(name, actual[name], x, tolerance) for name, x in expected.items()]
        return Report(self.reference, tolerance, inputs, outputs)

    def foreign(self, cause: str) -> ArgumentError:
        return ArgumentError(f"the library was not compiled from {self.path}: {cause}")

    def missing(self, name: str) -> ArgumentError:
        return ArgumentError(
            f"the model has the input {name!r}, and the library does not",
            hint="give the --constant that it was compiled with",
        )

    def _run_peer(self, inputs: Arrays) -> Arrays:
        try:
            return self.expected(inputs)
        except Error:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            raise ExecutionError(f"{self.reference} fails on the inputs: {cause}") from None
