import numpy as np
import pytest
from operator_checks import Checks
from support import normal

import tensorsmith as ts
from tensorsmith.compiler.ops import reductions, scans

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAN, INF = float("nan"), float("inf")
FORMULAS = {
    reductions.sum: np.sum,
    reductions.prod: np.prod,
    reductions.max: lambda x, **how: np.max(x, initial=-INF, **how),
    reductions.min: lambda x, **how: np.min(x, initial=INF, **how),
    reductions.mean: np.mean,
    reductions.variance: np.var,
    reductions.norm: lambda x, **how: np.sqrt(np.sum(x * x, **how)),
    reductions.log_sum_exp: lambda x, **how: np.log(np.sum(np.exp(x), **how)),
}


def add_all(checks, x, **how):
    for operator, formula in FORMULAS.items():
        expected = formula(x.astype(np.float64), **how).astype(x.dtype)
        checks.add(operator, x, expected=expected, floor=1, **how)


@pytest.mark.parametrize("open_sizes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_any_axes(open_sizes):
    checks, x = Checks(open_sizes), normal(3, 5, 19)
    add_all(checks, x, axis=(0, -1), keepdims=True)
    add_all(checks, x, axis=1)
    add_all(checks, x, axis=())
    checks.verify()


@pytest.mark.parametrize("open_sizes", [False, True])
def test_empty_axes_give_the_identity(open_sizes):
    checks = Checks(open_sizes)
    add_all(checks, np.zeros((3, 0, 4), "float32"), axis=1)
    checks.verify()


def test_nan_and_infinity_are_found_at_every_position():
    checks, x = Checks(), np.ones((3, 37, 37), "float32")
    x[:, range(37), range(37)] = np.float32([[NAN], [INF], [-INF]])
    for axis in (1, 2):
        add_all(checks, x, axis=axis)
        checks.add(reductions.argmax, x, axis=axis, expected=x.argmax(axis))
        checks.add(reductions.argmin, x, axis=axis, expected=x.argmin(axis))
    checks.verify()


def test_precision_is_not_lost_midway():
    checks, ones = Checks(), np.ones(5000, "float16")
    checks.add(reductions.sum, ones, expected=np.float16(5000))
    checks.add(reductions.mean, ones * 100, expected=np.float16(100))
    checks.add(reductions.norm, np.float16([300, 400]), expected=np.float16(500))
    checks.add(scans.cumsum, ones, axis=0, expected=np.arange(1, 5001).astype("float16"))
    checks.add(reductions.mean, np.int32([2**31 - 1] * 3), expected=np.int32(2**31 - 1))
    checks.add(reductions.sum, np.int64([2**60, 1]), expected=np.int64(2**60 + 1))
    checks.add(reductions.variance, np.float32([80000, 80001, 80002]), expected=np.float32(2 / 3))
    checks.add(reductions.log_sum_exp, np.float32([1e4, 1e4]), expected=np.float32(1e4 + np.log(2)))
    checks.verify()


def test_ties_go_to_the_first_or_the_last():
    checks, x = Checks(open_sizes=True), np.int8([[1, 3, 3, 1], [-128, -128, -128, -128]])
    checks.add(reductions.argmax, x, axis=1, expected=np.int64([1, 0]))
    checks.add(reductions.argmax, x, axis=1, last=True, expected=np.int64([2, 3]))
    checks.add(
        reductions.argmin, x, axis=-1, last=True, keepdims=True, expected=np.int64([[3], [3]])
    )
    checks.verify()


def test_an_empty_axis_has_no_largest_element():
    graph = ts.Graph()
    graph.output("y", reductions.argmax(graph.input("x", ["n"]), 0))
    with pytest.raises(ts.Error, match="empty axis"):
        ts.compile(graph).run({"x": normal(0)})


@pytest.mark.parametrize("open_sizes", [False, True])
def test_running_totals(open_sizes):
    checks, x = Checks(open_sizes), (normal(3, 4, 19) * 5).astype("int64")
    for axis in range(3):
        checks.add(scans.cumsum, x, axis=axis, expected=x.cumsum(axis))
    after = x.sum(1, keepdims=True) - x.cumsum(1)
    checks.add(scans.cumsum, x, axis=1, exclusive=True, reverse=True, expected=after)
    checks.add(scans.cumprod, x, axis=0, expected=x.cumprod(0))
    checks.add(scans.cumsum, x[:, :0], axis=1, expected=x[:, :0])
    row = np.float32([-INF, -INF, 1000, 1000, INF, INF, NAN, 0])
    checks.add(scans.log_cumsum_exp, row, axis=0, expected=np.logaddexp.accumulate(row))
    checks.verify()
