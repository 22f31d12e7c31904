"""Gets an exported program, in the operators that have converters, from whatever the user has."""

from __future__ import annotations

import inspect
import logging
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tensorsmith.errors import ArgumentError, ArgumentTypeError, Error, ModelError, UnsupportedError
from tensorsmith.files import StrPath, open_file
from tensorsmith.frontends.torch import recurrent
from tensorsmith.frontends.torch.call import COMPLEX_CONVERTERS, CONVERTERS

_LONGEST_MESSAGE = 1500


@contextmanager
def _reporting(kind: type[Error], what: str) -> Iterator[None]:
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
    with _reporting(UnsupportedError, "torch.export failed"), recurrent.KeptWhole():
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)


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
        # PyTorch logs a traceback before it raises.
        logger = logging.getLogger("torch.export")
        was_disabled, logger.disabled = logger.disabled, True
        try:
            with _reporting(ModelError, f"{path} is not an exported program that PyTorch can load"):
                return torch.export.load(file)
        finally:
            logger.disabled = was_disabled


def decompositions() -> dict[Any, Any]:
    """PyTorch's rules for breaking down the operators that we lack."""
    table = torch.export.default_decompositions().materialize()
    kept = CONVERTERS | COMPLEX_CONVERTERS
    return {op: rule for op, rule in table.items() if op not in kept}


def decompose(program: ExportedProgram) -> ExportedProgram:
    """`program` without mutation, and with only the operators that we lack broken down."""
    table = decompositions()
    with _reporting(UnsupportedError, "PyTorch cannot decompose the program"):
        result: ExportedProgram = program.run_decompositions(table | recurrent.DECOMPOSITIONS)
    return result
