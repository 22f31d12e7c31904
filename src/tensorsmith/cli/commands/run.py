"""`tensorsmith run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from tensorsmith.cli import photos
from tensorsmith.cli.common_flags import Params, Remote, Threads, output_flag
from tensorsmith.cli.display import printable
from tensorsmith.cli.input_flags import Inputs, read_inputs
from tensorsmith.cli.opening import open_library
from tensorsmith.common.errors import ArgumentError
from tensorsmith.common.files import replacing, require_writable, write_npz
from tensorsmith.measure.comparison import Array, Arrays, describe

_SHOWN = 5


def command(
    library: Annotated[Path, typer.Argument(help="A compiled library.", readable=False)],
    inputs: Inputs = None,
    output: Annotated[Path | None, output_flag("Save the outputs: .npz, or .npy for one.")] = None,
    params: Params = None,
    threads: Threads = None,
    remote: Remote = None,
    resize: photos.Resize = None,
    crop: photos.Crop = None,
    layout: photos.Axes = None,
    bgr: photos.Bgr = False,
    white: photos.White = None,
    mean: photos.Mean = None,
    std: photos.Std = None,
) -> None:
    """Run a library on the given inputs, and summarize its outputs."""
    module = open_library(library, threads, remote)
    if params is not None:
        module.load_params(params)
    function = module[module.entry_name]
    preparation = photos.Preparation(resize, crop, layout, bgr, white, mean, std)
    feed = read_inputs(inputs, function.inputs, preparation)
    if output is not None:
        require_writable(output)
        _require_format(output, len(function.outputs))
    results = module.run(feed)
    if output is not None:
        _save(results, output)
    for name, array in results.items():
        print(printable(f"{name}: {describe(array)}"))
        for line in _summary(array):
            print(f"  {line}")


def _require_format(path: Path, outputs: int) -> None:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise ArgumentError(
            f"cannot write {path}: outputs are saved only in NumPy's formats",
            hint="end the name with .npz, or with .npy for one output",
        )
    if path.suffix.lower() == ".npy" and outputs != 1:
        raise ArgumentError(f"{outputs} outputs do not fit in a .npy file", hint="use .npz")


def _save(results: Arrays, path: Path) -> None:
    with replacing(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(results.values())))
        else:
            write_npz(file, results)


def _summary(array: Array) -> list[str]:
    if array.size <= 2 * _SHOWN:
        return [str(array.tolist()) if array.dtype.kind in "biu" else str(array).replace("\n", "")]
    values = array.astype(np.float64).reshape(-1)
    with np.errstate(all="ignore"):
        lines = [f"min {values.min():.6g}, mean {values.mean():.6g}, max {values.max():.6g}"]
    if array.size == max(array.shape):
        largest = np.argsort(-values, kind="stable")[:_SHOWN]
        lines.append("largest: " + ", ".join(f"[{at}] {values[at]:.6g}" for at in largest))
    return lines
