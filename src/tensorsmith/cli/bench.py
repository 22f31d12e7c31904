"""`tensorsmith bench`."""

from __future__ import annotations

import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import tensorsmith as ts
from tensorsmith.cli.display import format_seconds, format_threads, printable
from tensorsmith.cli.inputs import Inputs, random_input, read_inputs
from tensorsmith.cli.models import open_model
from tensorsmith.cli.options import AsJson, Params, Remote, Shapes, Threads, parse_shapes
from tensorsmith.errors import UnknownNameError
from tensorsmith.rpc.client.module import RemoteModule
from tensorsmith.runtime.timing import Plan

_FEWEST_RUNS = 5
_BATCH_SECONDS = 1.0


def command(
    model: Annotated[
        Path, typer.Argument(help="A library, or a model to compile.", readable=False)
    ],
    inputs: Inputs = None,
    shape: Shapes = None,
    params: Params = None,
    threads: Threads = None,
    remote: Remote = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure.")] = 2.0,
    as_json: AsJson = False,
) -> None:
    """Time a model. Inputs that are not given are random."""
    shapes = parse_shapes(shape)
    module = open_model(model, shapes, threads, remote)
    if params is not None:
        module.load_params(params)
    parameters = module[module.entry_name].inputs
    if unknown := shapes.keys() - {parameter.name for parameter in parameters}:
        hint = f"the inputs are {', '.join(map(str, parameters))}"
        raise UnknownNameError(f"there is no input {min(unknown)!r}", hint=hint)
    given = read_inputs(inputs, parameters)
    feed = {
        p.name: given[p.name] if p.name in given else random_input(p, shapes) for p in parameters
    }
    gpu = None
    if isinstance(module, RemoteModule):
        times, threads = _measure_remotely(module, [*feed.values()], seconds), module.known_threads
    elif module._image.device != "cpu":
        gpu = getattr(ts, module._image.device)()
        times, threads = _measure_on_gpu(module, gpu, feed, seconds), 1
    else:
        times, threads = measure(lambda: module.run(feed), seconds), module.threads
    figures = {"median": statistics.median(times), "min": min(times), "max": max(times)}
    if as_json:
        milliseconds = {f"{name}_ms": value * 1e3 for name, value in figures.items()}
        device = {"device": gpu.device_name} if gpu else {}
        print(json.dumps({**milliseconds, "runs": len(times), "threads": threads, **device}))
    else:
        shown = ", ".join(f"{name} {format_seconds(value)}" for name, value in figures.items())
        where = printable(gpu.device_name) if gpu else format_threads(threads)
        print(f"{shown} ({len(times)} runs on {where})")


def measure(call: Callable[[], object], seconds: float) -> list[float]:
    """The time of each call, after one that starts the threads and maps the weights."""
    call()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < _FEWEST_RUNS or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def _measure_on_gpu(
    module: ts.Module, gpu: ts.Device, feed: dict[str, Any], seconds: float
) -> list[float]:
    """The time of each call until the GPU is done, with the tensors already there."""
    inputs = [ts.tensor(array, gpu) for array in feed.values()]
    outputs = module.run(dict(zip(feed, inputs, strict=True))).values()

    def call() -> None:
        module(*inputs, *outputs)
        gpu.sync()

    return measure(call, seconds)


def _measure_remotely(module: RemoteModule, inputs: list[Any], seconds: float) -> list[float]:
    """The time of each call by the device's clock, with the tensors already there."""
    function = module[module.entry_name]
    arguments = function.complete(inputs)
    times: list[float] = []
    runs, deadline = _FEWEST_RUNS, time.perf_counter() + seconds
    while runs > 0:
        times += function.timer(Plan(1, runs, 0))(*arguments).results
        # In batches, so that no answer takes long enough to be given up on.
        left = min(deadline - time.perf_counter(), _BATCH_SECONDS)
        runs = math.ceil(left / max(statistics.fmean(times), 1e-5))
    return times
