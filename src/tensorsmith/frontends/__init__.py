"""From the formats that models come in to graphs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tensorsmith.errors import ArgumentError, ArgumentTypeError
from tensorsmith.graph.graph import Graph


def import_model(
    model: Any,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Graph:
    """The graph of a model in any supported form. A frontend is imported only when it is needed."""
    if isinstance(model, Graph):
        if shapes:
            raise ArgumentError("a ts.Graph takes its shapes from `graph.input`, not from `shapes`")
        if constants:
            raise ArgumentError("a ts.Graph takes its constants as arrays, not from `constants`")
        return model
    if isinstance(model, str | os.PathLike) or type(model).__name__ == "ModelProto":
        from tensorsmith.frontends.onnx.importer import import_onnx

        return import_onnx(model, shapes or {}, constants or {})
    raise ArgumentTypeError(
        f"cannot compile a {type(model).__name__}",
        hint="pass the path of an ONNX file, an onnx.ModelProto or a ts.Graph",
    )
