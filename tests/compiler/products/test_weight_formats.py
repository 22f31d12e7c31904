"""`weights=`, and the weights that a model stores narrow."""

import numpy as np
import pytest
from compiler.codegen.foreign import run_elsewhere, run_with_gcc
from support import assert_close, normal, stand_in

import tensorsmith as ts
from tensorsmith import ops

# Bits for each weight, and the error of a product over its size.
FORMATS = {
    "f16": (16, 3e-4),
    "bf16": (16, 2e-3),
    "q8": (8.5, 9e-3),
    "q6": (6.5, 0.026),
    "q4": (4.5, 0.085),
}
WEIGHT, X = normal(160, 192), normal(7, 160)


def product(weight=WEIGHT, rows=7, made=lambda graph, weight: weight):
    graph = ts.Graph()
    graph.output("y", graph.input("x", [rows, 160]) @ made(graph, weight))
    return graph


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def bits(module, count=WEIGHT.size):
    return 8 * module._image.description["weight_bytes"] / count


@pytest.mark.parametrize("name", FORMATS)
def test_size_and_error(name):
    module, (size, most) = ts.compile(product(), weights=name), FORMATS[name]
    assert size <= bits(module) < size + 0.2
    assert error(module(X), X @ WEIGHT) < most


@pytest.mark.slow
@pytest.mark.parametrize("name", ["q8", "q6", "q4"])
@pytest.mark.parametrize(
    "where", ["x86-64", "x86-64-v3", "x86-64-v4-vnni", "armv8-a", "armv8-a-dotprod", "gcc"]
)
def test_every_processor(name, where, tmp_path):
    """With sizes that fill neither a block nor a panel, and levels that are all at one end."""
    weight, x, graph = normal(100, 77), normal(3, 100), ts.Graph()
    weight[:, 0], x[0] = 1, 1
    graph.output("y", graph.input("x", x.shape) @ weight)
    if where == "gcc":
        (y,) = run_with_gcc(ts.compile(graph, weights=name), [x], tmp_path)
    elif where.startswith("arm"):
        module = ts.compile(
            graph, target := ts.Target("aarch64-linux-gnu", cpu=where), weights=name
        )
        assert ("sdot" in module.get_source()) == where.endswith("dotprod")
        (y,) = run_elsewhere(module, target, [x], tmp_path)
    else:
        y = ts.compile(graph, stand_in(where), weights=name)(x)
    assert error(y, x @ weight) < FORMATS[name][1]
    assert y[0, 0] == pytest.approx(100, rel=0.03)


@pytest.mark.parametrize("name", ["q8", "q4"])
def test_a_row_depends_on_no_other_and_may_have_any_size(name):
    weight = WEIGHT * np.float32(10.0) ** np.linspace(-8, 4, 192, dtype="float32")
    weight[:, 5] = 0
    module, x = ts.compile(product(weight, "n"), weights=name), X.copy()
    x[1, 3], x[2], x[3], x[4] = np.nan, 0, x[3] * 1e20, x[4] * 1e-20
    y = module(x)
    np.testing.assert_array_equal(y, np.concatenate([module(row[None]) for row in x]))
    assert np.isnan(y[1]).all() and not y[2].any() and not y[2:, 5].any()
    sizes = np.linalg.norm(np.float64(x[3:]), axis=1)[:, None] * (np.abs(weight).mean(0) + 1e-30)
    assert (np.abs(y[3:] - np.float64(x[3:]) @ weight) / sizes).max() < 7 * FORMATS[name][1]


def test_q4_keeps_the_small_weights_of_large_activations():
    factors = np.where(np.arange(160) % 16, 1, 40).astype("float32")
    module = ts.compile(product(WEIGHT / factors[:, None]), weights="q4")
    assert error(module(X * factors), X @ WEIGHT) < 0.09


@pytest.mark.parametrize(("name", "value"), [("f16", 7e4), ("q8", np.inf), ("q4", np.nan)])
def test_what_a_format_cannot_hold_is_refused(name, value):
    weight = WEIGHT.copy()
    weight[3, 3] = value
    with pytest.raises(ts.Error, match=f"{name} cannot hold {value:g}"):
        ts.compile(product(weight), weights=name)
    with pytest.raises(ts.Error, match="cannot be stored as 'q5'"):
        ts.compile(product(), weights="q5")


LEVELS = np.random.default_rng(0).integers(0, 256, WEIGHT.shape, "uint8")
NARROW = {
    "half": (WEIGHT.T.astype("float16"), lambda x: ops.transpose(ops.cast(x, "float32")), 16),
    "tensor": (LEVELS.view("int8"), lambda x: ops.dequantize(x, np.array(0.5, "float32")), 8.3),
    "column": (LEVELS, lambda x: ops.dequantize(x, WEIGHT[0], LEVELS[0]), 8.3),
    "block": (LEVELS, lambda x: ops.dequantize(x, WEIGHT[:5], LEVELS[:5], 0, 32), 9.3),
    "step": (LEVELS, lambda x: ops.dequantize(x, X[0], None, 0), 32),
}


@pytest.mark.parametrize("kind", NARROW)
def test_narrow_weights_stay_narrow(kind):
    stored, widen, size = NARROW[kind]
    module = ts.compile(product(stored, made=lambda graph, x: widen(graph.constant(x))))
    assert bits(module) <= size
    assert_close(module(X), np.float64(X) @ widen(stored))


def test_narrow_weights_are_widened_on_request():
    stored, widen, _ = NARROW["half"]
    graph = product(stored, made=lambda graph, x: widen(graph.constant(x)))
    assert bits(ts.compile(graph, weights="f32")) == 32


@pytest.mark.parametrize("name", [None, "q4"])
def test_a_convolution_stays_narrow(name):
    weight, x, graph = normal(64, 32, 3, 3).astype("float16"), normal(1, 32, 6, 6), ts.Graph()
    wide = ops.cast(graph.constant(weight), "float32")
    graph.output("y", ops.conv(graph.input("x", x.shape), wide, pads=1))
    module, (size, most) = ts.compile(graph, weights=name), FORMATS.get(name, (16, 1e-6))
    assert bits(module, weight.size) == size
    assert error(module(x), ops.conv(x, np.float32(weight), pads=1)) < most


@pytest.mark.parametrize(("name", "tied"), [(None, True), ("q4", True), ("q8", False)])
def test_an_embedding_is_stored_once(name, tied):
    table, graph = WEIGHT.T.copy(), ts.Graph()
    rows = ops.gather(table, graph.input("ids", [3], "int64"))
    graph.output("y", rows @ WEIGHT if tied else rows)
    module, (size, most) = ts.compile(graph, weights=name), FORMATS.get(name, (32, 1e-6))
    assert bits(module) < size + 0.3
    ids = np.array([5, -1, 191])
    assert error(module(ids), table[ids] @ WEIGHT if tied else table[ids]) < 1.3 * most
    with pytest.raises(IndexError, match="192"):
        module(ids + 1)


@pytest.mark.parametrize(("rows", "name"), [(192, "q8"), (30_000, "q6")])
def test_tables_get_finer_formats(rows, name):
    table, graph = normal(rows, 160), ts.Graph()
    graph.output("y", ops.gather(table, graph.input("ids", [9], "int64")))
    module, (size, most) = ts.compile(graph, weights="q4"), FORMATS[name]
    assert size <= bits(module, table.size) < size + 0.3
    assert error(module(np.arange(9)), table[:9]) < most
