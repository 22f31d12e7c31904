"""Relay's frontends, and its `build`, whose result is one library or three files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tensorsmith as ts
from tensorsmith.compat.ir import IRModule, Model, only_model
from tensorsmith.compat.modules import BuiltModule
from tensorsmith.compat.runtime import NDArray, array, as_arrays, load_param_dict
from tensorsmith.compat.targets import native_target
from tensorsmith.errors import ArgumentTypeError
from tensorsmith.files import StrPath
from tensorsmith.frontends import import_model
from tensorsmith.frontends.mxnet.importer import import_symbol
from tensorsmith.frontends.mxnet.symbol import from_block, parse_symbol


def from_mxnet(
    symbol: Any,
    shape: Mapping[str, Any] | None = None,
    dtype: str | Mapping[str, str] = "float32",
    arg_params: Mapping[str, Any] | None = None,
    aux_params: Mapping[str, Any] | None = None,
) -> tuple[IRModule, dict[str, NDArray]]:
    """A Gluon block, or a symbol with its weights. Those that `build` is not given stay inputs."""
    shapes = dict(shape or {})
    if hasattr(symbol, "tojson"):
        parsed = parse_symbol(symbol.tojson())
        used = {entry.name for entry in parsed.entries}
        given = {**(arg_params or {}), **(aux_params or {})}
        weights = as_arrays({name: value for name, value in given.items() if name in used})
    elif hasattr(symbol, "collect_params"):
        parsed, found = from_block(symbol, list(shapes) or ["data"])
        weights = dict(found)
    else:
        raise ArgumentTypeError(
            f"expected an MXNet symbol or a Gluon block, got {type(symbol).__name__}",
            hint="ts.compile takes the path of NAME-symbol.json",
        )
    dtypes = dict.fromkeys(shapes, dtype) if isinstance(dtype, str) else dict(dtype)
    dtypes |= {name: weight.dtype.name for name, weight in weights.items()}
    shapes |= {name: weight.shape for name, weight in weights.items()}

    def make(bound: Mapping[str, Any]) -> ts.Graph:
        unbound = {name: sizes for name, sizes in shapes.items() if name not in bound}
        return import_symbol(parsed, bound, unbound, dtypes=dtypes)

    return IRModule({"main": Model(make)}), {name: array(one) for name, one in weights.items()}


def from_onnx(
    model: Any,
    shape: Mapping[str, Any] | None = None,
    dtype: Any = "float32",
    freeze_params: bool = True,
) -> tuple[IRModule, dict[str, NDArray]]:
    """The weights stay in the model, and it states the types of its inputs itself."""

    def make(bound: Mapping[str, Any]) -> ts.Graph:
        unbound = {name: sizes for name, sizes in (shape or {}).items() if name not in bound}
        return import_model(model, unbound, bound)

    return IRModule({"main": Model(make)}), {}


class _GraphText(str):
    def json(self) -> str:
        return str(self)


class _Factory(BuiltModule):
    """The whole model's library, which unpacks to the graph, the kernels and the weights."""

    def __init__(self, model: Model, target: ts.Target) -> None:
        native = model.compile(target)
        super().__init__(
            native, target, native.export_library, lambda other: model.compile(other).export_library
        )
        self._model = model

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts)

    def get_graph_json(self) -> str:
        return self._parts[0]

    def get_lib(self) -> BuiltModule:
        return self._parts[1]

    def get_params(self) -> dict[str, NDArray]:
        return self._parts[2]

    @cached_property
    def _parts(self) -> tuple[_GraphText, BuiltModule, dict[str, NDArray]]:
        with TemporaryDirectory() as folder:
            library, params, graph = (Path(folder, name) for name in ("lib.so", "params", "graph"))
            self.native.export_library(library, params=params, graph=graph)
            # Unlike `load_module`, this leaves a library for another machine unloaded.
            kernels = ts.Module(library.open("rb"), "the compiled library")
            text, weights = _GraphText(graph.read_text()), load_param_dict(params)
        lib = BuiltModule(
            kernels,
            self._target,
            partial(_export_kernels, self.native),
            lambda other: partial(_export_kernels, self._model.compile(other)),
        )
        return text, lib, weights


def _export_kernels(whole: Any, path: StrPath) -> None:
    with TemporaryDirectory() as folder:
        whole.export_library(path, params=Path(folder, "params"), graph=Path(folder, "graph"))


def build(
    ir_mod: Any,
    target: Any = None,
    target_host: Any = None,
    params: Mapping[str, Any] | None = None,
) -> _Factory:
    return _Factory(only_model(ir_mod).bind(params), native_target(target, target_host))
