"""Exact points, narrow types, and the inputs that eager PyTorch refuses."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_cases import as_module, check, disagreement, extremes, tensor

import tensorsmith as ts


def assert_same(functions, *inputs):
    """Each of `functions` gives the very numbers that it gives eagerly."""
    module = as_module(lambda *operands: {name: f(*operands) for name, f in functions.items()})
    actual = ts.compile(module, example_inputs=inputs)(*inputs)
    for ours, (name, theirs) in zip(actual, module(*inputs).items(), strict=True):
        assert f"torch.{ours.dtype.name}" == str(theirs.dtype), name
        if theirs.is_floating_point():
            ours, theirs = ours.astype("float64"), theirs.double()
        np.testing.assert_array_equal(ours, theirs.numpy(), err_msg=name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exact_points(dtype):
    powers = torch.arange(-30, 31, dtype=torch.float64)
    functions = {
        "log2": lambda twos, tens: twos.log2(),
        "log10": lambda twos, tens: tens.log10().floor(),
        "exp2": lambda twos, tens: twos.log2().exp2(),
        "hypot": lambda twos, tens: torch.hypot(twos**4 * 3, twos**4 * 4),
        "knee": lambda twos, tens: F.hardsigmoid(twos * 0 - 3),
        "spaced": lambda twos, tens: torch.linspace(0, 99, 34, dtype=dtype).long(),
        "whole": lambda twos, tens: torch.linspace(4.3, -3, 50, dtype=torch.int8),
    }
    assert_same(functions, (2**powers).to(dtype), (10**powers).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tails_and_the_ends_of_the_range(dtype):
    def function(x):
        return [torch.hypot(x, x[:, None]), x.erfc(), x.sign(), x**0.5, x**-0.5, x.log10()]

    x = extremes(dtype)
    actual = ts.compile(as_module(function), example_inputs=(x,))(x)
    for ours, theirs, exact in zip(actual, function(x), function(x.double()), strict=True):
        assert disagreement(ours, theirs, exact, [x]) is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_numbers_are_rounded_to_a_half_where_eager_rounds_them(dtype):
    functions = {
        "remainder": lambda x, lone: x % 0.3,
        "fmod": lambda x, lone: x.fmod(lone),
        "sum": lambda x, lone: x + 0.3,
        "difference": lambda x, lone: 0.3 - x,
        "alpha": lambda x, lone: torch.add(x, x.flip(0), alpha=0.3),
        "product": lambda x, lone: x * 0.3,
        "first factor": lambda x, lone: lone * x,
        "second factor": lambda x, lone: x * lone,
        "quotient": lambda x, lone: x / 0.3,
        "floored": lambda x, lone: x // 0.3,
        "truncated": lambda x, lone: x.div(0.3, rounding_mode="trunc"),
        "power": lambda x, lone: x**0.3,
        "logit": lambda x, lone: x.logit(1e-6).isinf(),
        "slope": lambda x, lone: F.leaky_relu(-x, 0.3),
        "integers": lambda x, lone: x - torch.arange(2049, 2049 + 128),
    }
    assert_same(functions, torch.linspace(0.1, 30, 128).to(dtype), torch.tensor(0.3))


def test_a_deviation_needs_no_variance_that_fits():
    x = tensor(3, 9) * torch.tensor([[1e30], [1], [1e-30]])
    actual = ts.compile(as_module(lambda x: x.std(1)), example_inputs=x)(x)
    np.testing.assert_allclose(actual, x.double().std(1), rtol=1e-6)


def test_a_double_is_rounded_twice_on_its_way_to_a_half():
    x = torch.tensor([1 + 2**-11 + 2**-30, 1, 2], dtype=torch.float64)
    assert_same({"half": torch.Tensor.half, "sine": lambda x: x.float().sin().half()}, x)


def test_floats_wrap_into_integers():
    numbers = torch.tensor([-1.5, -3, 300.7, -200, 70000, 2e9])
    types = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
    functions = {str(dtype): lambda x, dtype=dtype: x.to(dtype) for dtype in types}
    assert_same(functions, numbers)
    module = ts.compile(as_module(lambda x: (x.byte(), x.int())), example_inputs=numbers[:4])
    small, large = module(np.float32([-1.5, -3, math.nan, 3e9]))
    assert (small.tolist(), large.tolist()) == ([255, 253, 0, 0], [-1, -3, -(2**31), -(2**31)])


def test_integer_powers_wrap():
    base, exponent = torch.tensor([[2], [3], [-7]]), torch.tensor([63, 64, 65, 2**62, 2**63 - 1])
    assert_same({"tensor": torch.pow, "number": lambda x, n: x**100}, base, exponent)


@pytest.mark.slow
def test_bytes_are_resized_exactly():
    options = [
        {"size": size, "mode": mode, "antialias": antialias, "align_corners": corners}
        for size, corners in [((7, 40), False), ((30, 9), True)]
        for mode, antialias in [("bilinear", False), ("bicubic", False), ("bicubic", True)]
    ]
    functions = {str(one): lambda x, one=one: F.interpolate(x, **one) for one in options}
    assert_same(functions, (tensor(1, 3, 17, 23) > 0).byte() * 255)


@pytest.mark.slow
def test_a_scale_that_leaves_the_size_or_doubles_it():
    def function(x):
        modes = [{"mode": mode} for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")]
        modes += [{"mode": "bicubic", "antialias": True, "align_corners": c} for c in (False, True)]
        scales = [(1.2, 2), (2.2, 41)]
        return [F.interpolate(x, scale_factor=s, **mode) for s in scales for mode in modes]

    check(function, (tensor(1, 1, 4, 1),))
    check(function, (tensor(1, 1, 9, 3),), (tensor(1, 1, 4, 2),), (tensor(1, 1, 3, 70),))


def test_a_place_that_falls_on_an_element():
    def function(x):
        return F.interpolate(x, scale_factor=(1, 7), mode="bicubic", antialias=True)

    check(function, ((tensor(1, 3, 2, 33) * 50).abs().byte(),))


def test_a_nan_stays_within_the_kernel_of_antialiasing():
    x = tensor(1, 1, 10, 20)
    x[..., 6, 7] = math.nan
    check(lambda x: F.interpolate(x, (3, 3), mode="bilinear", antialias=True), (x,))


def test_a_grid_is_mirrored_before_it_is_rounded():
    def function(x, grid):
        return [
            F.grid_sample(x, grid, "nearest", "reflection", corners) for corners in (False, True)
        ]

    steps = torch.arange(-12, 13) / 4
    check(function, (tensor(1, 1, 4, 4), torch.cartesian_prod(steps, steps)[None, None]))


def test_the_labels_of_a_row_end_at_the_first_minus_one():
    check(F.multilabel_margin_loss, (tensor(2, 4), torch.tensor([[3, 0, -1, 1], [-1, 2, 2, 2]])))


INDEXED = {
    "cross_entropy": F.cross_entropy,
    "index_select": lambda x, i: x.index_select(0, i),
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "index_add": lambda x, i: x.index_add(0, i, x),
    "index_copy": lambda x, i: x.index_copy(0, i, x),
    "one_hot": lambda x, i: F.one_hot(i, 3),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:1], i[None], 1),
    "multi_margin_loss": F.multi_margin_loss,
}


def test_indices_that_eager_refuses_are_errors():
    def function(x, indices):
        return [use(x, i) for use, i in zip(INDEXED.values(), indices, strict=True)]

    x, valid = tensor(3, 3), torch.tensor([2, 0, 1]).repeat(len(INDEXED), 1)
    module = check(function, (x, valid))
    for at in range(len(INDEXED)):
        for wrong in (-1, 3):
            indices = valid.clone()
            indices[at, 1] = wrong
            with pytest.raises((IndexError, RuntimeError)):
                function(x, indices)
            with pytest.raises(IndexError, match=str(wrong)):
                module(x, indices)


def test_values_that_eager_refuses_are_errors():
    def function(p, q, n):
        return F.binary_cross_entropy(p, p), torch.arange(3.0).quantile(q), 7 // n, 7 % n

    inputs = torch.tensor([0.0, 0.3]), torch.tensor([0.3, 1.0]), torch.tensor([2, -2])
    module = check(function, inputs)
    for at, message in enumerate(["a probability", "a quantile", "division by zero"]):
        with pytest.raises(ts.Error, match=message):
            module(*inputs[:at], inputs[at] * (-0.1 if at < 2 else 0), *inputs[at + 1 :])


def test_no_elements_have_no_largest():
    module = check(lambda x: x[x > 0].max(), (torch.tensor([1.0, -2]),))
    with pytest.raises(ts.Error):
        module(np.float32([-1, -2]))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: x.half().masked_fill(x > 0, -1e9), "does not fit in float16"),
        (lambda x: x.byte().clamp(max=300), "does not fit in uint8"),
        (lambda x: x.long() ** -1, "negative power"),
    ],
)
def test_numbers_that_eager_refuses_are_errors(use, message):
    with pytest.raises(RuntimeError):
        use(tensor(3))
    with pytest.raises(ts.Error, match=message):
        ts.compile(as_module(use), example_inputs=tensor(3))
