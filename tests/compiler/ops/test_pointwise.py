import math

import numpy as np
import pytest
from operator_checks import Checks
from support import normal

import tensorsmith as ts
from tensorsmith.compiler.ops import activations, logic, pointwise

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAN, INF = float("nan"), float("inf")
# Longer than a vector, so that both the vector loop and its tail see awkward numbers.
AWKWARD = np.float32([NAN, INF, -INF, 0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1, -1, 1e-6, 30, -30] * 2)
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def exactly(function, x):
    return function(x.astype(np.float64)).astype(x.dtype)


def test_functions_of_awkward_numbers():
    checks = Checks()
    names = "sqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    for name in f"{names} floor ceil trunc round sign absolute negative reciprocal".split():
        checks.add(getattr(pointwise, name), AWKWARD, expected=exactly(getattr(np, name), AWKWARD))
    checks.add(pointwise.erf, AWKWARD, expected=exactly(np.vectorize(math.erf), AWKWARD))
    checks.add(logic.is_nan, AWKWARD, expected=np.isnan(AWKWARD))
    checks.add(logic.is_inf, AWKWARD, expected=np.isinf(AWKWARD))
    checks.add(logic.is_inf, AWKWARD, negative=False, expected=np.isposinf(AWKWARD))
    checks.verify()


def test_every_pair_of_awkward_numbers():
    checks, a, b = Checks(), AWKWARD[:, None], np.append(AWKWARD, np.float32(0.1))
    for name in ["maximum", "minimum", "fmod", "remainder", "power", "atan2"]:
        checks.add(getattr(pointwise, name), a, b, expected=getattr(np, name)(a, b))
    checks.add(pointwise.floor_divide, a, b, expected=a // b)
    for name in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]:
        checks.add(getattr(logic, name), a, b, expected=getattr(np, name)(a, b))
    for exponent in (-2, -0.5, 0, 0.5, 2, 3, 2.5):
        expected = np.power(AWKWARD, np.full_like(AWKWARD, exponent))
        checks.add(pointwise.power, AWKWARD, exponent=exponent, expected=expected)
    checks.verify()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_activations_are_accurate_and_pass_nan_on(dtype):
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    formulas = {
        activations.relu: lambda x: np.maximum(x, 0),
        activations.leaky_relu: lambda x: np.where(x < 0, x * 0.01, x),
        activations.elu: lambda x: np.where(x < 0, np.expm1(x), x),
        activations.shrink: lambda x: np.where(abs(x) <= 0.5, 0, x),
        activations.sigmoid: sigmoid,
        activations.hard_sigmoid: lambda x: np.clip(x / 6 + 0.5, 0, 1),
        activations.swish: lambda x: x * sigmoid(x),
        activations.hard_swish: lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
        activations.softplus: lambda x: np.logaddexp(x, 0),
        activations.softsign: lambda x: x / (1 + abs(x)),
        activations.mish: lambda x: x * np.tanh(np.logaddexp(x, 0)),
        activations.gelu: lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    }
    checks, x = Checks(), np.concatenate([[NAN, 200, -200, 0], normal(37) * 2]).astype(dtype)
    for operator, formula in formulas.items():
        checks.add(operator, x, expected=exactly(formula, x), floor=0.02)
    cubic = exactly(lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))), x)
    checks.add(activations.gelu, x, approximate="tanh", expected=cubic, floor=0.02)
    checks.add(activations.threshold, x, limit=1, expected=np.where(x <= 1, 0, x))
    checks.add(pointwise.clip, x, low=-1, high=1, expected=np.clip(x, -1, 1))
    checks.verify()


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_is_exact_at_the_limits(dtype):
    limits = np.iinfo(dtype)
    values = [limits.max, limits.min + 1, 1, 2, 3, 7, 8, *([-1, -2, -3, -7, -8] * (limits.min < 0))]
    checks, a, b = Checks(), np.array([0, *values], dtype)[:, None], np.array(values, dtype)
    checks.add(pointwise.divide, a, b, expected=(a - np.fmod(a, b)) // b)
    for name in ("floor_divide", "remainder", "fmod", "multiply"):
        checks.add(getattr(pointwise, name), a, b, expected=getattr(np, name)(a, b))
    checks.add(pointwise.sign, a, expected=np.sign(a))
    checks.add(logic.shift_left, a, b, expected=a << b)
    checks.add(logic.shift_right, a, b, expected=a >> b)
    checks.verify()


def test_integer_powers_do_not_pass_through_floats():
    checks = Checks()
    base, exponent = (
        np.int64([3, -3, 2, 0, -1, -1, 1, 2, -1]),
        [39, 39, 62, 0, 1001, 64, -5, -1, -3],
    )
    expected = np.int64([3**39, -(3**39), 2**62, 1, -1, 1, 1, 0, -1])
    checks.add(pointwise.power, base, np.int32(exponent), expected=expected)
    checks.add(pointwise.power, base[:3], exponent=3, expected=base[:3] ** 3)
    checks.add(pointwise.power, np.int32([9, 10]), np.float32(0.5), expected=np.int32([3, 3]))
    checks.add(pointwise.power, np.float32([-2]), np.int64([3]), expected=np.float32([-8]))
    checks.verify()


def test_open_sizes_broadcast():
    checks, x, row = Checks(open_sizes=True), normal(5, 19), normal(19)
    checks.add(logic.where, x[:, :1] > 0, x, row, expected=np.where(x[:, :1] > 0, x, row))
    checks.add(logic.bitwise_xor, x > 0, row > 0, expected=(x > 0) ^ (row > 0))
    checks.add(pointwise.clip, x, row, np.float32(1), expected=np.minimum(np.maximum(x, row), 1))
    checks.add(activations.leaky_relu, x, row, expected=np.where(x < 0, x * row, x))
    checks.verify()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: pointwise.sin(x.astype("int32")), "must be floats"),
        (lambda x: logic.less(x, x.astype("float64")), "one dtype"),
        (lambda x: logic.bitwise_and(x, x), "integers or booleans"),
        (logic.invert, "integers or booleans"),
        (lambda x: pointwise.bitcast(x, "int64"), "widths differ"),
        (lambda x: activations.gelu(x, "fast"), "'none' or 'tanh'"),
        (lambda x: pointwise.remainder(x.astype("int32"), np.int32([0])), "zero"),
    ],
)
def test_refusals(use, message):
    with pytest.raises(ts.Error, match=message):
        use(normal(3))
