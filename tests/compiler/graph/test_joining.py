"""Concatenations whose parts are written into their places."""

import numpy as np
import pytest
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import ops


def conv(x, filters, side=1):
    weight = normal(filters, x.shape[1], side, side) / np.float32(x.shape[1] * side)
    return ops.relu(ops.conv(x, weight, pads=side // 2))


def fire(x):
    x = conv(x, 16)
    return [conv(ops.concatenate([conv(x, 20), conv(x, 33, 3)], 1), 8)]


def skip(x):
    """Parts with other readers, one twice, one that is given, and a whole that is a part."""
    a = conv(x, 16)
    b = ops.max_pool(a, 3, strides=1, pads=1)
    first = ops.concatenate([a, b, x, a], 1)
    second = ops.concatenate([a, conv(first, 16), first], 1)
    return [conv(second, 8), ops.reshape(ops.transpose(a, (0, 2, 3, 1)), (-1, 16)) * 2, first]


def rows(x):
    return [ops.concatenate([ops.exp(x), x * x, ops.softmax(x)], axis) for axis in (0, 2, 3)]


def compiled(model, shape):
    graph = ts.Graph()
    for at, y in enumerate(model(graph.input("x", shape))):
        graph.output(f"y{at}", y)
    return ts.compile(graph)


def assert_right(module, model, x):
    for found, wanted in zip(module.run({"x": x}).values(), model(x), strict=True):
        assert_close(found, wanted)


def test_no_kernel_copies_the_parts():
    module = compiled(fire, (1, 16, 14, 18))
    assert_right(module, fire, normal(1, 16, 14, 18))
    assert module.get_source("expressions").count("# Its start in a larger") == 2
    assert "concatenate" not in module.get_source("loops")


@pytest.mark.parametrize("model", [pytest.param(skip, marks=pytest.mark.slow), rows])
def test_any_part_finds_its_place(model):
    module = compiled(model, (2, 16, "height", "width"))
    assert "join(" in module.get_source("graph")
    for shape in ((2, 16, 5, 19), (2, 16, 1, 1)):
        assert_right(module, model, normal(*shape))


@pytest.mark.slow
def test_a_graph_for_the_executor_has_a_tensor_for_each_kernel(tmp_path):
    files = tmp_path / "a.so", tmp_path / "a.params", tmp_path / "a.json"
    compiled(fire, (1, 16, 14, 18)).export_library(files[0], params=files[1], graph=files[2])
    executor = ts.GraphExecutor(files[2].read_text(), ts.load_module(files[0]), 1, 0)
    executor.load_params(files[1].read_bytes())
    executor.set_input("x", x := normal(1, 16, 14, 18))
    executor.run()
    assert_close(executor.get_output(0).numpy(), fire(x)[0])
