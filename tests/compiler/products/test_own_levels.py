"""A model's own levels, which stay as narrow as their values allow."""

import numpy as np
import pytest
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import ops
from tensorsmith.compiler.ops.quantization import dequantize_weights

DEPTH, COLUMNS = 150, 128
RANDOM = np.random.default_rng(0)
SCALES = normal(COLUMNS, 5).astype("float16").astype("float32")


def levels(low, high, dtype, depth=DEPTH):
    return RANDOM.integers(low, high, (COLUMNS, depth), dtype)


# Levels, zero points, and the bits that a weight takes in whole blocks.
KINDS = {
    "signed": (levels(-8, 8, "int8"), None, 4.5),
    "zeros": (levels(0, 16, "uint8"), levels(0, 16, "uint8", 5), 4.75),
    "fractions": (levels(0, 16, "uint8"), normal(COLUMNS, 5) + 8, 5.5),
    "sextets": (levels(-32, 32, "int8"), None, 6.5),
    "bytes": (levels(-128, 128, "int8"), None, 8.5),
}


@pytest.mark.parametrize("rounds", [False, True])
def test_products_and_lookups(rounds):
    graph, wanted = ts.Graph(), []
    x, ids = graph.input("x", [3, DEPTH]), graph.input("ids", [2], "int64")
    for name, (stored, zeros, _) in KINDS.items():
        weight = dequantize_weights(graph.constant(stored), SCALES, zeros, 1, 32, rounds)
        graph.output(name, x @ ops.transpose(weight))
        graph.output(f"{name} rows", ops.gather(weight, ids))
        zeros = 0 if zeros is None else np.float32(zeros).repeat(32, 1)[:, :DEPTH]
        wanted.append((stored - np.float32(zeros)) * SCALES.repeat(32, 1)[:, :DEPTH])
    module = ts.compile(graph)
    bits = sum(size for *_, size in KINDS.values()) * 160 * COLUMNS
    assert 8 * module._image.description["weight_bytes"] < 1.03 * bits
    assert ("round_blocks" in module.get_source("graph")) == rounds

    # Rounding leaves these as they are.
    x = RANDOM.integers(-127, 128, (3, DEPTH)).astype("float32") if rounds else normal(3, DEPTH)
    x[:, ::32] = 127
    found = module(x, np.array([95, 7]))
    for weight, product, rows in zip(wanted, found[::2], found[1::2], strict=True):
        assert_close(product, np.float64(x) @ weight.T)
        np.testing.assert_array_equal(rows, weight[[95, 7]])


@pytest.mark.parametrize("rows", ["n", pytest.param(270, marks=pytest.mark.slow)])
def test_many_rows_share_the_decoding(rows):
    stored, zeros, _ = KINDS["zeros"]
    graph, planes = ts.Graph(), (SCALES[:77], zeros[:77], 1, 32)
    weight = ops.dequantize(graph.constant(stored[:77]), *planes)
    graph.output("y", graph.input("x", [rows, DEPTH]) @ ops.transpose(weight))
    module = ts.compile(graph)
    assert "decoded" in module.get_source("loops")
    for count in (0, 1, 2, 270) if rows == "n" else [rows]:
        x = normal(count, DEPTH)
        assert_close(module(x), np.float64(x) @ ops.dequantize(stored[:77], *planes).T)
