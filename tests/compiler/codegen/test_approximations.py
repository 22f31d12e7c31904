"""The error bounds that docs/reference/arithmetic.md states for the float32 functions."""

import numpy as np
import pytest

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.compiler.ir import build
from tensorsmith.compiler.ir.intrinsics import INTRINSICS

# In units of the last place of the true result.
BOUNDS = {"exp": 1.5, "log": 1.5, "tanh": 3, "erf": 3, "sigmoid": 3, "sin": 3, "cos": 3}
BOUNDS |= {"log2": 2, "log10": 2.5, "erfc": 6}
SPECIAL = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-45, -1e-45, 3e38], np.float32)


def compile_all(target, vectorized):
    x = te.placeholder((te.var("n"),), name="x")
    outputs = [
        te.compute(x.shape, lambda i, f=name: build.call(f, x[i]), name=name) for name in BOUNDS
    ]
    schedule = te.create_schedule([output.op for output in outputs])
    for output in outputs if vectorized else ():
        schedule[output].vectorize(output.op.axis[0])
    return ts.build(schedule, [x, *outputs], target)


@pytest.fixture(scope="module", params=["this processor", "no fused multiply-add"])
def target(request):
    is_x86 = ts.Target("cpu").triple.startswith("x86_64")
    return ts.Target("cpu", cpu="x86-64-v2" if is_x86 and "fused" in request.param else None)


@pytest.fixture(scope="module")
def module(target):
    return compile_all(target, vectorized=True)


def arguments(count):
    """Floats of every size, moderate ones, and those closest to the zeros of sine and cosine."""
    spread = np.arange(0, 2**32, 2**32 // count | 1).astype(np.uint32).view(np.float32)
    moderate = [np.linspace(-limit, limit, count // 2) for limit in (2, 10, 110)]
    zeros = [np.arange(6000) * np.pi / 2, [16367173 * 2.0**72, 10741887 * 2.0**11]]
    return np.concatenate([spread, *moderate, *zeros, SPECIAL], dtype=np.float32)


def errors(name, x, actual):
    with np.errstate(all="ignore"):
        exact = INTRINSICS[name].evaluate(x.astype(np.float64))
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite], err_msg=name)
        ulp = np.maximum(np.ldexp(1.0, np.frexp(exact)[1] - 24) * (exact != 0), 2.0**-149)
        return (np.abs(actual - exact) / ulp)[finite]


@pytest.mark.parametrize("count", [200_000, pytest.param(4_000_000, marks=pytest.mark.slow)])
def test_errors_are_within_the_stated_bounds(module, count):
    x = arguments(count)
    worst = {name: errors(name, x, y).max() for name, y in module.run({"x": x}).items()}
    assert all(worst[name] <= bound for name, bound in BOUNDS.items()), worst


def test_zeros_and_limits_are_exact(module):
    x = np.tile(SPECIAL[:5], 16)
    for name, actual in module.run({"x": x}).items():
        with np.errstate(all="ignore"):
            expected = INTRINSICS[name].evaluate(x).astype(np.float32)
        np.testing.assert_array_equal(actual, expected, err_msg=name)
        assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all(), name


def test_logarithms_are_exact_at_the_powers_of_their_base(module):
    for name, base, powers in [("log2", 2, range(-149, 128)), ("log10", 10, range(-37, 39))]:
        x = np.float32([float(base) ** power for power in powers])
        np.testing.assert_array_equal(module.run({"x": x})[name], powers)


def test_bounded_functions_stay_in_range(module):
    results = module.run({"x": arguments(200_000)})
    for name in ("tanh", "erf", "sigmoid", "sin", "cos"):
        assert np.nanmax(np.abs(results[name])) == 1, name


def test_scalars_give_the_same_results_as_vectors(module, target):
    x = {"x": arguments(50_000)}
    scalars = compile_all(target, vectorized=False).run(x)
    for name, vectors in module.run(x).items():
        np.testing.assert_array_equal(scalars[name], vectors, err_msg=name)


def test_the_exponential_of_softmax_is_as_exact_as_its_argument(target):
    x = te.placeholder((te.var("n"),), name="x")
    y = te.compute(x.shape, lambda i: build.call("exp_below_zero", x[i]), name="y")
    function = ts.build(te.auto_schedule(y.op, target), [x, y], target)
    values = np.linspace(-87, 0, 200_000, dtype=np.float32)
    assert (errors("exp", values, function(values)) <= 3 + np.abs(values)).all()
    edges = np.array([0, -89, -3e38, -np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(function(edges), [1, 0, 0, 0, np.nan])


def test_the_heart_of_gelu_is_close_and_exact_far_out(target):
    x = te.placeholder((te.var("n"),), name="x")
    y = te.compute(x.shape, lambda i: build.call("erf_plus_one", x[i]), name="y")
    function = ts.build(te.auto_schedule(y.op, target), [x, y], target)
    values = np.linspace(-5, 5, 200_000, dtype=np.float32)
    assert np.abs(function(values) - INTRINSICS["erf_plus_one"].evaluate(values)).max() < 5e-7
    edges = np.array([0, -4, -3e38, -np.inf, 4, np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(function(edges), [1, 0, 0, 0, 2, 2, np.nan])


def test_the_c_library_is_not_called(module):
    assert not [name for name in BOUNDS if f"__builtin_{name}" in module.get_source("c")]
