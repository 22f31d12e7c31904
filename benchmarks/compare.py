"""Whole models against the peers: each engine in its own process, in alternating rounds."""

import argparse
import math
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from engines import ENGINES, Feed, convert_for_ncnn
from timing import Worker, fma_peak, median_seconds, print_table, serve, speed_up

import tensorsmith as ts
from tensorsmith.measure.comparison import compare


@dataclass(frozen=True)
class Case:
    model: str
    sizes: dict[str, int] = field(default_factory=dict)
    is_cnn: bool = False


CASES = {
    "resnet18": Case("resnet18", is_cnn=True),
    "resnet50": Case("resnet50", is_cnn=True),
    "mobilenet_v2": Case("mobilenet_v2", is_cnn=True),
    "minilm": Case("minilm", {"length": 128}),
    "vit": Case("vit"),
    "resnet18_batch8": Case("resnet18", {"batch": 8}, is_cnn=True),
    "whisper_encoder": Case("whisper_encoder"),
    "distilgpt2": Case("distilgpt2", {"length": 1, "past": 128}),
    "minilm_int8": Case("minilm_int8", {"length": 128}),
    "minilm_fused": Case("minilm_fused", {"length": 128}),
    "minilm_q4": Case("minilm_q4", {"length": 128}),
    "minilm_q4_int8": Case("minilm_q4_int8", {"length": 128}),
    "voice_detector": Case("voice_detector"),
    "text_reader": Case("text_reader", is_cnn=True),
    "vocoder": Case("vocoder"),
}


@cache
def loaded(
    engine: str, path: str, folder: str, threads: int, precision: str = "f32"
) -> tuple[Callable[[], Any], float]:
    """A call of the engine, and the relative error of its result."""
    narrow = {"precision": precision} if engine == "OpenVINO" else {}
    call = ENGINES[engine](path, dict(np.load(Path(folder, "feed.npz"))), threads, **narrow)
    expected = np.load(Path(folder, "expected.npy"))
    return call, compare("", call().reshape(expected.shape), expected, 0).error


def worker(seconds: float, **setting: Any) -> dict[str, float]:
    call, error = loaded(**setting)
    return {"seconds": median_seconds(call, seconds), "error": error}


def pin_sizes(source: Path, feed: Feed, destination: Path) -> None:
    """Every engine gets the model with the sizes of `feed` written into it."""
    import onnx

    model = onnx.load(source)
    for info in model.graph.input:
        if info.name in feed:
            for dim, size in zip(
                info.type.tensor_type.shape.dim, feed[info.name].shape, strict=True
            ):
                dim.dim_value = size
    onnx.save(model, destination)


def multiply_adds(model: Path) -> int:
    """What the model's convolutions and matmuls would take if computed directly."""
    from tensorsmith.compiler.lang.operations import ComputeOp, operations
    from tensorsmith.compiler.schedules.cpu.machine import volume
    from tensorsmith.frontends import import_model

    nodes = import_model(model).nodes
    stages = (op for node in nodes for op in operations(node.definition.results))
    products = (
        op for op in stages if isinstance(op, ComputeOp) and op.reduce_axis and len(op.loads) == 2
    )
    return sum(volume([*op.axis, *op.reduce_axis]) for op in products)


def prepare(case: Case, engines: list[str], precision: str, folder: Path) -> dict[str, Path]:
    """The file that each engine loads. The inputs and the expected result are saved too."""
    from models import MODELS

    feed, model = MODELS[case.model].inputs(**case.sizes), folder / "model.onnx"
    pin_sizes(MODELS[case.model].path(), feed, model)
    np.savez(folder / "feed.npz", **feed)
    np.save(folder / "expected.npy", ENGINES["ONNX Runtime"](str(model), feed, 1)())
    files = {engine: model for engine in engines if engine != "ncnn"}
    files["tensorsmith"] = folder / "model.so"
    ts.compile(model, precision=precision).export_library(files["tensorsmith"])
    if case.is_cnn and "ncnn" in engines:
        # ncnn takes one image at a time.
        single = {name: array[:1] for name, array in feed.items()}
        pin_sizes(MODELS[case.model].path(), single, folder / "single.onnx")
        files["ncnn"] = convert_for_ncnn(folder / "single.onnx", next(iter(single.values())).shape)
    return files


def measure(name: str, options: argparse.Namespace, folder: Path) -> Iterator[list[Any]]:
    files = prepare(CASES[name], options.engines, options.precision, folder)
    work, peak = multiply_adds(folder / "model.onnx"), fma_peak()
    for threads in options.threads:
        times: dict[str, list[float]] = {engine: [] for engine in files}
        peaks, errors = [], {}
        setting = {"folder": str(folder), "threads": threads, "seconds": options.seconds}
        setting["precision"] = options.precision
        with ExitStack() as stack:
            workers = {engine: stack.enter_context(Worker(__file__, threads)) for engine in files}
            for _ in range(options.rounds):
                for engine, path in files.items():
                    result = workers[engine].ask(engine=engine, path=str(path), **setting)
                    times[engine].append(result["seconds"])
                    errors[engine] = result["error"]
                    if engine == "tensorsmith":
                        peaks.append(peak())
        cells = [
            f"{statistics.median(times[e]) * 1e3:.3g}" if e in times else ""
            for e in options.engines
        ]
        ours = times.pop("tensorsmith")
        gains = {engine: speed_up(ours, theirs) for engine, theirs in times.items()}
        ratios = (gains.get("ONNX Runtime", math.nan), min(gains.values()))
        share = work / statistics.median(ours) / (max(peaks) * threads)
        yield [
            name,
            threads,
            *cells,
            *(f"{r:.2f}x" for r in ratios),
            f"{share:.0%}",
            *(f"{errors.get(engine, math.nan):.0e}" for engine in ("tensorsmith", "OpenVINO")),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.25, help="of timing in each round")
    parser.add_argument("--peers", nargs="+", default=list(ENGINES)[1:], choices=list(ENGINES)[1:])
    parser.add_argument("--precision", default="f32", help="bf16 is for us and for OpenVINO")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        serve(worker)
        return
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    options.engines = ["tensorsmith", *options.peers]

    def rows() -> Iterator[list[Any]]:
        for name in options.cases:
            with tempfile.TemporaryDirectory() as folder:
                yield from measure(name, options, Path(folder))

    print(f"{ts.Target().processor.name}, {fma_peak()() * 2e-9:.0f} GFLOP/s a core. Times in ms.\n")
    ratios = ["Over ONNX Runtime", "Over the fastest", "Share of peak", "Error", "OpenVINO's"]
    print_table(["Model", "Threads", *options.engines, *ratios], rows())


if __name__ == "__main__":
    main()
