import numpy as np
import pytest
from support import normal

from tensorsmith.measure.comparison import compare, overall_errors


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([np.nan, np.inf, 1.00001], [np.nan, np.inf, 1.0], True),
        ([np.nan, 1.0], [0.0, 1.0], False),
        ([np.inf], [-np.inf], False),
        ([2.0, np.inf], [1.0, np.inf], False),
        ([1e-9], [0.0], False),
        ([2**62 + 1], [2**62], False),
        ([[1.0]], [1.0], False),
        ([], [], True),
        ([-1e9, 1.01], [-1e9, 1.0], False),
        ([-1.00001e9, 1.0], [-1e9, 1.0], True),
        ([1e-6, 1.0, 2.0, -3.0], [0.0, 1.0, 2.0, -3.0], True),
        ([1e-7, 0.0, 0.0, 1.0], [1e-30, 1e-20, 1e-12, 1.0], True),
    ],
)
def test_what_counts_as_agreement(actual, expected, agrees):
    assert compare("y", np.array(actual), np.array(expected), 1e-4).agrees is agrees


@pytest.mark.parametrize("size", [1e-6, 1, 30])
@pytest.mark.parametrize("share", [0.001, 0.5, 0.99])
@pytest.mark.parametrize("mask", [-1e9, -1e5, np.finfo("float32").min, -np.inf])
def test_no_outlier_sets_the_scale_for_the_rest(mask, share, size):
    expected = normal(1000) * np.float32(size)
    expected[: int(1000 * share)] += np.float32(mask)
    for error, agrees in ((1e-5, True), (1e-2, False)):
        actual = expected.copy()
        actual[-1] += error * size
        assert compare("y", actual, expected, 1e-4).agrees is agrees


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e38, -np.inf])
@pytest.mark.parametrize("masked", [1, 99])
def test_a_mask_hides_no_error(mask, masked):
    wanted = np.float32([mask] * masked + [4, -3] * 8)
    found = np.where(wanted == np.float32(mask), wanted, wanted / 2)
    assert overall_errors([{"y": found}], [{"y": wanted}]) == {"y": pytest.approx(0.5)}
    found = np.where(wanted == np.float32(mask), 0, wanted)
    assert overall_errors([{"y": found}], [{"y": wanted}]) == {"y": 1}
