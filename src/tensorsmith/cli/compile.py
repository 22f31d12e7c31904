"""`tensorsmith compile`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

import tensorsmith as ts
from tensorsmith.cli import quantization
from tensorsmith.cli.display import format_bytes, printable, showing_progress
from tensorsmith.cli.inputs import Constants, read_constants
from tensorsmith.cli.options import Shapes, parse_shapes
from tensorsmith.cli.plugins import PluginPaths, read_plugins
from tensorsmith.cli.timed import TuningLog
from tensorsmith.errors import ArgumentError
from tensorsmith.files import require_writable


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX, .pt2 or MXNet file.", readable=False)],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The library to write.  [default: MODEL.so, here]",
            readable=False,
        ),
    ] = None,
    target: Annotated[
        str, typer.Option(help="cpu (this machine), a triple, cuda, opencl or metal.")
    ] = "cpu",
    cpu: Annotated[str | None, typer.Option(help="The processor, such as x86-64-v2.")] = None,
    host: Annotated[str | None, typer.Option(help="The triple that drives a GPU.")] = None,
    arch: Annotated[
        list[str] | None, typer.Option(help="A CUDA architecture, such as sm_86. Repeatable.")
    ] = None,
    shape: Shapes = None,
    constant: Constants = None,
    params: Annotated[
        Path | None, typer.Option(help="Write the weights to this .params file, not the library.")
    ] = None,
    graph: Annotated[
        Path | None, typer.Option(help="With --params: write TVM's graph JSON here too.")
    ] = None,
    winograd: Annotated[
        bool, typer.Option(help="Faster 3x3 convolutions, which spread a NaN over a 4x4 tile.")
    ] = True,
    tuning: TuningLog = None,
    plugin: PluginPaths = None,
    quantize: quantization.Quantize = None,
    calibration: quantization.Calibration = None,
    mixed: quantization.Mixed = True,
    max_error: quantization.MaxError = None,
    keep: quantization.Keep = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print nothing but errors.")] = False,
) -> None:
    """Compile a model into a library."""
    from tensorsmith.frontends import import_model

    start = time.perf_counter()
    quantization.require_consistent(quantize, calibration, mixed, max_error, keep)
    output = output or Path(f"{model.stem}.so")
    for path in filter(None, (output, params, graph)):
        if path.exists() and model.exists() and path.samefile(model):
            raise ArgumentError(f"the output {path} would replace the model")
        require_writable(path)
    with showing_progress(quiet=quiet) as progress:
        machine, report = ts.Target(target, cpu=cpu, host=host, arch=arch or None), None
        progress("reading", 0, 1)
        plugins = read_plugins(plugin, model)
        source = import_model(model, parse_shapes(shape), read_constants(constant), plugins=plugins)
        if calibration:
            result = quantization.quantized(
                source, machine, calibration, mixed, max_error, keep, progress
            )
            source, report = result.graph, result.report
        module = ts.compile(source, machine, winograd=winograd, tuning=tuning, progress=progress)
        module.export_library(output, params=params, graph=graph)
    if not quiet:
        if report:
            print(report)
        size, seconds = format_bytes(output.stat().st_size), time.perf_counter() - start
        print(printable(f"wrote {output} ({size}) in {seconds:.1f} s"))
