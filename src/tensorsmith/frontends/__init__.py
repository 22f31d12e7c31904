"""From the formats that models come in to graphs."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, MissingPackageError
from tensorsmith.common.files import job
from tensorsmith.compiler.graph.graph import Graph
from tensorsmith.compiler.graph.passes.widening import widen_formulas
from tensorsmith.compiler.graph.rewrite import everywhere
from tensorsmith.frontends.plugins import Plugins
from tensorsmith.frontends.size_names import untied

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SUFFIXES = (".onnx", ".pt2", ".json", ".params", ".so", ".pb", ".pt", ".pth", ".gguf")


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
        given = shapes, constants or {}, example_inputs, dynamic_shapes
        if not is_checkpoint(model):
            graph = _import(model, *given, Plugins(plugins))
        elif shapes or constants or example_inputs is not None or dynamic_shapes is not None:
            raise ArgumentError("a language model takes no shapes, constants or example inputs")
        else:
            graph = _import_checkpoint(model, weights)
    graph.files_read = dict(read)
    return graph


def is_checkpoint(model: Any) -> bool:
    """Whether `model` is a folder with a config.json, or is no file and is named as on the hub."""
    if not isinstance(model, str | os.PathLike):
        return False
    path = Path(model)
    if os.path.isfile(path / "config.json"):
        return True
    is_local = os.path.lexists(path) or os.path.lexists(path.parent)
    is_named = _HUB_NAME.fullmatch(path.as_posix()) and path.suffix.lower() not in _SUFFIXES
    return bool(is_named and not is_local)


def _import_checkpoint(model: Any, weights: str | None) -> Graph:
    for package in ("torch", "transformers"):
        if find_spec(package) is None:
            raise MissingPackageError("a language model", package, extra="transformers")
    from tensorsmith.frontends.transformers.from_transformers import import_transformers

    return import_transformers(os.fspath(model), weights)


def _import(
    model: Any,
    shapes: Mapping[str, Sequence[int | str]],
    constants: Mapping[str, Any],
    example_inputs: Any,
    dynamic_shapes: Any,
    supplied: Plugins,
) -> Graph:
    is_path = isinstance(model, str | os.PathLike)
    # Whoever holds an object of PyTorch's has imported it.
    pytorch = sys.modules.get("torch")
    is_module = pytorch is not None and isinstance(model, pytorch.nn.Module)
    is_program = pytorch is not None and isinstance(model, pytorch.export.ExportedProgram)
    if not is_module and (example_inputs is not None or dynamic_shapes is not None):
        raise ArgumentError("`example_inputs` and `dynamic_shapes` are only for a PyTorch module")
    if is_module or is_program or (is_path and Path(model).suffix.lower() == ".pt2"):
        if find_spec("torch") is None:
            raise MissingPackageError("a .pt2 file", "torch", extra="torch")
        from tensorsmith.frontends.torch.from_torch import import_torch

        return import_torch(model, shapes, constants, example_inputs, dynamic_shapes, supplied)
    gluon = sys.modules.get("mxnet.gluon")
    is_block = gluon is not None and isinstance(model, gluon.Block)
    if is_block or (is_path and Path(model).suffix.lower() in (".json", ".params")):
        from tensorsmith.frontends.mxnet.from_mxnet import import_mxnet

        return import_mxnet(model, shapes, constants)
    if isinstance(model, Graph):
        if shapes:
            raise ArgumentError("a ts.Graph takes its shapes from `graph.input`, not from `shapes`")
        if constants:
            raise ArgumentError("a ts.Graph takes its constants as arrays, not from `constants`")
        return model
    if is_path or type(model).__name__ == "ModelProto":
        from tensorsmith.frontends.onnx.from_onnx import import_onnx

        return everywhere(widen_formulas, import_onnx(model, shapes, constants, supplied))
    raise ArgumentTypeError(
        f"cannot compile a {type(model).__name__}",
        hint="pass the path of an ONNX, .pt2 or MXNet file, an onnx.ModelProto, a PyTorch module, "
        "an ExportedProgram, a Gluon block or a ts.Graph",
    )
