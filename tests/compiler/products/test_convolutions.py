"""Each algorithm that a convolution is rewritten into, against torch."""

import os
from functools import partial

import numpy as np
import pytest
import torch
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import ops
from tensorsmith.compiler.ops.quantization import centre
from tensorsmith.compiler.ops.transposed import conv_transpose

# name: (operator, input, weight, attributes)
CASES = {
    "F(4,3)": ("winograd_conv", (1, 32, 20, 24), (48, 32, 3, 3), {"pads": 1}),
    "ragged tiles and channels": ("winograd_conv", (2, 37, 15, 14), (27, 37, 3, 3), {"pads": 1}),
    "no padding": ("winograd_conv", (1, 32, 19, 4), (32, 32, 3, 3), {}),
    "small deep map": ("winograd_conv", (1, 136, 7, 7), (136, 136, 3, 3), {"pads": 1}),
    "stem": ("packed_conv", (1, 3, 30, 33), (20, 3, 7, 7), {"strides": 2, "pads": 3}),
    "pointwise": ("packed_conv", (2, 24, 7, 7), (40, 24, 1, 1), {}),
    "streamed weights": ("packed_conv", (1, 96, 7, 7), (96, 96, 3, 3), {"strides": 2, "pads": 1}),
    "one filter": ("packed_conv", (1, 32, 70), (1, 32, 7), {"pads": 3}),
    "dilated 1-D": ("packed_conv", (1, 9, 50), (17, 9, 3), {"dilations": 3, "pads": 3}),
    "3-D": ("packed_conv", (1, 2, 5, 6, 7), (5, 2, 2, 3, 2), {"strides": (1, 2, 1)}),
    "grouped": ("packed_conv", (1, 12, 9, 9), (24, 4, 3, 3), {"groups": 3, "pads": 1}),
    "channel multiplier": ("packed_conv", (1, 4, 9, 9), (8, 1, 3, 3), {"groups": 4}),
    "depthwise": ("depthwise_conv", (2, 40, 15, 15), (40, 1, 3, 3), {"groups": 40, "pads": 1}),
    "strided depthwise": (
        "depthwise_conv",
        (1, 19, 15, 18),
        (19, 1, 5, 5),
        {"groups": 19, "pads": 2, "strides": 2},
    ),
}


def torch_conv(x, weight, bias=None, *, strides=1, pads=0, dilations=1, groups=1):
    function = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    tensors = (
        None if array is None else torch.from_numpy(array).double() for array in (x, weight, bias)
    )
    return function(*tensors, strides, pads, dilations, groups).numpy()


def between_layers(x, layer):
    """A pointwise convolution on each side makes `layer` read and write channels last."""

    def identity(value):
        channels = value.shape[1]
        return ops.conv(
            value,
            np.eye(channels, dtype=value.dtype).reshape(channels, channels, *[1] * (x.ndim - 2)),
        )

    return identity(layer(identity(x)))


@pytest.mark.parametrize("name", CASES)
def test_algorithms(name):
    operator, shape, weight_shape, attributes = CASES[name]
    x, weight, bias = normal(*shape), normal(*weight_shape), normal(weight_shape[0])
    graph = ts.Graph()
    data = graph.input("x", shape)
    graph.output(
        "y", between_layers(data, lambda v: ops.relu(ops.conv(v, weight, bias, **attributes)))
    )
    module = ts.compile(graph)
    assert operator in module.get_source("graph")
    assert_close(module(x), np.maximum(torch_conv(x, weight, bias, **attributes), 0))


def test_open_batch_and_image_size():
    first, second, third = normal(32, 3, 3, 3), normal(32, 32, 3, 3), normal(32, 1, 3, 3)
    graph = ts.Graph()
    x = ops.conv(graph.input("x", ("batch", 3, "height", "width")), first, strides=2, pads=1)
    graph.output("y", ops.conv(ops.conv(x, second, pads=1), third, pads=1, groups=32))
    module = ts.compile(graph)
    assert module["main"].inputs[0].shape == ("batch", 3, "height", "width")
    for shape in [(1, 3, 1, 1), (0, 3, 8, 8), (3, 3, 17, 30), (1, 3, 64, 65)]:
        x = normal(*shape)
        expected = torch_conv(torch_conv(x, first, strides=2, pads=1), second, pads=1)
        assert_close(module(x), torch_conv(expected, third, pads=1, groups=32))


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "weights"), [(1, None), ("n", None), (1, "f16")])
def test_large_filters_are_transformed_in_the_call(batch, weights, tmp_path):
    weight, graph = normal(275, 251, 3, 3).astype("float16").astype("float32"), ts.Graph()
    graph.output("y", ops.conv(graph.input("x", (batch, 251, 15, 16)), weight, pads=1))
    module = ts.compile(graph, weights=weights)
    assert "winograd_conv" in module.get_source("graph")
    for count in (0, 1, 5) if batch == "n" else (1,):
        x = normal(count, 251, 15, 16)
        assert_close(module(x), torch_conv(x, weight, pads=1))
    module.export_library(tmp_path / "model.so")
    assert (tmp_path / "model.so").stat().st_size < 1.3 * weight.nbytes


def test_weights_given_at_the_call():
    graph = ts.Graph()
    graph.output(
        "y", ops.conv(graph.input("x", (1, 5, 9, 9)), graph.input("w", (7, 5, 3, 3)), pads=1)
    )
    x, weight = normal(1, 5, 9, 9), normal(7, 5, 3, 3)
    assert_close(ts.compile(graph)(x, weight), torch_conv(x, weight, pads=1))


