"""Tells the kinds of model apart. A framework is imported only for a model of its own."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorsmith.common.errors import ArgumentTypeError, MissingPackageError
from tensorsmith.compiler.graph.graph import Graph
from tensorsmith.pipeline.configuration import Config
from tensorsmith.pipeline.original import GraphOriginal, Original, Plugins
from tensorsmith.plugins.managers import Manager


def model_type(model: Any, config: Config) -> str:
    """The framework of `model`. The configuration may name it, and must then agree."""
    found = _type_of(model)
    named = config.field.get("model_type", found)
    if named.among(["tensorsmith", "torch", "onnx"]) != found:
        raise named.wrong(f"the model is of the type {found!r}")
    if found == "torch":
        if find_spec("torch") is None:
            raise MissingPackageError("a .pt2 file", "torch", extra="torch")
        if not config.field["inputs"].items():
            raise config.field["inputs"].wrong("a PyTorch model needs its inputs listed")
    return found


def _type_of(model: Any) -> str:
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        return "torch"
    if isinstance(model, str | os.PathLike):
        return "torch" if Path(model).suffix.lower() == ".pt2" else "onnx"
    if isinstance(model, Graph):
        return "tensorsmith"
    if type(model).__name__ == "ModelProto":
        return "onnx"
    raise ArgumentTypeError(
        f"a pipeline cannot take a {type(model).__name__}",
        hint="pass a PyTorch module or program, an ONNX model, the path of one, or a ts.Graph",
    )


def open_original(kind: str, model: Any, config: Config, plugins: Plugins) -> Original:
    if kind == "torch":
        from tensorsmith.pipeline.torch_original import TorchOriginal

        return TorchOriginal(model, config, plugins)
    if kind == "onnx":
        from tensorsmith.pipeline.onnx_original import OnnxOriginal

        return OnnxOriginal(model, config, plugins)
    return GraphOriginal(model, config)


def operators_of(plugins: Any) -> Plugins:
    """What `ts.compile` takes, from that or from all the managers of a build."""
    if isinstance(plugins, Mapping) and any(isinstance(x, Manager) for x in plugins.values()):
        return plugins.get("tensorsmith", {})  # type: ignore[no-any-return]
    return plugins or {}
