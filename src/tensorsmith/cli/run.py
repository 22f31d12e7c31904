"""`tensorsmith run`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from tensorsmith.cli import photos
from tensorsmith.cli.display import printable
from tensorsmith.cli.inputs import Inputs, read_inputs
from tensorsmith.cli.models import open_library
from tensorsmith.cli.options import Params, Remote, Threads
from tensorsmith.errors import ArgumentError
from tensorsmith.files import replacing, require_writable, write_npz

_SHOWN = 5


def command(
    library: Annotated[Path, typer.Argument(help="A compiled library.", readable=False)],
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Save the outputs: .npz, or .npy for one.", readable=False
        ),
    ] = None,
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
    if output is not None:
        if output.suffix == ".npy" and len(function.outputs) != 1:
            raise ArgumentError(
                f"{len(function.outputs)} outputs do not fit in a .npy file", hint="use .npz"
            )
        if output.exists() and output.samefile(library):
            raise ArgumentError(f"the output {output} would replace the library")
        require_writable(output)
    preparation = photos.Preparation(resize, crop, layout, bgr, white, mean, std)
    results = module.run(read_inputs(inputs, function.inputs, preparation))
    if output is not None:
        _save(results, output)
    for name, array in results.items():
        print(printable(f"{name}: {array.dtype}{list(array.shape)}"))
        for line in _summary(array):
            print(f"  {line}")


def _save(results: Mapping[str, NDArray[Any]], path: Path) -> None:
    with replacing(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(results.values())))
        else:
            write_npz(file, results)


def _summary(array: NDArray[Any]) -> list[str]:
    if array.size <= 2 * _SHOWN:
        return [str(array.tolist()) if array.dtype.kind in "biu" else str(array).replace("\n", "")]
    values = array.astype(np.float64).reshape(-1)
    with np.errstate(all="ignore"):
        lines = [f"min {values.min():.6g}, mean {values.mean():.6g}, max {values.max():.6g}"]
    if array.size == max(array.shape):
        largest = np.argsort(-values, kind="stable")[:_SHOWN]
        lines.append("largest: " + ", ".join(f"[{at}] {values[at]:.6g}" for at in largest))
    return lines