OUTLIERS = [np.nan, np.inf, -3.4e38, 1e9, 1e6, 3e4, 3e3, 300]


def assert_outliers_stay_in_their_windows(run, reference, shape, size=1):
    """`reference` computes in float64."""
    random = np.random.default_rng(0)
    for value in OUTLIERS:
        for channels in (1, slice(None)):
            x = normal(*shape) * np.float32(size)
            usual = reference(x).std()
            place = (-1, channels, *random.integers(shape[2:]))
            x[place] = np.nan
            reached = np.isnan(reference(x))
            x[place] = value * size
            found, expected = run(x), reference(x)
            assert np.abs(found[~reached] - expected[~reached]).max() < 1e-3 * usual, value
            assert np.array_equal(np.isnan(found), np.isnan(expected))
            if abs(value) < 1e30:
                assert_close(found[reached], expected[reached], 1e-4)


@pytest.mark.parametrize(
    ("shape", "sizes", "pads", "tile"),
    [
        ((1, 64, 22, 21), None, 1, 4),
        ((1, 256, 16, 16), None, 0, 4),
        ((2, 35, 13, 18), ("n", 35, "h", "w"), 2, 4),
        ((1, 136, 7, 7), None, 1, 2),
    ],
)
def test_an_outlier_reaches_only_its_windows(shape, sizes, pads, tile):
    weight, graph = normal(shape[1], shape[1], 3, 3) / np.float32(30), ts.Graph()
    graph.output("y", ops.conv(graph.input("x", sizes or shape), weight, pads=pads))
    module = ts.compile(graph)
    assert f"tile={tile}" in module.get_source("graph")
    for size in (1, 1e-6):
        reference = partial(torch_conv, weight=weight, pads=pads)
        assert_outliers_stay_in_their_windows(module, reference, shape, size)
    alone = np.zeros(shape, "float32")
    alone[0, 0, 5, 4] = 1e9
    assert np.count_nonzero(module(alone)) == 9 * shape[1]


@pytest.mark.parametrize(
    ("kernel", "strides", "dilations", "groups"),
    [(3, 2, 1, 1), (1, 2, 1, 1), (4, 2, 1, 2), (3, 1, 1, 1), (5, 3, 2, 2), (2, 2, 2, 1)],
)
def test_an_outlier_reaches_only_its_windows_when_transposed(kernel, strides, dilations, groups):
    shape, weight = (1, 32, 13, 14), normal(32, 32 // groups, kernel, kernel) / np.float32(30)
    graph, geometry = ts.Graph(), {"strides": strides, "dilations": dilations, "groups": groups}
    graph.output("y", conv_transpose(graph.input("x", shape), weight, normal(32), **geometry))

    def reference(x):
        tensors = (torch.from_numpy(array).double() for array in (x, weight, normal(32)))
        return torch.conv_transpose2d(*tensors, strides, 0, 0, groups, dilations).numpy()

    assert_outliers_stay_in_their_windows(ts.compile(graph), reference, shape)


def test_half_precision_products_are_summed_in_float32():
    graph = ts.Graph()
    x = graph.input("x", (1, 4096, 1), "float16")
    graph.output("conv", ops.conv(x, np.ones((2, 4096, 1), np.float16)))
    graph.output("matmul", ops.reshape(x, (1, 4096)) @ np.ones((4096, 2), np.float16))
    for result in ts.compile(graph).run({"x": np.ones((1, 4096, 1), np.float16)}).values():
        assert result.dtype == np.float16
        assert result.ravel().tolist() == [4096, 4096]


def test_quantized_products_take_two_steps_at_once_and_stay_exact():
    random = np.random.default_rng(0)
    x = random.choice([0, 1, 254, 255], (1, 34, 7, 5)).astype(np.uint8)
    first, second = (
        random.choice([-255, -3, 255], shape).astype(np.int32)
        for shape in [(22, 34, 3, 3), (22, 19)]
    )
    graph = ts.Graph()
    y = ops.conv(centre(graph.input("x", x.shape, "uint8"), np.array(3, np.uint8)), first, pads=1)
    z = centre(ops.cast(y, "int8"), None)
    graph.output("y", y)
    graph.output("again", ops.conv(z, second.T.reshape(19, 22, 1, 1)))
    graph.output("z", centre(ops.cast(ops.reshape(y, (35, 22)), "int8"), None) @ second)
    module = ts.compile(graph)
    assert ("pmaddwd" in module.get_source()) == (os.uname().machine == "x86_64")
    y, again, z = module(x)
    np.testing.assert_array_equal(y, torch_conv(x.astype(np.int32) - 3, first, pads=1))
    np.testing.assert_array_equal(again, np.einsum("nchw,cf->nfhw", y.astype(np.int8), second))
    np.testing.assert_array_equal(z, y.reshape(35, 22).astype(np.int8) @ second)


def test_no_division_by_an_open_size_is_left_in_a_register_tile():
    graph = ts.Graph()
    graph.output("y", ops.conv(graph.input("x", ("n", 32, "length")), normal(16, 32, 5), pads=2))
    module = ts.compile(graph)
    steps = [line for line in module.get_source("vectors").splitlines() if "* weight[" in line]
    assert steps
    assert not any("length" in line and ("//" in line or "%" in line) for line in steps)
    x = normal(2, 32, 13)
    assert_close(module(x), torch_conv(x, normal(16, 32, 5), pads=2))
