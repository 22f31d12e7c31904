"""A new weight format is one row of a table, and so is a new instruction."""

import re

import numpy as np
import pytest
from support import assert_close, normal, stand_in

import tensorsmith as ts
from tensorsmith import ops
from tensorsmith.compiler.ir.dtype import INT16, as_dtype
from tensorsmith.compiler.ops.quantization import centre
from tensorsmith.compiler.products import instructions
from tensorsmith.compiler.products.instructions import Instruction
from tensorsmith.compiler.products.weight_formats import FORMATS, Format


def encode_q8(weights):
    blocks = weights.reshape(*weights.shape[:-2], -1, 32, weights.shape[-1])
    scales = np.abs(blocks).max(-2).clip(1e-30) / 127
    return np.rint(blocks / scales[..., None, :]).astype("int8").reshape(weights.shape), scales


def decode_q8(step, levels, scales):
    return levels(step) * scales(step // 32)


def encode_q4(weights):
    blocks = weights.reshape(*weights.shape[:-2], -1, 16, weights.shape[-1])
    scales = (np.abs(blocks).max(-2).clip(1e-3) / 7).astype("float16")
    levels = np.rint(blocks / scales[..., None, :] + 8).astype("uint8").reshape(weights.shape)
    return levels[..., ::2, :] | levels[..., 1::2, :] << 4, scales


def decode_q4(step, pairs, scales):
    level = pairs(step // 2) >> (step % 2 * 4).astype("uint8") & 15
    return (level.astype("float32") - 8) * scales(step // 16)


# Each with the largest of its levels.
NEW_FORMATS = {
    "q8": (Format("q8", 32, 36, encode_q8, decode_q8), 127),
    "q4": (Format("q4", 16, 10, encode_q4, decode_q4), 7),
}


def representable(depth, columns, largest):
    """Weights that a format holds exactly: levels, times a power of two for each 32 steps."""
    random = np.random.default_rng(depth)
    levels = random.integers(-largest, largest + 1, (depth, columns))
    levels[::16] = largest
    scales = 2.0 ** random.integers(-8, -3, (-(-depth // 32), columns))
    return (levels * scales.repeat(32, 0)[:depth]).astype("float32")


def compiled(graph, name):
    return ts.compile(graph, weights=name)


@pytest.mark.parametrize("name", NEW_FORMATS)
def test_weights_stay_packed_and_are_decoded_in_registers(name, monkeypatch):
    row, largest = NEW_FORMATS[name]
    monkeypatch.setitem(FORMATS, name, row)
    weight, x, graph = representable(128, 64, largest), normal(13, 128), ts.Graph()
    graph.output("y", ops.relu(graph.input("x", x.shape) @ weight))
    module = compiled(graph, name)
    assert_close(module(x), np.maximum(x.astype("float64") @ weight, 0))
    kernel, _ = module.get_source("loops").split("def main")
    planes = re.findall(r"weight\w*: (\w+)\[(.*?)\]", kernel)
    sizes = (as_dtype(dtype).size * np.int64(shape.split(",")).prod() for dtype, shape in planes)
    assert sum(sizes) == weight.size // row.block * row.bytes
    assert all("@ local" in line for line in re.findall(r".*allocate\(\)", kernel))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["q8", "q4"])
def test_a_new_format_serves_every_direct_product(name, monkeypatch):
    row, largest = NEW_FORMATS[name]
    monkeypatch.setitem(FORMATS, name, row)
    matrix, ragged = representable(512, 2100, largest), representable(45, 37, largest)
    filters = np.stack([ragged, -ragged, 2 * ragged]).T

    def model(tokens, line):
        return tokens @ matrix, ops.conv(line, filters, pads=1, strides=2)

    graph = ts.Graph()
    for at, y in enumerate(model(graph.input("a", ("n", 512)), graph.input("b", (2, 45, "m")))):
        graph.output(f"y{at}", y)
    module = compiled(graph, name)
    for count in (1, 17):
        inputs = normal(count, 512), normal(2, 45, count)
        for found, wanted in zip(module(*inputs), model(*inputs), strict=True):
            assert_close(found, wanted)


VPDPWSSD = Instruction(
    "vpdpwssd",
    INT16,
    INT16,
    run=2,
    speed=2,
    needs=("", "avxvnni", "avx512vnni"),
    statement='__asm__(VEX "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(X(0)), "v"(W(0)));',
)
# Any x86 processor runs the statement of this one, and not the loop that stands in for it.
TWO_PAIRS = Instruction(
    "two_pairs",
    INT16,
    INT16,
    run=2,
    speed=1.6,
    needs=("sse2", "avx2"),
    statement="for (int n = 0; n < 2; ++n) sums += (Sums)X86(Ints, pmaddwd, (Halves)X(n), W(n));",
    vectors=2,
    spare=1,
)


@pytest.mark.parametrize(("row", "cpu"), [(VPDPWSSD, "x86-64-v3-vnni"), (TWO_PAIRS, "x86-64-v3")])
def test_a_new_instruction_is_chosen_and_exact(row, cpu, monkeypatch):
    monkeypatch.setattr(instructions, "INSTRUCTIONS", [*instructions.INSTRUCTIONS, row])
    random, graph = np.random.default_rng(0), ts.Graph()
    x, weight = random.integers(0, 256, (9, 59), "uint8"), random.integers(-255, 256, (59, 21))
    graph.output("y", centre(graph.input("x", x.shape, "uint8"), None) @ weight.astype("int32"))
    module = ts.compile(graph, stand_in(cpu))
    assert f"ts_{row.name}_x8(" in module.get_source("loops")
    np.testing.assert_array_equal(module(x), x @ weight)
    assert row.name in ts.compile(graph, ts.Target("x86_64-linux-gnu", cpu=cpu)).get_source()
    assert row not in instructions.dots_of(ts.Target("aarch64-linux-gnu").processor)
