"""The steps of a check, from making inputs to naming the layer at fault."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from tensorsmith.common.errors import ArgumentError, Error, UnknownNameError
from tensorsmith.frontends.onnx.class_names import only_numbers
from tensorsmith.frontends.onnx.from_onnx import typed_constant
from tensorsmith.frontends.onnx.reader import load_external_data, read_model
from tensorsmith.measure.checking import surgery
from tensorsmith.measure.checking.accepted_inputs import sample
from tensorsmith.measure.checking.inner_tensors import Layers, random_nodes, run_on
from tensorsmith.measure.checking.output_check import STALE, TOLERANCES, USUAL_TOLERANCE, Report
from tensorsmith.measure.checking.references import Reference, open_reference
from tensorsmith.measure.comparison import Arrays, Comparison, compare, is_finite
from tensorsmith.measure.random_inputs import Shapes, with_shapes
from tensorsmith.runtime.description import Parameter
from tensorsmith.runtime.module import Module

Build: TypeAlias = Callable[[onnx.ModelProto | Path], Module]


class Check:
    """The model at `path` against `library`, or by default against what `build` makes of it."""

    def __init__(self, path: Path, build: Build, library: Module | None = None) -> None:
        self._path, self._build, self._has_library = path, build, library is not None
        self._model, _ = only_numbers(original := read_model(path))
        self._is_rewritten = self._model is not original
        if self._is_rewritten:
            load_external_data(self._model, path.parent)
        self._module = library or build(path)
        function = self._module[self._module.entry_name]
        self.parameters = function.inputs
        found = [output.name for output in function.outputs]
        wanted = [info.name for info in self._model.graph.output]
        inputs = {info.name for info in self._model.graph.input}
        if set(found) != set(wanted) or any(p.name not in inputs for p in self.parameters):
            raise ArgumentError(
                f"the library was not compiled from {path}: it takes "
                f"{[p.name for p in self.parameters]} and gives {found}, but the model takes "
                f"{[info.name for info in surgery.required_inputs(self._model)]} and gives {wanted}"
            )

    def typed(self, constants: Mapping[str, Any]) -> Arrays:
        """The inputs that were fixed when compiling, as the reference takes them."""
        infos = {info.name: info for info in self._model.graph.input}
        if unknown := constants.keys() - infos.keys():
            raise UnknownNameError(f"there is no input {min(unknown)!r}")
        return {name: typed_constant(infos[name], value) for name, value in constants.items()}

    def run(
        self, given: Arrays, shapes: Shapes, tolerance: float | None = None, seed: int = 0
    ) -> Report:
        """Compare on `given`, and on random values for the other inputs."""
        tolerance = _tolerance(self._model) if tolerance is None else tolerance
        reference = open_reference(self._model, None if self._is_rewritten else self._path)
        parameters = self._parameters(given, shapes)
        inputs, expected = sample(self._model, parameters, given, reference, seed)
        actual = run_on(self._module, inputs)

        def judged(by: Reference, expected: Arrays) -> Report:
            outputs = [compare(name, actual[name], x, tolerance) for name, x in expected.items()]
            return Report(by.name, tolerance, inputs, outputs)

        report = judged(reference, expected)
        # Two engines can drop a NaN alike, so agreeing is then not enough.
        if report.agrees and is_finite(inputs):
            return report
        try:
            load_external_data(self._model, self._path.parent)
            if other := reference.stand_in(inputs):
                reference, note = other
                report.notes.append(note)
                report = replace(judged(reference, reference.run(inputs)), notes=report.notes)
            if not (report.agrees or (self._has_library and self._is_stale(report, actual))):
                _explain(report, Layers(self._model, inputs, reference, self._build, tolerance))
        except Error as error:
            report.notes.append(f"the layers could not be compared: {error}")
        return report

    def _parameters(self, given: Arrays, shapes: Shapes) -> list[Parameter]:
        taken = {p.name: p for p in with_shapes(self.parameters, shapes)}
        required = [info.name for info in surgery.required_inputs(self._model)]
        if fixed := [name for name in required if name not in taken and name not in given]:
            raise ArgumentError(
                f"the model has the input {fixed[0]!r}, and the library does not",
                hint="give the --constant that it was compiled with",
            )
        implied = surgery.implied_sizes(self._model)
        return [
            replace(p, shape=tuple(implied.get(str(size), size) for size in p.shape or ()))
            for name, p in taken.items()
            if name in required
        ]

    def _is_stale(self, report: Report, actual: Arrays) -> bool:
        """Layers are compared in a new build, which speaks only for a library that it matches."""
        fresh = run_on(self._build(self._path), report.inputs)
        drawn = [name for node in random_nodes(self._model) for name in node.output]
        steady = fresh.keys() - surgery.downstream(self._model, drawn)
        if all(compare(n, actual[n], fresh[n], report.tolerance).agrees for n in steady):
            if steady != fresh.keys():
                report.notes.append("random outputs were compared in a new build, not the library")
            return False
        report.notes.append(STALE)
        return True


def _explain(report: Report, layers: Layers) -> None:
    report.notes += layers.notes
    if layers.notes:
        excused = {result.name: result for result in layers.outputs()}
        report.outputs = [
            excused.get(output.name, Comparison(output.name, True, 0.0, "not compared"))
            for output in report.outputs
        ]
        if all(result.agrees for result in excused.values()):
            return
    report.first = layers.first_difference()


def _tolerance(model: onnx.ModelProto) -> float:
    """What the coarsest type of the weights, the inputs and the outputs allows."""
    kinds = {tensor.data_type for tensor in model.graph.initializer}
    kinds |= {info.type.tensor_type.elem_type for info in (*model.graph.input, *model.graph.output)}
    allowed = (
        t for name, t in TOLERANCES.items() if getattr(onnx.TensorProto, name.upper()) in kinds
    )
    return max(allowed, default=USUAL_TOLERANCE)
