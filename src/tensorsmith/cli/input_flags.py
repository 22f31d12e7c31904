"""`--input` and `--constant`: which file gives which input."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from tensorsmith.cli.photos import Preparation, prepare
from tensorsmith.common.errors import ArgumentError, FileError, UnknownNameError
from tensorsmith.common.files import identify, open_file
from tensorsmith.measure.array_files import read_numpy, read_tensor_proto
from tensorsmith.measure.comparison import Array, Arrays
from tensorsmith.runtime.abi import numpy_dtype
from tensorsmith.runtime.description import Parameter

if TYPE_CHECKING:
    from PIL.Image import Image

Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=FILE",
        help="An input: .npy, .npz, ONNX .pb or a photo. An .npz alone gives each by its name.",
    ),
]
Constants = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="Fix an input's contents: numbers, or a .npy file."),
]


def read_inputs(
    options: Sequence[str] | None,
    parameters: Sequence[Parameter],
    preparation: Preparation | None = None,
) -> Arrays:
    """The arrays that `--input` names. The name may be left out if the file or the model tells."""
    inputs: Arrays = {}
    hint = f"the inputs are {', '.join(map(str, parameters)) or 'none'}"
    preparation, has_photo = preparation or Preparation(), False
    for option in options or ():
        named = [p for p in parameters if option.startswith(f"{p.name}=")]
        if not named and "=" in option and not Path(option).exists():
            raise UnknownNameError(f"--input {option} names no input", hint=hint)
        takers = [max(named, key=lambda p: len(p.name))] if named else parameters
        path = str(Path(option[len(takers[0].name) + 1 :] if named else option).expanduser())
        contents = _read(path)
        if not isinstance(contents, dict):
            if len(takers) != 1:
                raise UnknownNameError(f"--input {option} names no input", hint=hint)
            contents, has_photo = {"": prepare(contents, takers[0], preparation)}, True
        if len(takers) == len(contents) == 1:
            contents = {takers[0].name: next(iter(contents.values()))}
        found = [parameter for parameter in takers if parameter.name in contents]
        if not found or (not named and len(found) < len(contents)):
            held = ", ".join(repr(name) if name else "an array with no name" for name in contents)
            cause = f"--input {option} does not name its inputs: it holds {held or 'nothing'}"
            raise UnknownNameError(cause, hint=f"write NAME=FILE; {hint}")
        for parameter in found:
            if parameter.name in inputs:
                raise ArgumentError(f"--input is given twice for {parameter.name!r}")
            inputs[parameter.name] = _native(contents[parameter.name], parameter.dtype)
    if preparation != Preparation() and not has_photo:
        raise ArgumentError("options for photos are given, but no input is a photo")
    return inputs


def read_constants(options: Sequence[str] | None) -> dict[str, Any]:
    constants = {}
    for option in options or ():
        name, equals, text = option.partition("=")
        if not equals or name in constants:
            hint = "give each input once, as in axis=1, sizes=2,3 or mask=mask.npy"
            raise ArgumentError(f"cannot read --constant {option!r}", hint=hint)
        listed = f"[{text.rstrip(',')}]" if "," in text and not text.startswith("[") else text
        try:
            constants[name] = json.loads(listed.lower())
        except ValueError:
            constants[name] = read_array(text)
    return constants


def read_array(path: str) -> Array:
    """The one array in a .npy, .npz or .pb file."""
    contents = _read(path)
    if not isinstance(contents, dict) or len(contents) != 1:
        raise FileError(f"{path} does not hold exactly one array")
    return _native(next(iter(contents.values())))


def _read(path: str) -> Arrays | Image:
    """Files are told apart by their contents. An array without a name has the name ""."""
    with open_file(path) as file:
        head = file.read(512)
        file.seek(0)
        if head.startswith((b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")):
            return read_numpy(file, path)
        from tensorsmith.cli.pixels import open_photo

        if (photo := open_photo(file, path)) is not None:
            return photo
        kind = identify(head) if head else "empty"
        file.seek(0)
        if kind is None and (tensor := read_tensor_proto(file, path)):
            return tensor
    if kind and kind.endswith("image"):
        raise FileError(f"cannot read the photo {path}: it is cut short or damaged")
    if head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        kind = "a TIFF that is damaged, or of a kind that is not supported"
    if head[4:10] == b"ftyphe":
        kind = "a HEIC photo, which must be converted first"
    cause = f"{path} is not a .npy, .npz or ONNX .pb file, or a photo"
    raise FileError(f"{cause}: it is {kind}" if kind else cause)


def _native(array: Array, dtype: str | None = None) -> Array:
    # NumPy's format has no name for bfloat16, and saves it as pairs of bytes.
    if dtype == "bfloat16" and array.dtype == "V2":
        return array.view(numpy_dtype(dtype))
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")
