"""The engines that results are compared with, set up to follow the standard as far as they can."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tensorsmith.checking.compare import Array, Arrays
from tensorsmith.checking.surgery import attribute, load_external_data, opset
from tensorsmith.errors import ExecutionError, UnsupportedError


class Reference(ABC):
    """One model, loaded into an engine."""

    name: str

    def __init__(self, model: onnx.ModelProto, path: Path | None = None) -> None:
        self._outputs = [info.name for info in model.graph.output]
        try:
            self._session = self._load(model, path)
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

    @abstractmethod
    def _load(self, model: onnx.ModelProto, path: Path | None) -> Any: ...

    @abstractmethod
    def known_fault(self, node: onnx.NodeProto, values: Arrays) -> str | None:
        """Why this engine cannot be trusted on `node`, given the `values` of its operands."""


class OnnxRuntime(Reference):
    name = "ONNX Runtime"

    def _load(self, model: onnx.ModelProto, path: Path | None) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Its fusions change the results of quantised models, and hide tensors.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        source = model.SerializeToString() if path is None else str(path)
        return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])

    def known_fault(self, node: onnx.NodeProto, values: Arrays) -> str | None:
        operands = [values[name] for name in node.input if name in values]
        if node.op_type in _EXTREMA and any(np.isnan(x).any() for x in operands):
            return "it drops NaN"
        if node.op_type in _INTEGER_PRODUCTS and {"uint8", "int8"} <= {
            x.dtype.name for x in operands
        }:
            return "on some processors its sums of uint8 times int8 saturate at 16 bits"
        return None


_EXTREMA = ("ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool", "ArgMax", "ArgMin")
_INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv")


class OnnxReference(Reference):
    name = "onnx.reference"

    def __init__(
        self, model: onnx.ModelProto, path: Path | None = None, extra: Sequence[type[OpRun]] = ()
    ) -> None:
        """`extra` are operators that it lacks."""
        self._extra = extra
        super().__init__(model, path)

    def _load(self, model: onnx.ModelProto, path: Path | None) -> Any:
        if path is not None:
            load_external_data(model, path.parent)
        corrections = list(self._extra)
        if opset(model) < 14:
            corrections.append(BatchNormalization)
        if opset(model) < 13:
            corrections += [_on_rows(name, row) for name, row in _ROW_FUNCTIONS.items()]
        return ReferenceEvaluator(model, new_ops=corrections)

    def known_fault(self, node: onnx.NodeProto, values: Arrays) -> str | None:
        if node.op_type in ("AveragePool", "LpPool") and attribute(node, "ceil_mode"):
            return "it miscounts the windows that overhang"
        if node.op_type.endswith("Pool") and attribute(node, "auto_pad") == b"SAME_LOWER":
            return "it pads the wrong side"
        return None


class BatchNormalization(OpRun):
    """onnx.reference mixes the batch's own statistics into the stored ones before opset 14."""

    def _run(self, x: Array, *vectors: Array, epsilon: float = 1e-5, **_: Any) -> tuple[Array]:
        padding = (1,) * (x.ndim - 1 - vectors[0].ndim)
        scale, bias, mean, variance = (v.reshape(*v.shape, *padding) for v in vectors)
        return (((x - mean) / np.sqrt(variance + epsilon) * scale + bias).astype(x.dtype),)


def _log_softmax(rows: Array) -> Array:
    shifted = rows - rows.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


_ROW_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "LogSoftmax": _log_softmax,
    "Softmax": lambda rows: np.exp(_log_softmax(rows)),
    "Hardmax": lambda rows: np.arange(rows.shape[1]) == rows.argmax(axis=1, keepdims=True),
}


def _on_rows(name: str, function: Callable[[Array], Array]) -> type[OpRun]:
    """Before opset 13 these flatten all axes from `axis` on, which onnx.reference does not."""

    def run(self: OpRun, x: Array, **_: Any) -> tuple[Array]:
        axis: Any = attribute(self.onnx_node, "axis", 1)
        rows = x.reshape(np.prod(x.shape[:axis], dtype=int), -1)
        return (function(rows).reshape(x.shape).astype(x.dtype),)

    return type(name, (OpRun,), {"_run": run})


def open_reference(model: onnx.ModelProto, path: Path | None) -> Reference:
    """ONNX Runtime if it is installed and takes the model, else onnx.reference."""
    try:
        return OnnxRuntime(model, path)
    except UnsupportedError:
        return OnnxReference(model, path)


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
