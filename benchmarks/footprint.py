"""What a model costs besides its runs: compile time, library size, start-up time and memory."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np
from engines import ENGINES
from timing import Worker, print_table, serve

PACKAGES = {"tensorsmith": "tensorsmith", "ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}


def worker(engine: str, path: str, inputs: str) -> dict[str, float]:
    """The clock starts once the engine's package is imported."""
    feed = dict(np.load(inputs))
    import_module(PACKAGES[engine])
    start = time.perf_counter()
    call = ENGINES[engine](path, feed, 2)
    call()
    seconds = time.perf_counter() - start
    for _ in range(5):
        call()
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {"seconds": seconds, "bytes": int(peak[0]) * 1024}


def command_line(*arguments: object, cache: Path) -> tuple[str, float]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "tensorsmith", *map(str, arguments)]
    output = subprocess.check_output(command, env={**os.environ, "TENSORSMITH_CACHE": str(cache)})
    return output.decode(), time.perf_counter() - start


def report(name: str, folder: Path) -> None:
    from compare import pin_sizes
    from models import MODELS

    feed, model, library = MODELS[name].inputs(), folder / "model.onnx", folder / "model.so"
    pin_sizes(MODELS[name].path(), feed, model)
    np.savez(folder / "feed.npz", **feed)
    cold, *again = (
        command_line("compile", model, "-qo", library, cache=folder)[1] for _ in range(4)
    )
    warm = statistics.median(again)
    description = json.loads(command_line("inspect", library, "--json", cache=folder)[0])
    weights = description["weight_bytes"]
    print(f"{name} compiles in {cold:.1f} s with an empty cache, and again in {warm:.1f} s.")
    print(f"Its library is {(library.stat().st_size - weights) / 1e3:.0f} kB", end=" ")
    print(f"beside {weights / 1e6:.0f} MB of packed weights.\n")
    runs: dict[str, list[dict[str, float]]] = {engine: [] for engine in PACKAGES}
    for _ in range(5):
        for engine, results in runs.items():
            path = library if engine == "tensorsmith" else model
            with Worker(__file__) as fresh:
                inputs = str(folder / "feed.npz")
                results.append(fresh.ask(engine=engine, path=str(path), inputs=inputs))
    rows = [
        [
            engine,
            f"{statistics.median(run['seconds'] for run in results) * 1e3:.0f}",
            f"{statistics.median(run['bytes'] for run in results) / 1e6:.0f}",
        ]
        for engine, results in runs.items()
    ]
    print_table(["Engine", "Load to first result, ms", "Peak memory, MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet18")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        serve(worker)
        return
    with tempfile.TemporaryDirectory() as folder:
        report(options.model, Path(folder))


if __name__ == "__main__":
    main()
