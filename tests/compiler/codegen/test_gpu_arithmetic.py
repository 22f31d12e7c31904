"""Device code means by every operator, cast and intrinsic what a CPU does."""

import ml_dtypes
import numpy as np
import pytest
from compiler.codegen import test_arithmetic as cpu
from emulation.backends import HARDWARE, on
from gpu_kernels import bind

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.compiler.ir import build
from tensorsmith.compiler.ir.dtype import as_dtype
from tensorsmith.compiler.ir.intrinsics import INTRINSICS

pytestmark = pytest.mark.slow
each_dialect = on("opencl", "cuda-forward", "metal-forward", *HARDWARE)

# Metal binds no more than 31 buffers.
OUTPUTS_A_KERNEL = 27


def evaluate(tables, backend):
    """For each dtype's table of functions: their names, results, and what those should be."""
    lowered, cases = [], []
    for name, functions in tables.items():
        inputs = dict(zip("ab", cpu.pairs(name), strict=True))
        a, b = (te.placeholder(x.shape, x.dtype, label) for label, x in inputs.items())
        items = list(functions.items())
        for start in range(0, len(items), OUTPUTS_A_KERNEL):
            part = dict(items[start : start + OUTPUTS_A_KERNEL])
            outputs = te.compute(a.shape, lambda i: [f(a[i], b[i]) for f in part.values()])  # noqa: B023
            s = te.create_schedule(outputs[0].op)
            blocks, threads = s[outputs[0]].split(outputs[0].op.axis[0], factor=64)
            bind(s[outputs[0]], bx=blocks, tx=threads)
            lowered.append(ts.lower(s, [a, b, *outputs], f"{name}_{start}"))
            cases.append((name, part, inputs, outputs[0].op.body))
    module = ts.build(lowered, target=backend.target)
    for function, (name, part, inputs, body) in zip(lowered, cases, strict=True):
        results = [np.empty(len(inputs["a"]), expr.dtype.numpy) for expr in body]
        module[function.name](*inputs.values(), *results)
        for label, actual, expr in zip(part, results, body, strict=True):
            yield f"{label} of {name}", name, actual, cpu.meaning(expr, inputs)


def available(names, backend):
    return [name for name in names if name != "float64" or backend.target != "metal"]


@each_dialect
def test_operators_and_casts_are_exact(gpu_backend):
    tables = {n: cpu.operators(n) | cpu.casts(n) for n in available(cpu.DTYPES, gpu_backend)}
    if gpu_backend.target == "metal":
        for name, table in tables.items():
            del table["to float64"]
            if name.endswith("64"):
                del table["reinterpret"]
    for label, _, actual, expected in evaluate(tables, gpu_backend):
        cpu.assert_identical(actual, expected, label)


@each_dialect
def test_functions_are_close(gpu_backend):
    functions = {
        f: lambda *x, f=f: build.call(f, *x[: 2 if f in ("pow", "atan2") else 1])
        for f in sorted(INTRINSICS.keys() - cpu.EXACT_FUNCTIONS)
    }
    tables = dict.fromkeys(available(["float32", "float64"], gpu_backend), functions)
    for label, name, actual, expected in evaluate(tables, gpu_backend):
        # The least that OpenCL and Metal promise is 16 units, and both may flush denormals.
        info = ml_dtypes.finfo(as_dtype(name).numpy)
        # As on a CPU, the error of 1 + erf is absolute.
        floor = 4 * info.eps if label.startswith("erf_plus_one") else info.smallest_normal
        np.testing.assert_allclose(actual, expected, 16 * float(info.eps), floor, err_msg=label)
