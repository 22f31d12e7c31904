"""`tensorsmith bench`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

import tensorsmith as ts
from tensorsmith.cli import text_bench
from tensorsmith.cli.common_flags import AsJson, Params, Remote, Threads, parse_shapes
from tensorsmith.cli.compile_flags import CompileFlags, compiles
from tensorsmith.cli.display import format_seconds, format_threads, printable
from tensorsmith.cli.input_flags import Inputs, read_inputs
from tensorsmith.cli.opening import open_model
from tensorsmith.measure.call_times import time_batches, time_calls
from tensorsmith.measure.comparison import Arrays
from tensorsmith.measure.random_inputs import random_inputs, with_shapes
from tensorsmith.rpc.client.remote_module import RemoteModule
from tensorsmith.runtime.timing import Plan, Timings

_FEWEST_RUNS = 5


@compiles
def command(
    flags: CompileFlags,
    model: Annotated[
        Path, typer.Argument(help="A library, or a model to compile.", readable=False)
    ],
    inputs: Inputs = None,
    params: Params = None,
    threads: Threads = None,
    remote: Remote = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure.")] = 2.0,
    prompt_tokens: text_bench.PromptTokens = None,
    new_tokens: text_bench.NewTokens = None,
    depth: text_bench.Depth = None,
    as_json: AsJson = False,
) -> None:
    """Time a model. Inputs that are not given are random."""
    shapes = parse_shapes(flags.shape)
    module = open_model(model, flags, threads, remote)
    if params is not None:
        module.load_params(params)
    if text_bench.applies(module, inputs, prompt_tokens, new_tokens, depth):
        text_bench.run(module, prompt_tokens, new_tokens, depth, seconds, as_json)
        return
    parameters = module[module.entry_name].inputs
    feed = random_inputs(with_shapes(parameters, shapes), read_inputs(inputs, parameters))
    gpu = None
    if isinstance(module, RemoteModule):
        times, threads = _time_remotely(module, feed, seconds), module.known_threads
    elif module._image.device != "cpu":
        gpu = getattr(ts, module._image.device)()
        times, threads = _time_on_gpu(module, gpu, feed, seconds), 1
    else:
        times, threads = time_calls(lambda: module.run(feed), _FEWEST_RUNS, seconds), module.threads
    figures, runs = {"median": times.median, "min": times.min, "max": times.max}, len(times.results)
    if as_json:
        milliseconds = {f"{name}_ms": value * 1e3 for name, value in figures.items()}
        device = {"device": gpu.device_name} if gpu else {}
        print(json.dumps({**milliseconds, "runs": runs, "threads": threads, **device}))
    else:
        shown = ", ".join(f"{name} {format_seconds(value)}" for name, value in figures.items())
        where = printable(gpu.device_name) if gpu else format_threads(threads)
        print(f"{shown} ({runs} runs on {where})")


def _time_on_gpu(module: ts.Module, gpu: ts.Device, feed: Arrays, seconds: float) -> Timings:
    """Each call until the GPU is done, with the tensors already there."""
    inputs = {name: ts.tensor(array, gpu) for name, array in feed.items()}
    arguments = *inputs.values(), *module.run(inputs).values()

    def call() -> None:
        module(*arguments)
        gpu.sync()

    return time_calls(call, _FEWEST_RUNS, seconds)


def _time_remotely(module: RemoteModule, feed: Arrays, seconds: float) -> Timings:
    """Each call by the device's clock, with the tensors already there."""
    function = module[module.entry_name]
    arguments = function.complete([*feed.values()])
    return time_batches(
        lambda count: function.timer(Plan(1, count, 0))(*arguments).results, _FEWEST_RUNS, seconds
    )
