"""MXNet's graph, which it calls a symbol, and where a model's symbol and weights come from."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

from tensorsmith.common.errors import ArgumentError, MissingFileError, ModelError, accessing
from tensorsmith.common.files import StrPath, open_file
from tensorsmith.frontends.mxnet.params_file import read_weights

# A node's position, and which of its results.
Reference: TypeAlias = tuple[int, int]
Weights: TypeAlias = Mapping[str, NDArray[Any]]

_SYMBOL_END = "-symbol.json"


@dataclass(frozen=True)
class Entry:
    """A node as it is written. An input or a weight has the `op` "null"."""

    op: str
    name: str
    attributes: Mapping[str, str]
    inputs: tuple[Reference, ...]


@dataclass(frozen=True)
class Symbol:
    entries: tuple[Entry, ...]
    heads: tuple[Reference, ...]


def parse_symbol(text: str | bytes, label: object = "the symbol") -> Symbol:
    try:
        fields = json.loads(text)
        entries = tuple(_entry(node, at) for at, node in enumerate(fields["nodes"]))
        return Symbol(entries, _references(fields["heads"], len(entries)))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(f"{label} is not an MXNet symbol, or it is damaged: {cause}") from None


def _entry(node: Mapping[str, Any], position: int) -> Entry:
    # The key has had three names.
    given = {**node.get("param", {}), **node.get("attr", {}), **node.get("attrs", {})}
    attributes = {name: str(value) for name, value in given.items()}
    return Entry(
        str(node["op"]), str(node["name"]), attributes, _references(node["inputs"], position)
    )


def _references(items: Sequence[Sequence[Any]], limit: int) -> tuple[Reference, ...]:
    references = tuple((node, result) for node, result, *_ in items)
    if not all(type(a) is type(b) is int and 0 <= a < limit and b >= 0 for a, b in references):
        raise ValueError(f"{items} must be positions of nodes below {limit}, and of their results")
    return references


def from_files(path: StrPath) -> tuple[Symbol, Weights]:
    """Given NAME-symbol.json or NAME-EPOCH.params, reads it and the other."""
    path = Path(path)
    if path.suffix.lower() == ".params":
        weights = read_weights(path)
        prefix = re.sub(r"-\d+$", "", path.stem)
        return _read_symbol(path.with_name(prefix + _SYMBOL_END)), weights
    symbol = _read_symbol(path)
    return symbol, read_weights(_weights_beside(path))


def _read_symbol(path: Path) -> Symbol:
    with open_file(path) as file, accessing(path):
        return parse_symbol(file.read(), path)


def _weights_beside(symbol: Path) -> Path:
    prefix = symbol.stem.removesuffix("-symbol")
    pattern = re.compile(re.escape(prefix) + r"(-\d+)?\.params")
    with accessing(symbol.parent):
        found = sorted(path for path in symbol.parent.iterdir() if pattern.fullmatch(path.name))
    if not found:
        raise MissingFileError(f"there is no {prefix}-0000.params, or a later one, beside {symbol}")
    if len(found) > 1:
        raise ArgumentError(
            f"{symbol} has several files of weights: {', '.join(path.name for path in found)}",
            hint="name the one to compile in its place",
        )
    return found[0]


def from_block(block: Any, inputs: Sequence[str]) -> tuple[Symbol, Weights]:
    """Traces a Gluon block on inputs with the given names."""
    mxnet = import_module("mxnet")
    if not isinstance(block, mxnet.gluon.HybridBlock):
        raise ModelError("only a HybridBlock has a graph", hint="use HybridSequential")
    traced = block(*map(mxnet.sym.var, inputs))
    group = mxnet.sym.Group(list(traced)) if isinstance(traced, list | tuple) else traced
    symbol = parse_symbol(group.tojson())
    used = {entry.name for entry in symbol.entries}
    parameters = [p for p in block.collect_params().values() if p.name in used]
    try:
        return symbol, {p.name: p.list_data()[0].asnumpy() for p in parameters}
    except (RuntimeError, mxnet.gluon.DeferredInitializationError):
        raise ModelError(
            "the block's weights have no values yet",
            hint="load them, or initialize the block and call it once",
        ) from None
