"""From the formats that models come in to graphs."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorsmith.errors import ArgumentError, ArgumentTypeError, MissingPackageError
from tensorsmith.frontends.plugins import Plugins
from tensorsmith.graph.graph import Graph


def import_model(
    model: Any,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    constants: Mapping[str, Any] | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    plugins: Mapping[str, Any] | None = None,
) -> Graph:
    """The graph of a model in any supported form. A frontend is imported only when it is needed."""
    supplied = Plugins(plugins)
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
        from tensorsmith.frontends.torch.importer import import_torch

        return import_torch(
            model, shapes or {}, constants or {}, example_inputs, dynamic_shapes, supplied
        )
    gluon = sys.modules.get("mxnet.gluon")
    is_block = gluon is not None and isinstance(model, gluon.Block)
    if is_block or (is_path and Path(model).suffix.lower() in (".json", ".params")):
        from tensorsmith.frontends.mxnet.importer import import_mxnet

        return import_mxnet(model, shapes or {}, constants or {})
    if isinstance(model, Graph):
        if shapes:
            raise ArgumentError("a ts.Graph takes its shapes from `graph.input`, not from `shapes`")
        if constants:
            raise ArgumentError("a ts.Graph takes its constants as arrays, not from `constants`")
        return model
    if is_path or type(model).__name__ == "ModelProto":
        from tensorsmith.frontends.onnx.importer import import_onnx

        return import_onnx(model, shapes or {}, constants or {}, supplied)
    raise ArgumentTypeError(
        f"cannot compile a {type(model).__name__}",
        hint="pass the path of an ONNX, .pt2 or MXNet file, an onnx.ModelProto, a PyTorch module, "
        "an ExportedProgram, a Gluon block or a ts.Graph",
    )
