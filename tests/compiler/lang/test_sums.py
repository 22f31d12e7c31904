"""A sum's error does not grow with its length. Flat data is the hard case: it errs one way."""

import numpy as np
import pytest
from emulation.backends import EMULATED, HARDWARE, on
from ml_dtypes import bfloat16
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import ops, te
from tensorsmith.compiler.ops import fourier, normalization

LEVELS = [0.725, 0.1, 1 / 3, 255.7]


def assert_mean(found, level):
    np.testing.assert_allclose(found, np.float32(level), rtol=1e-5)


def test_every_axis_and_layout():
    graph = ts.Graph()
    x = graph.input("x", (1, 3, "height", "width"))
    last = ops.conv(x, np.eye(3, dtype="float32").reshape(3, 3, 1, 1))
    for name, value in {"first": x, "last": last}.items():
        for axes in (None, 2, 3, (2, 3), (1, 2)):
            graph.output(f"{name} {axes}", ops.mean(value, axes))
    module = ts.compile(graph)
    for level, size in zip(LEVELS, [(2160, 3840), (10**6, 1), (1, 10**6), (333, 777)], strict=True):
        for found in module(np.full((1, 3, *size), level, "float32")):
            assert_mean(found, level)


def test_instance_normalisation_after_a_convolution():
    x, graph = normal(1, 4, 1080, 1920) * np.float32(0.01) + np.float32(0.725), ts.Graph()
    last = ops.conv(graph.input("x", x.shape), np.eye(4, dtype="float32").reshape(4, 4, 1, 1))
    graph.output("y", normalization.group_norm(last))
    centred = x - x.mean((2, 3), np.float64, keepdims=True)
    expected = centred / np.sqrt(centred.var((2, 3), keepdims=True) + 1e-5)
    assert_close(ts.compile(graph)(x), expected)


@pytest.mark.parametrize("depth", [384, 385, 4096, 100_003])
def test_deep_products(depth):
    graph, ones = ts.Graph(), np.ones((depth, 19), "float32")
    x = graph.input("x", (7, depth))
    graph.output("packed", x @ ones)
    graph.output("given", x @ graph.input("ones", ones.shape))
    graph.output("conv", ops.conv(ops.reshape(x, (1, 7, depth)), np.ones((2, 7, depth), "f")) / 7)
    module = ts.compile(graph)
    for level in LEVELS:
        x = np.full((7, depth), level, "float32")
        for found in (*module(x, ones), ops.matmul(x, ones), ops.sum(x.T.copy(), 0)):
            assert_mean(found / np.float64(depth), level)


def test_a_transform_of_prime_length():
    graph, length = ts.Graph(), 5003
    graph.output("y", fourier.dft(graph.input("x", (1, length, 1)), axis=1))
    assert_mean(ts.compile(graph)(np.full((1, length, 1), 0.1, "float32"))[0, 0, 0] / length, 0.1)


def plain(s, total):
    pass


def reduction_outside(s, total):
    s[total].reorder(*total.op.reduce_axis, *total.op.axis)
    s[total].vectorize(total.op.axis[0])


def cached(s, total):
    s[s.cache_write(total, "local")].compute_at(s[total], total.op.axis[0])


def factored(s, total):
    s.rfactor(total, s[total].split(total.op.reduce_axis[0], 4)[1])


def column_sums(dtype, reducer=te.sum):
    n = te.var("n")
    x, k = te.placeholder((n, 3), dtype), te.reduce_axis((0, n))
    return x, te.compute((3,), lambda j: reducer(x[k, j], axis=k))


def assert_column_sums(function, dtype, length):
    if dtype == "float32":
        x = np.full((length, 3), [0.725, 0.1, 0.1], dtype)
        x[length // 2, 2] = np.inf
        assert_mean(function(x) / np.float64(length), [0.725, 0.1, np.inf])
    else:
        # Some partial sums of the last column are beyond float16.
        x = np.ones((4096, 3), dtype)
        x[:, 2] = np.tile([512, -512], 2048)
        assert function(x).tolist() == [4096, 4096, 0]


@pytest.mark.parametrize("schedule", [plain, reduction_outside, cached, factored])
@pytest.mark.parametrize("dtype", ["float32", "float16", bfloat16])
def test_any_schedule(dtype, schedule):
    x, total = column_sums(dtype)
    schedule(s := te.create_schedule(total.op), total)
    assert_column_sums(ts.build(s, [x, total]), dtype, 2_000_000)


def test_a_sum_of_the_users_own():
    x, total = column_sums("float16", te.comm_reducer(lambda a, b: a + b, lambda dtype: 0))
    assert_column_sums(ts.build(te.auto_schedule(total.op), [x, total]), "float16", 0)


def one_thread_each(s, total):
    s[total].bind(total.op.axis[0], te.thread_axis("threadIdx.x"))


def across_threads(s, total):
    s[total].bind(total.op.axis[0], te.thread_axis("blockIdx.x"))
    s[total].bind(total.op.reduce_axis[0], te.thread_axis("threadIdx.x"))


@on("opencl", *EMULATED, *HARDWARE)
@pytest.mark.parametrize("schedule", [None, one_thread_each, across_threads])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_on_a_gpu(gpu_backend, dtype, schedule):
    x, total = column_sums(dtype)
    s = te.create_schedule(total.op) if schedule else te.auto_schedule(total.op, gpu_backend.target)
    if schedule:
        schedule(s, total)
    assert_column_sums(ts.build(s, [x, total], gpu_backend.target), dtype, 500_000)
