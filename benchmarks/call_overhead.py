"""The cost of one call beyond its kernel: three float32 vectors of 8 elements.

python benchmarks/call_overhead.py
"""

import importlib.util
import shutil
import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np

import tensorsmith as ts
from tensorsmith import runtime, te


def vector_add():
    n = te.var("n")
    a, b = (te.placeholder((n,), name=name) for name in "ab")
    c = te.compute((n,), lambda i: a[i] + b[i], name="c")
    return ts.build(te.create_schedule(c.op), [a, b, c], name="add")


def best(statement, repeat=250, **names):
    """Seconds per call. The least of many short runs, since noise only adds."""
    return min(timeit.repeat(statement, globals=names, number=200, repeat=repeat)) / 200


def from_cpp(module):
    source, include = (
        Path(__file__).with_suffix(".cpp"),
        Path(runtime.__file__).with_name("include"),
    )
    with tempfile.TemporaryDirectory() as folder:
        module.export_library(f"{folder}/add.so")
        flags = ["-std=c++17", "-O2", f"-I{include}", "-ldl", "-pthread"]
        subprocess.run(["c++", source, *flags, "-o", f"{folder}/calls"], check=True)
        return float(subprocess.check_output([f"{folder}/calls", f"{folder}/add.so"]))


def main():
    module = vector_add()
    add = module["add"]
    arrays = {name: np.ones(8, "float32") for name in "abc"}
    tensors = {name: ts.tensor(array) for name, array in arrays.items()}
    native = module.time_evaluator("add", ts.cpu(), repeat=25, min_repeat_ms=2)
    rows = {
        "through the C table": native(*arrays.values()).min,
        "add(a, b, c), NumPy": best("add(a, b, c)", add=add, **arrays),
        "add(a, b), NumPy": best("add(a, b)", add=add, **arrays),
        "module.run, NumPy": best("run({'a': a, 'b': b})", run=module.run, **arrays),
        "add(a, b, c), ts.Tensor": best("add(a, b, c)", add=add, **tensors),
        "np.add(a, b, c), for scale": best("add(a, b, c)", add=np.add, **arrays),
    }
    if shutil.which("c++"):
        rows["add(a, b, c), C++"] = from_cpp(module)
    if importlib.util.find_spec("torch"):
        import torch

        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        rows["add(a, b, c), torch"] = best("add(a, b, c)", add=add, **tensors)
    for route, seconds in rows.items():
        print(f"{route:<28}{1e6 * seconds:8.3f} µs")


if __name__ == "__main__":
    main()
