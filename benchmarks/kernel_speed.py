"""Auto-scheduled kernels against NumPy and torch, and the time to build a small one."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from timing import Worker, median_seconds, print_table, serve, speed_up

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.measure.comparison import compare


def matmul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))


def softmax(x: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, x.shape[1]))
    largest = te.compute(x.shape[:1], lambda i: te.max(x[i, k], axis=k))
    powers = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - largest[i]))
    total = te.compute(x.shape[:1], lambda i: te.sum(powers[i, k], axis=k))
    return te.compute(x.shape, lambda i, j: powers[i, j] / total[i])


def layer_norm(x: te.Tensor, scale: te.Tensor, bias: te.Tensor) -> te.Tensor:
    n = x.shape[1]
    k = te.reduce_axis((0, n))
    total = te.compute(x.shape[:1], lambda i: te.sum(x[i, k], axis=k))
    mean = te.compute(x.shape[:1], lambda i: total[i] / n)
    squares = te.compute(
        x.shape[:1], lambda i: te.sum((x[i, k] - mean[i]) * (x[i, k] - mean[i]), axis=k)
    )
    factor = te.compute(x.shape[:1], lambda i: 1 / te.sqrt(squares[i] / n + 1e-5))
    return te.compute(x.shape, lambda i, j: (x[i, j] - mean[i]) * factor[i] * scale[j] + bias[j])


def bias_gelu(x: te.Tensor, bias: te.Tensor) -> te.Tensor:
    y = te.compute(x.shape, lambda i, j: x[i, j] + bias[j])
    return te.compute(x.shape, lambda i, j: 0.5 * y[i, j] * (1 + te.erf(y[i, j] * 0.5**0.5)))


ENGINES = ("tensorsmith", "torch", "NumPy")
ROWS = (4096, 768)
CASES: dict[str, tuple[Callable[..., te.Tensor], list[tuple[int, ...]]]] = {
    "matmul 1024x1024x1024": (matmul, [(1024, 1024), (1024, 1024)]),
    "matmul 1000x999x1001": (matmul, [(1000, 999), (999, 1001)]),
    "matmul 128x384x1536": (matmul, [(128, 384), (384, 1536)]),
    "softmax 4096x768": (softmax, [ROWS]),
    "layer norm 4096x768": (layer_norm, [ROWS, ROWS[1:], ROWS[1:]]),
    "bias and GELU 4096x768": (bias_gelu, [ROWS, ROWS[1:]]),
}


def torch_call(
    kernel: Callable[..., te.Tensor], arrays: list[Any], threads: int
) -> Callable[[], Any]:
    """Torch's fastest spelling of each kernel: into a given output wherever it takes one."""
    import torch

    torch.set_num_threads(threads)
    x, *rest, out = map(torch.from_numpy, arrays)
    calls: dict[Callable[..., te.Tensor], Callable[[], Any]] = {
        matmul: lambda: torch.mm(x, rest[0], out=out),
        softmax: lambda: torch.softmax(x, 1, out=out),
        layer_norm: lambda: torch.nn.functional.layer_norm(x, x.shape[1:], *rest),
        bias_gelu: lambda: torch.ops.aten.gelu_(torch.add(x, rest[0], out=out)),
    }
    return calls[kernel]


@cache
def loaded(engine: str, name: str, library: str, threads: int) -> Callable[[], Any]:
    kernel, shapes = CASES[name]
    module = ts.load_module(library, threads=threads)
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    arrays.append(np.empty(module["main"].outputs[0].shape, np.float32))
    if engine != "torch":
        return partial(module if engine == "tensorsmith" else np.matmul, *arrays)
    call = torch_call(kernel, arrays, threads)
    expected = call().numpy()
    verdict = compare(name, module(*arrays[:-1]), expected, 1e-5)
    assert verdict.agrees, verdict
    return call


def worker(**setting: Any) -> float:
    return median_seconds(loaded(**setting), 0.06)


def measure(libraries: dict[str, str], threads: int, rounds: int) -> Iterator[list[Any]]:
    with ExitStack() as stack:
        workers = {engine: stack.enter_context(Worker(__file__, threads)) for engine in ENGINES}
        for name, library in libraries.items():
            times: dict[str, list[float]] = {
                e: [] for e in ENGINES if e != "NumPy" or "matmul" in name
            }
            for _ in range(rounds):
                for engine, taken in times.items():
                    setting = {"name": name, "library": library, "threads": threads}
                    taken.append(workers[engine].ask(engine=engine, **setting))
            cells = [
                f"{statistics.median(times[e]) * 1e3:.2f}" if e in times else "" for e in ENGINES
            ]
            ours = times.pop("tensorsmith")
            yield [name, threads, *cells, f"{min(speed_up(ours, t) for t in times.values()):.2f}x"]


def build(name: str, folder: str) -> str:
    kernel, shapes = CASES[name]
    inputs = [te.placeholder(shape) for shape in shapes]
    result = kernel(*inputs)
    path = str(Path(folder, f"{name}.so"))
    ts.build(te.auto_schedule(result.op), [*inputs, result]).export_library(path)
    return path


def small_build_seconds() -> float:
    """A kernel that no cache has seen, once the runtime is cached."""
    x = te.placeholder((te.var("n"),))
    y = te.compute(x.shape, lambda i: x[i] * float(np.random.default_rng().random()) + 1)
    start = time.perf_counter()
    ts.build(te.auto_schedule(y.op), [x, y])
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="part of a kernel's name")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        serve(worker)
        return
    with tempfile.TemporaryDirectory() as folder:
        libraries = {name: build(name, folder) for name in CASES if options.only in name}
        rows = (row for n in options.threads for row in measure(libraries, n, options.rounds))
        print_table(["Kernel", "Threads", *ENGINES, "Over the faster"], rows)
    seconds = statistics.median(small_build_seconds() for _ in range(5))
    print(f"Building a small kernel: {seconds:.2f} s")


if __name__ == "__main__":
    main()
