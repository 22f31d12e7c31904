"""Gets an exported program, in the operators that have converters, from whatever the user has."""

from __future__ import annotations

import inspect
import logging
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from traceback import walk_stack
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tensorsmith.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    Error,
    ModelError,
    UnsupportedError,
)
from tensorsmith.common.files import StrPath, open_file
from tensorsmith.frontends.torch import observers, whole_rnns
from tensorsmith.frontends.torch.call import COMPLEX_CONVERTERS, CONVERTERS
from tensorsmith.frontends.torch.rewrites import REWRITES
from tensorsmith.frontends.torch.traceable import STAND_INS

FAKE_TENSORS = "torch._subclasses.fake_tensor"
_LONGEST_MESSAGE = 1500
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_OF_STORAGE = (torch.ops.aten.sym_storage_offset.default, torch.ops.aten.sym_stride.int)
_TRACING = re.compile(r"(torch|tensorsmith)\.")


@contextmanager
def reporting(kind: type[Error], what: str) -> Iterator[None]:
    """PyTorch raises errors of many types, and the user's own code runs inside it."""
    try:
        with warnings.catch_warnings():
            # Both are about PyTorch's own code.
            warnings.filterwarnings("ignore", ".*LeafSpec")
            warnings.filterwarnings("ignore", ".*_flat_weights")
            yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        message = str(error).strip()[:_LONGEST_MESSAGE]
        raise kind(f"{what}: {type(error).__name__}: {message}") from error


@contextmanager
def silenced(name: str) -> Iterator[None]:
    """PyTorch logs a traceback before it raises."""
    logger = logging.getLogger(name)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def split_examples(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments from a tuple, a dict, or one tensor or array."""
    if example_inputs is None:
        raise ArgumentError(
            "a PyTorch module needs example inputs", hint="pass example_inputs=(x,)"
        )
    args: tuple[Any, ...]
    if isinstance(example_inputs, Mapping):
        args, kwargs = (), dict(example_inputs)
    elif isinstance(example_inputs, list | tuple):
        args, kwargs = tuple(example_inputs), {}
    else:
        args, kwargs = (example_inputs,), {}
    # torch.export would take one tensor that is passed twice for one input.
    args, kwargs = pytree.tree_map_only((torch.Tensor, np.ndarray), _dense_copy, (args, kwargs))
    return args, kwargs


def _dense_copy(x: Any) -> torch.Tensor:
    tensor = x.detach() if isinstance(x, torch.Tensor) else torch.from_numpy(np.array(x))
    return tensor.clone(memory_format=torch.contiguous_format)


def export(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    if isinstance(module, torch.jit.ScriptModule):
        raise ArgumentTypeError(
            "torch.export does not take TorchScript", hint="pass the module that it was made from"
        )
    failed = "torch.export failed"
    with ExitStack() as patches, silenced(FAKE_TENSORS), observers.fixed_switches(module):
        while True:
            try:
                with reporting(UnsupportedError, failed), whole_rnns.KeptWhole(), _Watched():
                    return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
            except _LengthNeeded as needed:
                needed.names["len"] = _length
                patches.callback(needed.names.pop, "len")


class _LengthNeeded(BaseException):
    """Python's `len` gives an int, which fixes an open size. The code with `names` needs ours."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names


def _length(item: Any) -> Any:
    return item.shape[0] if isinstance(item, torch.Tensor) and item.ndim else len(item)


class _Watched(TorchFunctionMode):
    """Catches what tracing would misread."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func == _SET_DATA:
            raise UnsupportedError(
                "the model assigns to a tensor's `.data`, which PyTorch does not trace",
                hint="assign the tensor itself",
            )
        if func is torch.Tensor.__len__ and args[0].ndim and not str(args[0].shape[0]).isdecimal():
            scopes = (frame.f_globals for frame, _ in walk_stack(sys._getframe()))
            names = next(x for x in scopes if not _TRACING.match(x.get("__name__", "")))
            if "len" not in names:
                raise _LengthNeeded(names)
        return STAND_INS.get(func, func)(*args, **(kwargs or {}))


def size_names(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> dict[tuple[int, int], str]:
    """The names of the `Dim`s, which a program does not keep, by position of input and axis."""
    positions = {id(leaf): at for at, leaf in enumerate(pytree.tree_leaves((args, kwargs)))}
    names: dict[tuple[int, int], str] = {}

    def visit(example: Any, spec: Any) -> None:
        if not isinstance(spec, Mapping | Sequence):
            return
        for key, part in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            if not isinstance(example, torch.Tensor):
                visit(example[key], part)
            elif getattr(part, "__name__", "").isidentifier():
                names[positions[id(example)], key % example.ndim] = part.__name__

    bound = inspect.signature(module.forward).bind(*args, **kwargs)
    by_name = bound.arguments | kwargs
    visit(
        by_name if isinstance(dynamic_shapes, Mapping) else list(by_name.values()), dynamic_shapes
    )
    return names


def load(path: StrPath) -> ExportedProgram:
    with open_file(path) as file:
        if not zipfile.is_zipfile(file):
            raise ModelError(f"{path} is not a .pt2 archive, or it is cut short")
        members = zipfile.ZipFile(file).namelist()
        if any(name.endswith("/data.pkl") for name in members):
            raise ModelError(
                f"{path} is a PyTorch checkpoint or TorchScript, not an exported program",
                hint="save one with torch.export.save",
            )
        file.seek(0)
        what = f"{path} is not an exported program that PyTorch can load"
        with silenced("torch.export"), reporting(ModelError, what):
            return torch.export.load(file)


@lru_cache(maxsize=1)
def _default_table(_operators: int) -> dict[Any, Any]:
    """It takes a tenth of a second, and changes only when a library defines more operators."""
    return torch.export.default_decompositions().materialize()


def decompositions() -> dict[Any, Any]:
    """PyTorch's rules and ours for breaking down the operators that we lack."""
    table = _default_table(len(torch._C._dispatch_get_all_op_names()))
    kept = CONVERTERS | COMPLEX_CONVERTERS
    return {op: rule for op, rule in table.items() if op not in kept} | REWRITES


def decompose(program: ExportedProgram) -> ExportedProgram:
    """`program` without mutation, and with only the operators that we lack broken down."""
    table = decompositions() | whole_rnns.DECOMPOSITIONS
    failed = "PyTorch cannot decompose the program"
    with reporting(UnsupportedError, failed), observers.unchanging(program.graph_module):
        result: ExportedProgram = program.run_decompositions(table)
    for part in result.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            _drop_checks_of_storage(part.graph)
    # A program that was loaded has its guards only as this text, which decomposing drops.
    result._guards_code = [*dict.fromkeys([*program._guards_code, *result._guards_code])]
    return result


def _drop_checks_of_storage(graph: torch.fx.Graph) -> None:
    """A slice that starts where data says comes with assertions about PyTorch's own memory."""
    tainted: dict[torch.fx.Node, None] = {}
    for node in graph.nodes:
        is_number = node.op == "call_function" and not isinstance(
            node.meta.get("val"), torch.Tensor
        )
        follows = is_number and any(x in tainted for x in node.all_input_nodes)
        if follows or node.target in _OF_STORAGE:
            tainted[node] = None
    for node in reversed(tainted):
        if not node.users:
            graph.erase_node(node)
