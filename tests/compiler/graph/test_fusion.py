"""What becomes one kernel, what needs none, and that results stay the same."""

import re

import numpy as np
import pytest
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import ops
from tensorsmith.compiler.ops.attention import attention
from tensorsmith.compiler.ops.movement import broadcast_to
from tensorsmith.compiler.ops.pointwise import erf


def check(model, kernels, **shapes):
    """`model` takes the operators' operands, so on arrays it is its own unoptimised reference."""
    graph = ts.Graph()
    graph.output("y", model(*(graph.input(name, shape) for name, shape in shapes.items())))
    module = ts.compile(graph)
    arrays = [normal(*shape, seed=at) for at, shape in enumerate(shapes.values())]
    assert_close(module(*arrays), model(*arrays))
    host = module.get_source("loops").rpartition("def main")[2]
    assert len(re.findall(r"^    \w+\(", host, re.MULTILINE)) == kernels
    return module


def statistics(channels):
    return (*(normal(channels, seed=at) for at in range(3)), np.abs(normal(channels, seed=3)) + 0.1)


def test_batch_norm_goes_into_the_weights_and_the_rest_into_the_epilogue():
    weight = normal(8, 8, 3, 3)

    def block(x):
        y = ops.batch_norm(ops.conv(x, weight, normal(8), pads=1), *statistics(8))
        return ops.relu(ops.add(ops.multiply(y, normal(8, 1, 1)), x))

    text = check(block, kernels=1, x=(1, 8, 9, 9)).get_source("graph")
    assert "batch_norm" not in text
    assert "multiply" not in text


def test_a_convolution_with_two_readers_keeps_its_weights():
    def model(x):
        y = ops.conv(x, normal(8, 4, 1, 1))
        return ops.add(ops.batch_norm(y, *statistics(8)), y)

    check(model, kernels=1, x=(2, 4, 5, 5))


def test_a_scale_along_another_axis_is_not_taken_for_one_per_channel():
    check(
        lambda x: ops.multiply(ops.conv(x, normal(5, 4, 1, 1)), normal(5)),
        kernels=1,
        x=(1, 4, 5, 5),
    )


def test_a_diamond_of_elementwise_nodes_is_one_epilogue():
    def model(x):
        y = ops.matmul(x, normal(12, 20))
        return ops.multiply(y, ops.sigmoid(y))

    check(model, kernels=1, x=(3, 7, 12))


def test_flattening_channels_last_data_keeps_the_logical_order():
    def model(x):
        return ops.matmul(ops.reshape(ops.conv(x, normal(6, 3, 2, 2)), (2, -1)), normal(96, 5))

    check(model, kernels=3, x=(2, 3, 5, 5))


def test_a_reshape_after_a_global_pool_is_free():
    def model(x):
        pooled = ops.mean(ops.conv(x, normal(24, 3, 1, 1)), (2, 3), keepdims=True)
        return ops.matmul(ops.reshape(pooled, (1, 24)), normal(24, 10))

    check(model, kernels=3, x=(1, 3, 7, 7))


def test_a_decomposed_layer_norm_is_one_kernel():
    def model(x):
        centred = ops.subtract(x, ops.mean(x, -1, keepdims=True))
        variance = ops.mean(ops.multiply(centred, centred), -1, keepdims=True)
        return ops.multiply(ops.divide(centred, ops.sqrt(ops.add(variance, 1e-5))), normal(100))

    check(model, kernels=1, x=(2, 9, 100))


def test_attention_with_its_transposes_is_one_kernel():
    def model(q, k, v, mask):
        q, k, v = (ops.transpose(ops.reshape(x, (1, 29, 3, 8)), (0, 2, 1, 3)) for x in (q, k, v))
        scores = ops.add(ops.multiply(ops.matmul(q, ops.transpose(k, (0, 1, 3, 2))), 0.3), mask)
        mixed = ops.transpose(ops.matmul(ops.softmax(scores), v), (0, 2, 1, 3))
        return ops.matmul(ops.reshape(mixed, (1, 29, 24)), normal(24, 24))

    check(model, kernels=2, q=(1, 29, 24), k=(1, 29, 24), v=(1, 29, 24), mask=(1, 1, 1, 29))


def test_keys_that_are_transposed_through_reshapes_and_scaled_apart_are_not_copied():
    def model(q, k, v):
        k = ops.transpose(ops.reshape(ops.transpose(k, (0, 2, 1, 3)), (6, 13, 8)), (0, 2, 1))
        k = ops.multiply(ops.reshape(k, (2, 3, 8, 13)), 0.5)
        q = ops.transpose(ops.matmul(q, normal(8, 8)), (0, 2, 1, 3))
        scores = ops.divide(ops.matmul(ops.multiply(0.5, q), k), 3.0)
        return ops.matmul(ops.softmax(scores), v)

    module = check(model, kernels=2, q=(2, 5, 3, 8), k=(2, 13, 3, 8), v=(2, 3, 13, 8))
    assert module.get_source("graph").count("= multiply(") == 2


def test_a_factor_that_keeps_a_product_finite_stays_where_it_is():
    def model(a, b):
        return ops.matmul(ops.multiply(ops.multiply(a, 1e25), 1e-25), ops.multiply(b, 1e20))

    check(model, kernels=2, a=(2, 3, 4), b=(2, 4, 5))


