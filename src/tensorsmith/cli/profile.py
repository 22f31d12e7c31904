"""`tensorsmith profile`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorsmith.cli.display import (
    format_bytes,
    format_seconds,
    format_threads,
    printable,
    showing_progress,
)
from tensorsmith.cli.inputs import Inputs
from tensorsmith.cli.options import AsJson, Remote, Shapes, Threads
from tensorsmith.cli.timed import Model, TuningLog, Winograd, read_model
from tensorsmith.errors import ArgumentError
from tensorsmith.files import replacing, require_writable

if TYPE_CHECKING:
    from tensorsmith.profiling.profile import Profile

_WIDEST_NAME = 48
_WIDEST_OPERATORS = 40


def command(
    model: Model,
    inputs: Inputs = None,
    shape: Shapes = None,
    threads: Threads = None,
    remote: Remote = None,
    tuning: TuningLog = None,
    winograd: Winograd = True,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to measure.")] = 2.0,
    top: Annotated[
        int | None, typer.Option(min=1, help="List only this many kernels, the slowest first.")
    ] = None,
    as_json: AsJson = False,
    trace: Annotated[
        Path | None, typer.Option(help="Write a Chrome trace.", readable=False)
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(help="Write a page with the graph, a roofline and sources.", readable=False),
    ] = None,
) -> None:
    """Show where a model spends its time. Inputs that are not given are random."""
    from tensorsmith.driver.tuning_log import read_tuning
    from tensorsmith.profiling import page, reports
    from tensorsmith.profiling.profile import profile
    from tensorsmith.profiling.remote import open_device

    for path in filter(None, (trace, html)):
        if require_writable(path) == model.resolve():
            raise ArgumentError(f"the output {path} would replace the model")
    with open_device(remote, threads) as device, showing_progress() as progress:
        choices = read_tuning(tuning, device.target)
        progress("reading", 0, 1)
        graph, feed = read_model(model, shape, inputs)
        result = profile(
            graph, feed, device, choices, winograd=winograd, seconds=seconds, progress=progress
        )
    print(json.dumps(reports.as_json(result), indent=1) if as_json else _table(result, top))
    if trace:
        _write(trace, json.dumps(reports.as_trace(result)))
    if html:
        _write(html, page.as_html(result, model.name, device.target))


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))


def _table(profile: Profile, top: int | None) -> str:
    rows = sorted(profile.rows, key=lambda row: -row.seconds)[:top] if top else profile.rows
    cells = [("layer", "operators", "result", "time", "share", "GFLOP/s", "bytes", "of limit")]
    cells += [
        (
            _shortened(printable(row.name), _WIDEST_NAME),
            _shortened(" ".join(row.operators), _WIDEST_OPERATORS),
            "x".join(map(str, row.shape)) + (f", {row.calls} times" if row.calls > 1 else ""),
            format_seconds(row.seconds),
            f"{row.seconds / profile.seconds:.1%}",
            f"{row.gflops:.1f}",
            format_bytes(row.bytes),
            f"{row.share_of_limit:.0%} {row.bound:10}",
        )
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    layout = "  ".join(f"{{:{side}{n}}}" for side, n in zip("<<<>>>>>", widths, strict=True))
    limits = profile.limits
    speeds = [f"{speed / 1e9:.0f}" for speed in limits.bandwidths.values()]
    footprints = " to ".join(format_bytes(pick(limits.bandwidths)) for pick in (min, max))
    return "\n".join(
        [
            *(layout.format(*line).rstrip() for line in cells),
            f"{format_seconds(profile.seconds)} in {len(profile.rows)} kernel(s): "
            f"first quartiles of {profile.runs} runs on {format_threads(profile.threads)}",
            f"measured limits: {limits.operations / 1e9:.0f} GFLOP/s, "
            f"and {', '.join(speeds)} GB/s over {footprints}",
        ]
    )


def _shortened(text: str, width: int) -> str:
    half = (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[-half:]}"
