"""Convolutions and pools."""

import random

import numpy as np
import pytest
from onnx_cases import Case, Const, Open, compare_cases, run_cases
from support import assert_close, normal

import tensorsmith as ts


def arange(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def ones(*shape):
    return Const(np.ones(shape, "float32"))


def test_windows_at_the_edges():
    five, two_rows = arange(1, 1, 5) + 1, arange(1, 1, 2, 4)
    overhang = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    lower = {"kernel_shape": [2], "strides": [2], "auto_pad": "SAME_LOWER"}
    spread = {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}
    v = [1, 2, 1, 2, 1, 1]
    expected = {
        Case(
            "MaxPool", arange(1, 1, 12, 12), kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1
        ): arange(12, 12)[::2, ::2],
        Case("AveragePool", arange(1, 1, 4, 4) + 1, count_include_pad=1, **overhang): [
            [14 / 9, 30 / 9, 2],
            [57 / 9, 11, 6],
            [4.5, 7.5, 4],
        ],
        Case("MaxPool", five, **lower): [1, 3, 5],
        Case("MaxPool", Open([five, five[..., :4]]), **lower): [1, 3, 5],
        Case("Conv", five, ones(1, 1, 3), dilations=[2], auto_pad="SAME_UPPER"): [4, 6, 9, 6, 8],
        Case("ConvTranspose", ones(1, 1, 3, 3).value, ones(1, 1, 3, 3), **spread): np.outer(v, v),
        Case("MaxPool", two_rows, kernel_shape=[3, 2], strides=[3, 2]): [[5, 7]],
        Case("AveragePool", two_rows, kernel_shape=[3, 2], strides=[3, 2]): [[2.5, 4.5]],
    }
    first, second = run_cases(*expected)
    for actual, wanted in zip(first, expected.values(), strict=True):
        assert_close(actual[0, 0], np.array(wanted, "float32"))
    assert second[3].tolist() == [[[2, 4]]]


def _input(rng, channels, least):
    """An input of at least the spatial sizes `least`, which are open every other time."""
    shapes = [(2, channels, *(size + rng.randrange(4) for size in least)) for _ in range(2)]
    return Open([normal(*shape) for shape in shapes[: rng.choice([1, 2])]])


def _random_pool(rng):
    op, rank = rng.choice(["MaxPool", "AveragePool", "LpPool"]), rng.choice([1, 2, 2, 3])
    kernel, strides, dilations = ([rng.randint(1, n) for _ in range(rank)] for n in (3, 3, 2))
    attributes = {"kernel_shape": kernel, "strides": strides}
    if rng.random() < 0.25:
        # ONNX Runtime lets SAME padding become negative, and leaves dilations out of it.
        attributes["strides"] = list(map(min, strides, kernel))
        attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        pads = [rng.randrange(size) for size in kernel * 2]
        attributes |= {"pads": pads, "dilations": dilations, "ceil_mode": rng.randrange(2)}
    attributes |= {
        "MaxPool": {"outputs": rng.choice([1, 2]), "storage_order": rng.randrange(2)},
        "AveragePool": {"count_include_pad": rng.randrange(2)},
        "LpPool": {"p": rng.choice([1, 2, 3])},
    }[op]
    return Case(op, _input(rng, 3, [2 * size for size in kernel]), **attributes)


def _random_conv_transpose(rng):
    rank, groups = rng.choice([1, 1, 2, 2, 3]), rng.choice([1, 1, 2, 4])
    most = (4, 3, 2) if rank < 3 else (2, 2, 2)
    kernel, strides, dilations = ([rng.randint(1, n) for _ in range(rank)] for n in most)
    weight = normal(4, rng.choice([1, 3]), *kernel)
    bias = rng.choice([None, Const(normal(weight.shape[1] * groups))])
    attributes = {"strides": strides, "dilations": dilations, "group": groups}
    if rng.random() < 0.25:
        attributes["strides"] = list(map(min, strides, kernel))
        attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER"])
    else:
        attributes["pads"] = [rng.randrange(3) for _ in range(2 * rank)]
        attributes["output_padding"] = [rng.randrange(stride) for stride in strides]
    x = _input(rng, 4, [5] * rank)
    return Case("ConvTranspose", x, rng.choice([weight, Const(weight)]), bias, **attributes)


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_pools(seed):
    rng = random.Random(seed)
    compare_cases([_random_pool(rng) for _ in range(12)])


@pytest.mark.parametrize("seed", SEEDS)
def test_random_transposed_convolutions(seed):
    rng = random.Random(seed)
    compare_cases([_random_conv_transpose(rng) for _ in range(6)])


def test_open_sizes_below_the_window_and_whole_planes():
    x = Open([normal(1, 3, 2, 9), normal(1, 3, 7, 4)])
    window = {"kernel_shape": [3, 2], "strides": [3, 2]}
    weight = Const(normal(3, 2, 3, 3))
    compare_cases(
        [
            Case("MaxPool", x, outputs=2, **window),
            Case("AveragePool", x, **window),
            Case("GlobalAveragePool", x),
            Case("GlobalMaxPool", x),
            Case("GlobalLpPool", x, p=3),
            Case("ConvTranspose", normal(1, 3, 3, 4), weight, strides=[2, 2], output_shape=[6, 8]),
        ],
        opset=19,
    )


def test_max_pool_finds_the_first_maximum_or_a_nan():
    x = np.array([[[2, 2, 1, np.nan, -np.inf, -np.inf]]], "float32")
    [(maxima, indices)] = run_cases(Case("MaxPool", x, kernel_shape=[2], strides=[2], outputs=2))
    np.testing.assert_array_equal(maxima, [[[2, np.nan, -np.inf]]])
    assert indices.tolist() == [[[0, 3, 4]]]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Conv", normal(1, 1, 5), ones(1, 1, 3), kernel_shape=[2]), "kernel_shape is"),
        (Case("Conv", normal(1, 1, 2), ones(1, 1, 3)), "does not fit"),
        (Case("MaxPool", normal(1, 1, 5), kernel_shape=[2], auto_pad="SOME"), "auto_pad"),
        (Case("MaxPool", normal(1, 1, 5), kernel_shape=[2, 2]), "kernel must be 1 integers"),
        (Case("ConvTranspose", normal(1, 1, 1), ones(1, 1, 2), pads=[1, 1]), "size 0"),
        (Case("ConvTranspose", normal(1, 3, 4), ones(3, 1, 2), group=2), "2 groups"),
    ],
)
def test_bad_windows_are_refused(case, message):
    with pytest.raises(ts.Error, match=message):
        run_cases(case)
