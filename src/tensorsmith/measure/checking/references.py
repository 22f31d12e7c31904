"""The engines that results are compared with, set up to follow the standard as far as they can."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tensorsmith.common.errors import ExecutionError, UnsupportedError
from tensorsmith.frontends.onnx.function_bodies import opset_versions
from tensorsmith.frontends.onnx.narrow_types import NARROW_TYPES
from tensorsmith.frontends.onnx.reader import load_external_data
from tensorsmith.frontends.onnx.scopes import origin
from tensorsmith.measure.checking.corrections import corrections
from tensorsmith.measure.checking.surgery import attribute, exposing, required_inputs
from tensorsmith.measure.comparison import Array, Arrays


class Reference(ABC):
    """One model, loaded into an engine."""

    name: str

    def __init__(
        self, model: onnx.ModelProto, path: Path | None = None, extra: Sequence[type[OpRun]] = ()
    ) -> None:
        """`extra` are operators that the engine lacks. Only onnx.reference takes any."""
        self._model, self._path, self._extra = model, path, extra
        self._outputs = [info.name for info in model.graph.output]
        try:
            self._session = self._load()
        except Exception as error:
            raise UnsupportedError(f"{self.name} cannot load the model: {_brief(error)}") from None

    def run(self, inputs: Arrays) -> Arrays:
        """The outputs that are tensors."""
        try:
            with np.errstate(all="ignore"):
                results = self._session.run(None, inputs)
        except Exception as error:
            raise ExecutionError(f"{self.name} fails on the inputs: {_brief(error)}") from None
        pairs = zip(self._outputs, results, strict=True)
        return {name: np.asarray(x) for name, x in pairs if isinstance(x, np.ndarray | np.generic)}

    def tensors(self, names: Collection[str], inputs: Arrays) -> Arrays:
        """Those of `names` inside the model."""
        return self.of(exposing(self._whole_model(), names)).run(inputs)

    def of(self, model: onnx.ModelProto) -> Reference:
        """Another model in the same engine."""
        return type(self)(model, None, self._extra)

    def stand_in(self, inputs: Arrays) -> tuple[Reference, str] | None:
        """If this engine is known to be wrong on `inputs`: another, and a note that says why."""
        return None

    @abstractmethod
    def _load(self) -> Any: ...

    def _whole_model(self) -> onnx.ModelProto:
        load_external_data(self._model, self._path and self._path.parent)
        return self._model


class OnnxRuntime(Reference):
    name = "ONNX Runtime"

    def _load(self) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        if _shows_narrow_types(self._model):
            raise UnsupportedError("NumPy cannot carry its narrow types")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Its fusions change the results of quantised models, and hide tensors.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        source = str(self._path) if self._path else self._model.SerializeToString()
        return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])

    def stand_in(self, inputs: Arrays) -> tuple[Reference, str] | None:
        if _makes_narrow_types(self._model):
            return OnnxReference(self._model), f"{self.name} cannot show tensors of narrow types"
        suspects = [node for node in self._model.graph.node if node.op_type in _FAULTS]
        read = dict.fromkeys(name for node in suspects for name in node.input if name)
        values = self.tensors(read, inputs) if read else {}
        for node in suspects:
            fault, applies = _FAULTS[node.op_type]
            if applies([values[name] for name in node.input if name]):
                note = f"{self.name} is not trusted: on {origin(node)} it {fault}"
                try:
                    return OnnxReference(self._model), note
                except UnsupportedError:
                    # Nothing else has its own operators.
                    return (
                        self,
                        f"{self.name} may be the one at fault: on {origin(node)} it {fault}",
                    )
        return None


def _shows_narrow_types(model: onnx.ModelProto) -> bool:
    """Whether an input or an output that a caller sees has one."""
    infos = (*required_inputs(model), *model.graph.output)
    return any(info.type.tensor_type.elem_type in NARROW_TYPES for info in infos)


def _makes_narrow_types(model: onnx.ModelProto) -> bool:
    zeros = {x.name for x in model.graph.initializer if x.data_type in NARROW_TYPES}
    return any(
        attribute(node, "to", attribute(node, "output_dtype")) in NARROW_TYPES
        or (node.op_type == "QuantizeLinear" and not zeros.isdisjoint(node.input))
        for node in model.graph.node
    )


_FAULTS: dict[str, tuple[str, Callable[[list[Array]], Any]]] = {
    **dict.fromkeys(
        ("ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool", "ArgMax", "ArgMin"),
        ("drops NaN", lambda operands: np.isnan(operands[0]).any()),
    ),
    **dict.fromkeys(
        ("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"),
        (
            "saturates sums of uint8 times int8 on some processors",
            lambda operands: {"uint8", "int8"} <= {x.dtype.name for x in operands},
        ),
    ),
    "Sigmoid": ("is inexact in the tail", lambda operands: (operands[0] < -7).any()),
}


class OnnxReference(Reference):
    name = "onnx.reference"

    def _load(self) -> Any:
        model = self._whole_model()
        fixes = corrections(opset_versions(model.opset_import).get("", 1))
        return ReferenceEvaluator(model, new_ops=[*self._extra, *fixes])


def open_reference(model: onnx.ModelProto, path: Path | None) -> Reference:
    """ONNX Runtime if it is installed and takes the model, else onnx.reference."""
    try:
        return OnnxRuntime(model, path)
    except UnsupportedError:
        return OnnxReference(model, path)


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
