"""Every operator, cast and intrinsic on every dtype, in scalars and in vectors, against NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from compiler.codegen.foreign import run_elsewhere, run_with_gcc

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.compiler.ir import build
from tensorsmith.compiler.ir.approximations import APPROXIMATIONS
from tensorsmith.compiler.ir.dtype import as_dtype
from tensorsmith.compiler.ir.expr import Load
from tensorsmith.compiler.ir.intrinsics import INTRINSICS
from tensorsmith.compiler.ir.semantics import apply

INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
EXACT_FUNCTIONS = ["neg", "abs", "round", "floor", "ceil", "trunc", "sqrt"]
# Parts of softmax and GELU, with other promises, which test_approximations.py holds them to.
SPECIAL_PURPOSE = {"exp_below_zero", "erf_plus_one"}
EXPONENTS = [-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 5]

# The oldest processor has no fused multiply-add, no rounding and no float16 conversion.
OLDEST = ts.Target("cpu", cpu="x86-64" if "x86" in ts.Target("cpu").triple else None)
forms = pytest.mark.parametrize(
    ("vectorized", "target"),
    [
        pytest.param(True, "cpu", id="vector"),
        pytest.param(False, "cpu", id="scalar"),
        pytest.param(True, OLDEST, id="oldest-vector", marks=pytest.mark.slow),
        pytest.param(False, OLDEST, id="oldest-scalar", marks=pytest.mark.slow),
    ],
)


def extremes(name):
    dtype = as_dtype(name)
    if name == "bool":
        return np.array([False, True])
    edges = [2**bits + step for bits in (7, 8, 15, 16, 24, 31, 32, 53, 63, 64) for step in (-1, 0)]
    if dtype.is_integer:
        low, high = dtype.limits
        values = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 2049, 2051, 65520, high - 1, *edges]
        values += [2**bits + 2 ** (bits - 8) + 1 for bits in (30, 60)]
        values += [-value for value in values]
        return np.array(sorted({value for value in values if low <= value <= high}), name)
    info = ml_dtypes.finfo(dtype.numpy)
    ties = [1 + 2.0**-bits + nudge for bits in (8, 11) for nudge in (0, 2.0**-40)]
    values = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 88.5, 100, 65519.999999, 65520, 2.0**-25, 2.0**-24]
    values += [info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan]
    wide = np.array([*map(float, values), *ties, *map(float, edges)])
    with np.errstate(all="ignore"):
        return np.concatenate([wide, -wide]).astype(dtype.numpy)


def meaning(expr, inputs):
    if isinstance(expr, Load):
        return inputs[expr.buffer.name]
    if not expr.children:
        return np.array(expr.value, expr.dtype.numpy)
    operands = [meaning(child, inputs) for child in expr.children]
    return np.where(*operands) if len(operands) == 3 else apply(expr, operands)


def run_here(module, inputs):
    return module(*inputs)


def evaluate(functions, arrays, vectorized, target, run=run_here):
    """The name of each function, what compiled code gives for it, and what it should give."""
    inputs = {
        name: np.resize(x, -(-len(x) // 64) * 64) for name, x in zip("ab", arrays, strict=False)
    }
    tensors = [te.placeholder(x.shape, x.dtype, name) for name, x in inputs.items()]
    outputs = [
        te.compute(tensors[0].shape, lambda i, f=function: f(*(t[i] for t in tensors)))
        for function in functions.values()
    ]
    schedule = te.create_schedule([output.op for output in outputs])
    for output in outputs if vectorized else ():
        schedule[output].vectorize(schedule[output].split(output.op.axis[0], factor=32)[1])
    results = run(ts.build(schedule, [*tensors, *outputs], target), list(inputs.values()))
    expected = [meaning(output.op.body[0], inputs) for output in outputs]
    return zip(functions, results, expected, strict=True)


def widened(x):
    with np.errstate(invalid="ignore"):
        return x.astype(np.float64) if as_dtype(x.dtype).is_float else x


def assert_identical(actual, expected, name):
    assert actual.dtype == expected.dtype
    actual, expected = widened(actual), widened(expected)
    np.testing.assert_array_equal(actual, expected, err_msg=name)
    # Which zero is the larger is left open, as in NumPy.
    if actual.dtype.kind == "f" and not name.startswith(("min", "max")):
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), name)


def operators(name):
    if name == "bool":
        symbols = ["&", "|", "^", "min", "max"]
    else:
        symbols = ["+", "-", "*", "/", "%", "//", "mod", "min", "max"]
        symbols += ["&", "|", "^", "<<", ">>"] if name in INTEGERS else []

    def operator(op):
        if name in INTEGERS and op in ("/", "%", "//", "mod"):
            return lambda a, b: build.binary(op, a, build.select(b == 0, 1, b))
        return lambda a, b: build.binary(op, a, b)

    functions = {op: operator(op) for op in symbols}
    for op in ("<", "<=", "==", "!="):
        functions[op] = lambda a, b, op=op: build.compare(op, a, b)
    functions["select"] = lambda a, b: build.select(a < b, b, a)
    functions["abs"] = lambda a, b: abs(a)
    if name != "bool":
        functions["max with a number"] = lambda a, b: build.maximum(a, 1)
        functions["negate"] = lambda a, b: -a
    if name in FLOATS:
        functions |= {f: lambda a, b, f=f: build.call(f, a) for f in EXACT_FUNCTIONS}
    else:
        functions["invert"] = lambda a, b: ~a
    if name in ("float16", "bfloat16"):
        functions["rounds each step"] = lambda a, b: a * b + a
    return functions


def casts(name):
    functions = {f"to {to}": lambda a, b, to=to: a.astype(to) for to in DTYPES if to != name}
    if name == "bool" or name in INTEGERS:
        twin = {8: "uint8", 32: "float32", 64: "float64", 16: "bfloat16"}[as_dtype(name).bits]
        functions["reinterpret"] = lambda a, b: build.reinterpret(twin, a)
    return functions


def pairs(name):
    return [
        np.array(side) for side in zip(*itertools.product(extremes(name), repeat=2), strict=True)
    ]


@forms
@pytest.mark.parametrize("name", DTYPES)
def test_operators_and_casts_are_exact(name, vectorized, target):
    functions = operators(name) | casts(name)
    for function, actual, expected in evaluate(functions, pairs(name), vectorized, target):
        assert_identical(actual, expected, function)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int8", "float16", "float32"])
@pytest.mark.parametrize("where", ["aarch64-linux-gnu", "riscv64-linux-gnu", "wasm32-wasi", "gcc"])
def test_other_processors_and_compilers_agree(where, name, tmp_path):
    target = ts.Target("cpu" if where == "gcc" else where)

    def run(module, inputs):
        if where == "gcc":
            return run_with_gcc(module, inputs, tmp_path)
        return run_elsewhere(module, target, inputs, tmp_path)

    approximate = sorted(APPROXIMATIONS.keys() - SPECIAL_PURPOSE) if name == "float32" else []
    functions = operators(name) | casts(name)
    functions |= {f: lambda a, b, f=f: build.call(f, a) for f in approximate}
    for function, actual, expected in evaluate(functions, pairs(name), True, target, run):
        if function in approximate:
            np.testing.assert_allclose(actual, expected, 4 * 2.0**-23, 2.0**-149, err_msg=function)
        else:
            assert_identical(actual, expected, function)


@forms
@pytest.mark.parametrize("name", FLOATS)
def test_functions_are_close(name, vectorized, target):
    functions = {f"**{power}": lambda a, b, power=power: a**power for power in EXPONENTS}
    for f in INTRINSICS.keys() - EXACT_FUNCTIONS - SPECIAL_PURPOSE:
        count = 2 if f in ("pow", "atan2") else 1
        functions[f] = lambda *x, f=f, count=count: build.call(f, *x[:count])
    info = ml_dtypes.finfo(as_dtype(name).numpy)
    ulps = 1 if info.bits == 16 else 4
    results = evaluate(dict(sorted(functions.items())), pairs(name), vectorized, target)
    for function, actual, expected in results:
        np.testing.assert_allclose(
            widened(actual),
            widened(expected),
            rtol=ulps * float(info.eps),
            atol=float(info.smallest_subnormal),
            err_msg=function,
        )


@forms
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_half_converts_and_every_tie_rounds_to_even(name, vectorized, target):
    halves = np.arange(2**16, dtype=np.uint16).view(as_dtype(name).numpy)
    with np.errstate(all="ignore"):
        floats = halves.astype(np.float32)
        ties = (floats[:-1] + (floats[1:] - floats[:-1]) / 2).view(np.int32)
    near = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    functions = {"widen": lambda a, b: a.astype("float32"), "narrow": lambda a, b: b.astype(name)}
    arrays = [np.resize(halves, len(near)), near]
    for function, actual, expected in evaluate(functions, arrays, vectorized, target):
        assert_identical(actual, expected, function)
