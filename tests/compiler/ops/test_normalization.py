import numpy as np
import pytest
from operator_checks import Checks
from support import normal

import tensorsmith as ts
from tensorsmith.compiler.ops import normalization

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAN, INF = float("nan"), float("inf")


def standardised(x, axis):
    x = x.astype(np.float64)
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def softmax(x, axis):
    powers = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@pytest.mark.parametrize(("dtype", "open_sizes"), [("float32", True), ("float16", False)])
def test_against_formulas(dtype, open_sizes):
    checks, x = Checks(open_sizes), normal(2, 6, 19, dtype=dtype)
    wide, row, channels = x.astype(np.float64), normal(19, dtype=dtype), normal(6, dtype=dtype)

    def add(operator, *arrays, expected, **attributes):
        checks.add(operator, x, *arrays, expected=expected.astype(dtype), floor=1, **attributes)

    for axis in (-1, 1, (1, 2)):
        add(normalization.softmax, axis=axis, expected=softmax(x, axis))
        add(normalization.log_softmax, axis=axis, expected=np.log(softmax(x, axis)))
        add(
            normalization.layer_norm,
            row,
            row,
            axis=axis,
            expected=standardised(x, axis) * row + row,
        )
    root = np.sqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)
    add(normalization.rms_norm, row, expected=wide / root * row)
    add(normalization.group_norm, channels, expected=standardised(x, 2) * channels[:, None])
    add(
        normalization.group_norm,
        groups=2,
        expected=standardised(x.reshape(4, -1), 1).reshape(x.shape),
    )
    add(normalization.lp_normalize, order=1, expected=wide / abs(wide).sum(-1, keepdims=True))
    add(normalization.hardmax, axis=1, expected=x == x.max(1, keepdims=True))
    window = np.stack([(wide[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(6)], 1)
    add(
        normalization.local_response_norm,
        size=4,
        alpha=2.0,
        expected=wide / (1 + window / 2) ** 0.75,
    )
    checks.verify()


def test_variance_survives_a_large_mean():
    checks, x = Checks(), np.float32([[[80000, 80001, 80002, 80003]]])
    expected = np.float32([[[-1.341635, -0.447212, 0.447212, 1.341635]]])
    checks.add(normalization.layer_norm, x, expected=expected)
    checks.add(normalization.group_norm, x, expected=expected)
    checks.add(
        normalization.group_norm, x.reshape(1, 2, 2), groups=1, expected=expected.reshape(1, 2, 2)
    )
    checks.verify()


def test_extreme_rows():
    checks = Checks()
    x = np.float32([[1e4, 1e4, -INF], [0, -20, -200], [-INF, -INF, -INF], [0, NAN, 0]])
    expected = softmax(x, -1).astype("float32")
    checks.add(normalization.softmax, x, expected=expected)
    checks.add(
        normalization.masked_softmax, x, expected=np.where([[1], [1], [0], [1]], expected, 0)
    )
    logarithms = [[-np.log(2), -np.log(2), -INF], [-np.exp(-20), -20, -200], [NAN] * 3, [NAN] * 3]
    checks.add(normalization.log_softmax, x, expected=np.float32(logarithms))
    checks.add(normalization.lp_normalize, np.float32([0, 0]), expected=np.float32([0, 0]))
    checks.add(normalization.rms_norm, np.float16([3e4, -3e4]), expected=np.float16([1, -1]))
    checks.add(normalization.softmax, x[:, :0], expected=x[:, :0])
    checks.verify()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: normalization.layer_norm(x, normal(4)), "scale or bias has size 4"),
        (lambda x: normalization.layer_norm(x, x[None]), "has 4 axes"),
        (lambda x: normalization.group_norm(x, groups=4), "6 channels do not divide into 4"),
        (lambda x: normalization.group_norm(x, normal(5)), "channels of the scale"),
        (lambda x: normalization.softmax(x, 3), "axis 3 is out of range"),
    ],
)
def test_refusals(use, message):
    with pytest.raises(ts.Error, match=message):
        use(normal(2, 6, 5))
