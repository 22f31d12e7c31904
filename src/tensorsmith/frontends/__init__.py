"""From the formats that models come in to graphs."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any, Literal, cast

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, MissingPackageError
from tensorsmith.common.files import job
from tensorsmith.compiler.graph.graph import Graph
from tensorsmith.compiler.graph.passes.widening import widen_formulas
from tensorsmith.compiler.graph.rewrite import everywhere
from tensorsmith.frontends.formats import Format, format_of
from tensorsmith.frontends.plugins import Plugins
from tensorsmith.frontends.size_names import untied


def import_model(
    model: Any,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    constants: Mapping[str, Any] | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    plugins: Mapping[str, Any] | None = None,
    weights: str | None = None,
) -> Graph:
    """The graph of a model in any supported form. A frontend is imported only when it is needed."""
    shapes = {name: untied(name, shape) for name, shape in (shapes or {}).items()}
    with job(model.files_read if isinstance(model, Graph) else None) as read:
        kind = _kind(model)
        if kind != "module" and (example_inputs is not None or dynamic_shapes is not None):
            raise ArgumentError(
                "`example_inputs` and `dynamic_shapes` are only for a PyTorch module"
            )
        traced = example_inputs, dynamic_shapes
        graph = _import(kind, model, shapes, constants or {}, traced, Plugins(plugins), weights)
    graph.files_read = dict(read)
    return graph


def _kind(model: Any) -> Format | Literal["module", "graph"]:
    if isinstance(model, str | os.PathLike):
        return format_of(model)
    if isinstance(model, Graph):
        return "graph"
    if type(model).__name__ == "ModelProto":
        return "onnx"
    if _is_instance(model, "tensorsmith.frontends.tflite.model_file", "Model"):
        return "tflite"
    if _is_instance(model, "keras", "Model"):
        hint = "write it with `model.save` or `model.export`, and pass the path"
        raise ArgumentTypeError("a Keras model is compiled from its file", hint=hint)
    if _is_instance(model, "torch.nn", "Module"):
        return "module"
    if _is_instance(model, "torch.export", "ExportedProgram"):
        return "torch"
    if _is_instance(model, "mxnet.gluon", "Block"):
        return "mxnet"
    raise ArgumentTypeError(
        f"cannot compile a {type(model).__name__}",
        hint="pass a model's path, an onnx.ModelProto, a PyTorch module, "
        "an ExportedProgram, a Gluon block or a ts.Graph",
    )


def _is_instance(model: Any, package: str, name: str) -> bool:
    """Whoever holds a package's object has imported it."""
    return isinstance(model, getattr(sys.modules.get(package), name, ()))


def _require(purpose: str, extra: str, *packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise MissingPackageError(purpose, package, extra=extra)


def _import(
    kind: Format | Literal["module", "graph"],
    model: Any,
    shapes: Mapping[str, Sequence[int | str]],
    constants: Mapping[str, Any],
    traced: tuple[Any, Any],
    supplied: Plugins,
    weights: str | None,
) -> Graph:
    match kind:
        case "onnx":
            from tensorsmith.frontends.onnx.from_onnx import import_onnx

            return everywhere(widen_formulas, import_onnx(model, shapes, constants, supplied))
        case "torch" | "module":
            _require("a .pt2 file", "torch", "torch")
            from tensorsmith.frontends.torch.from_torch import import_torch

            return import_torch(model, shapes, constants, *traced, supplied)
        case "transformers":
            _require("a Hugging Face or GGUF model", "transformers", "torch", "transformers")
            from tensorsmith.frontends.transformers.from_transformers import import_transformers

            return import_transformers(os.fspath(model), weights, shapes, constants)
        case "tflite":
            from tensorsmith.frontends.tflite.from_tflite import import_tflite

            return import_tflite(model, shapes, constants)
        case "keras" | "saved_model":
            from tensorsmith.frontends.tensorflow.from_tensorflow import convert

            return _import(
                "tflite", convert(model, kind), shapes, constants, traced, supplied, None
            )
        case "mxnet":
            from tensorsmith.frontends.mxnet.from_mxnet import import_mxnet

            return import_mxnet(model, shapes, constants)
        case "graph":
            if shapes:
                raise ArgumentError(
                    "a ts.Graph takes its shapes from `graph.input`, not from `shapes`"
                )
            if constants:
                raise ArgumentError(
                    "a ts.Graph takes its constants as arrays, not from `constants`"
                )
            return cast(Graph, model)
