"""Relay's frontends, and its `build`, whose result is one library or three files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx

import tensorsmith as ts
from tensorsmith.common.errors import ArgumentTypeError, UnsupportedError
from tensorsmith.common.files import StrPath
from tensorsmith.compat.arrays import NDArray, array, as_arrays, load_param_dict
from tensorsmith.compat.ir_module import IRModule, Model, only_model
from tensorsmith.compat.runtime_modules import BuiltModule
from tensorsmith.compat.targets import native_target
from tensorsmith.compiler.ir.dtype import as_dtype
from tensorsmith.frontends import import_model
from tensorsmith.frontends.mxnet.from_mxnet import import_symbol
from tensorsmith.frontends.mxnet.symbol import from_block, parse_symbol
from tensorsmith.frontends.onnx.reader import read_initializer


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
    """Frozen weights stay in the model. As in TVM, only a dict of types says anything."""
    model, shapes = deepcopy(model), dict(shape or {})  # A script may change them before it builds.
    weights = {} if freeze_params else _take_weights(model)
    dtypes = dict(dtype) if isinstance(dtype, Mapping) else {}

    def make(bound: Mapping[str, Any]) -> ts.Graph:
        unbound = {name: sizes for name, sizes in shapes.items() if name not in bound}
        graph = import_model(model, unbound, bound)
        for value in graph.inputs:
            if as_dtype(asked := dtypes.get(value.name, value.dtype)) != value.dtype:
                cause = f"the model's input {value.name!r} is {value.dtype}, and not {asked}"
                raise UnsupportedError(cause, hint="leave out `dtype`, or convert the model")
        return graph

    return IRModule({"main": Model(make)}), weights


def _take_weights(model: onnx.ModelProto) -> dict[str, NDArray]:
    """Makes inputs of them."""
    graph, listed = model.graph, {info.name for info in model.graph.input}
    weights = {one.name: array(read_initializer(one, None)) for one in graph.initializer}
    graph.input.extend(
        onnx.helper.make_tensor_value_info(one.name, one.data_type, one.dims)
        for one in graph.initializer
        if one.name not in listed
    )
    graph.ClearField("initializer")
    return weights


class _GraphText(str):
    def json(self) -> str:
        return str(self)


class _Factory(BuiltModule):
    """The whole model's library, which unpacks to the graph, the kernels and the weights."""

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
        return text, _Kernels(kernels, self), weights


class _Kernels(BuiltModule):
    """The library without its weights. An export starts from the whole model's."""

    def __init__(self, native: ts.Module, whole: _Factory) -> None:
        self.native, self._whole, self._target = native, whole, whole._target

    def _export(self, path: StrPath, target: ts.Target | None = None) -> None:
        whole = self._whole._make(target) if target else self._whole.native
        with TemporaryDirectory() as folder:
            whole.export_library(path, params=Path(folder, "params"), graph=Path(folder, "graph"))


def build(
    ir_mod: Any,
    target: Any = None,
    target_host: Any = None,
    params: Mapping[str, Any] | None = None,
) -> _Factory:
    return _Factory(only_model(ir_mod).bind(params).compile, native_target(target, target_host))