def test_keys_that_serve_several_heads_are_not_repeated():
    def model(q, k):
        k = broadcast_to(ops.reshape(k, (1, 2, 1, 8, 20)), (1, 2, 3, 8, 20))
        return ops.matmul(q, ops.reshape(k, (1, 6, 8, 20)))

    check(model, kernels=1, q=(1, 6, 4, 8), k=(1, 2, 8, 20))


def test_attention_of_open_length_works_in_bands():
    def model(q, k, v):
        return attention(q, k, v, causal=True)

    graph = ts.Graph()
    graph.output("y", model(*(graph.input(name, ("batch", 2, "n", 8)) for name in "qkv")))
    module = ts.compile(graph)
    assert not re.search(r"float32\[[^]]*n, n\]", module.get_source("loops"))
    for length in (0, 1, 5, 24, 29, 240, 263):
        arrays = [normal(2, 2, length, 8, seed=at) for at in range(3)]
        assert_close(module(*arrays), model(*arrays))


@pytest.mark.parametrize(
    ("image", "channels", "side", "stride", "dilation", "pads"),
    [
        ((1, 4, 33, 19), 40, 3, 1, 1, 1),
        ((2, 3, 30, 9), 27, 3, 2, 1, (0, 0, 1, 1)),
        ((1, 5, 17, 12), 16, 5, 1, 1, 0),
        ((1, 2, 31, 31), 19, 3, 1, 7, 7),
        ((2, 3, 1, 20), 24, 3, 1, 1, 1),
    ],
)
def test_an_expansion_runs_inside_its_depthwise_convolution(
    image, channels, side, stride, dilation, pads
):
    def model(x):
        wide = ops.relu(ops.conv(x, normal(channels, image[1], 1, 1), normal(channels)))
        filters = normal(channels, 1, side, side)
        options = {"strides": stride, "dilations": dilation, "pads": pads, "groups": channels}
        return ops.sigmoid(ops.conv(wide, filters, normal(channels), **options))

    check(model, kernels=1, x=image)


def test_a_chained_convolution_and_the_residual_share_a_view():
    def model(x):
        image = ops.transpose(x, (0, 3, 1, 2))
        mixed = ops.conv(image, normal(8, 8, 1, 1))
        return ops.add(ops.conv(mixed, normal(8, 1, 3, 3), pads=1, groups=8), image)

    check(model, kernels=1, x=(1, 6, 6, 8))


def test_the_projections_of_attention_are_one_product():
    def model(x):
        q, k, v = (ops.matmul(x, normal(12, 16, seed=at) / 4) for at in range(3))
        q, v = ops.add(q, normal(16)), ops.add(normal(16, seed=1), v)
        q, k, v = (ops.transpose(ops.reshape(y, (2, 9, 2, 8)), (0, 2, 1, 3)) for y in (q, k, v))
        return attention(q, k, v)

    check(model, kernels=2, x=(2, 9, 12))


def test_a_scale_that_turns_integers_into_floats_stays_before_the_product():
    graph = ts.Graph()
    pixels = graph.input("pixels", (2, 4, 4), "uint8")
    graph.output("y", (pixels / 255.0) @ (pixels * 0.5))
    assert_close(ts.compile(graph)(np.full((2, 4, 4), 255, "uint8")), np.full((2, 4, 4), 510, "f"))


def test_a_decomposed_gelu_is_recognised():
    def model(x):
        y = ops.matmul(x, normal(12, 20))
        return ops.multiply(ops.multiply(y, ops.add(erf(ops.divide(y, 2**0.5)), 1)), 0.5)

    text = check(model, kernels=1, x=(7, 12)).get_source("graph")
    assert "erf_plus_one(" in text
    assert "divide(" not in text


def test_a_large_product_of_open_length_has_loops_for_one_row():
    def model(x):
        return ops.relu(ops.add(ops.matmul(x, normal(300, 1001)), normal(1001)))

    graph = ts.Graph()
    graph.output("y", model(graph.input("x", ("batch", "n", 300))))
    module = ts.compile(graph)
    assert re.search(r"if .* == 1:\n +for .* in parallel", module.get_source("loops"))
    for sizes in ((1, 1), (2, 1), (1, 0), (3, 91)):
        x = normal(*sizes, 300)
        assert_close(module(x), model(x))


def test_equal_layers_share_a_kernel_and_two_slots_of_the_arena():
    def model(x):
        for layer in range(6):
            x = ops.tanh(ops.matmul(x, normal(16, 16, seed=layer) / 4))
        return x

    loops = check(model, kernels=6, x=(4, 16)).get_source("loops")
    assert loops.count("def ") == 2
    assert "arena: uint8[512]" in loops


def test_outputs_that_are_inputs_constants_or_each_other():
    graph = ts.Graph()
    x = graph.input("x", (3,))
    doubled = x * 2
    for name, value in {"x": x, "a": doubled, "b": doubled, "c": np.arange(2.0)}.items():
        graph.output(name, value)
    results = ts.compile(graph).run({"x": np.ones(3, np.float32)})
    assert {name: array.tolist() for name, array in results.items()} == {
        "x": [1, 1, 1],
        "a": [2, 2, 2],
        "b": [2, 2, 2],
        "c": [0, 1],
    }
