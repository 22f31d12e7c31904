"""`tensorsmith compile`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from tensorsmith.cli.common_flags import Quiet, output_flag
from tensorsmith.cli.compile_flags import CompileFlags, Model, compiles
from tensorsmith.cli.display import format_bytes, printable, showing_progress
from tensorsmith.common.files import require_writable
from tensorsmith.runtime.description import is_library


@compiles
def command(
    flags: CompileFlags,
    model: Model,
    output: Annotated[
        Path | None, output_flag("The library to write.  [default: MODEL.so, here]")
    ] = None,
    params: Annotated[
        Path | None, typer.Option(help="Write the weights to this .params file, not the library.")
    ] = None,
    graph: Annotated[
        Path | None, typer.Option(help="With --params: write TVM's graph JSON here too.")
    ] = None,
    quiet: Quiet = False,
) -> None:
    """Compile a model into a library."""
    from tensorsmith.compiler.codegen.embeddable import side_files
    from tensorsmith.compiler.driver.compile_model import compile_graph
    from tensorsmith.compiler.driver.stages import gains_by_bf16
    from tensorsmith.frontends.formats import is_checkpoint

    start = time.perf_counter()
    is_folder = model.is_dir() or is_checkpoint(model)
    library = output or Path(f"{model.resolve().name if is_folder else model.stem}.so")
    side = side_files(output) if output else {library: is_library}
    with showing_progress(quiet=quiet) as progress:
        options = flags.options(model, flags.machine())
        source, report = flags.read(model, options, progress)
        require_writable(output, params, graph, side=side)
        compile_graph(source, options, progress).export_library(library, params=params, graph=graph)
    if not quiet:
        if report:
            print(report)
        elif not (flags.precision or flags.weights) and gains_by_bf16(source, options.target):
            print("this processor would be faster with --precision bf16, and less accurate")
        size, seconds = format_bytes(library.stat().st_size), time.perf_counter() - start
        print(printable(f"wrote {library} ({size}) in {seconds:.1f} s"))
