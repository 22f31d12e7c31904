"""`tensorsmith tune`."""

from __future__ import annotations

import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from tensorsmith.cli.display import format_seconds, printable, showing_progress
from tensorsmith.cli.inputs import Inputs
from tensorsmith.cli.options import Remote, Shapes, Threads
from tensorsmith.cli.timed import Model, Winograd, read_model


def command(
    model: Model,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The log to add to.  [default: MODEL.tuning.jsonl, here]",
            readable=False,
        ),
    ] = None,
    budget: Annotated[str, typer.Option(help="How long to take, such as 90s, 5m or 1h.")] = "5m",
    inputs: Inputs = None,
    shape: Shapes = None,
    threads: Threads = None,
    winograd: Winograd = True,
    remote: Remote = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Build candidates on a Dask cluster.")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print nothing but errors.")] = False,
) -> None:
    """Search for faster schedules and algorithms. Run it again to go on where it stopped."""
    from tensorsmith.profiling.remote import open_device
    from tensorsmith.tuning.api import open_session, parse_budget
    from tensorsmith.tuning.executors import dask_executor
    from tensorsmith.tuning.model import ModelTuner

    log, seconds = output or Path(f"{model.stem}.tuning.jsonl"), parse_budget(budget)
    graph, feed = read_model(model, shape, inputs)
    try:
        with (
            open_device(remote, threads) as device,
            nullcontext() if cluster is None else dask_executor(cluster) as executor,
            showing_progress(quiet=quiet) as progress,
            open_session(log, seconds, device, executor, progress) as session,
        ):
            outcome = ModelTuner(session, graph, feed, winograd=winograd).run()
    except KeyboardInterrupt:
        print("interrupted: the same command goes on from here", file=sys.stderr)
        raise typer.Exit(130) from None
    if quiet:
        return
    print(f"tried {outcome.trials} candidate(s), of which {outcome.failures} failed")
    before, after = format_seconds(outcome.before), format_seconds(outcome.after)
    if outcome.after < outcome.before:
        print(f"from {before} to {after}, {outcome.before / outcome.after:.2f} times as fast")
    else:
        print(f"confirmed no new gain: the model takes {before}")
    if session.tuning:
        options = ["--tuning", str(log), *([] if winograd else ["--no-winograd"])]
        if remote is not None:
            options += ["--target", device.target.triple, "--cpu", device.target.processor.name]
        print(printable(f"to use the gains, compile with {shlex.join(options)}"))
