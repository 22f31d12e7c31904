"""The inputs that a command gives a model: read from files, or made up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from tensorsmith.errors import ArgumentError, FileError, UnknownNameError
from tensorsmith.files import identify, open_file
from tensorsmith.runtime.arguments import numpy_dtype
from tensorsmith.runtime.description import Parameter

Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="NAME=FILE", help="An input, as a .npy file."),
]


def read_inputs(
    options: Sequence[str] | None, parameters: Sequence[Parameter]
) -> dict[str, NDArray[Any]]:
    """The arrays that `--input` names. With one input, the name may be left out."""
    inputs = {}
    for option in options or ():
        names = [p.name for p in parameters if option.startswith(f"{p.name}=")]
        if names:
            name = max(names, key=len)
            path = option[len(name) + 1 :]
        elif "=" not in option and len(parameters) == 1:
            name, path = parameters[0].name, option
        else:
            hint = f"the inputs are {', '.join(map(str, parameters))}"
            raise UnknownNameError(f"--input {option} names no input", hint=hint)
        if name in inputs:
            raise ArgumentError(f"--input is given twice for {name!r}")
        inputs[name] = read_array(path)
    return inputs


def read_array(path: str) -> NDArray[Any]:
    with open_file(path) as file:
        head = file.read(512)
        if not head.startswith(b"\x93NUMPY"):
            kind = identify(head) if head else "empty"
            raise FileError(f"{path} is not a .npy file" + (f": it is {kind}" if kind else ""))
        file.seek(0)
        try:
            return np.asarray(np.load(file, allow_pickle=False))
        except (ValueError, EOFError, MemoryError) as error:
            raise FileError(f"{path} is cut short or holds no plain array: {error}") from None


def random_input(parameter: Parameter, shapes: Mapping[str, Sequence[int | str]]) -> NDArray[Any]:
    """Normal floats. Integers are all 1, which is valid both as an index and as a mask."""
    shape = shapes.get(parameter.name, parameter.shape or ())
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) < len(shape):
        raise ArgumentError(f"the input {parameter} has open sizes", hint="give --shape or --input")
    dtype = numpy_dtype(parameter.dtype)
    if "float" not in parameter.dtype:
        return np.ones(sizes, dtype)
    return np.asarray(np.random.default_rng(0).standard_normal(sizes), dtype)
