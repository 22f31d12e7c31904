"""The same default schedules serve NEON and AVX-512: right results, and sums kept in registers."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from compiler.codegen.foreign import run_elsewhere
from support import assert_close, normal, stand_in

import tensorsmith as ts
from tensorsmith import ops
from tensorsmith.common.target import PROCESSORS
from tensorsmith.compiler.codegen.toolchain import Toolchain
from tensorsmith.compiler.ops.activations import gelu
from tensorsmith.compiler.ops.quantization import dequantize

pytestmark = pytest.mark.slow
NEON = ts.Target("aarch64-linux-gnu")
AVX512 = ts.Target("x86_64-linux-gnu", cpu="x86-64-v4")


def attention(q, k, v):
    return ops.matmul(ops.softmax(ops.matmul(q, ops.transpose(k, (0, 2, 1))) * 0.125), v)


def convolution(*shape, **window):
    """It reads and writes channels last, as it would between other layers."""

    def layer(x):
        y = ops.conv(ops.transpose(x, (0, 3, 1, 2)), normal(*shape), normal(shape[0]), **window)
        return ops.transpose(ops.relu(y), (0, 2, 3, 1))

    return layer


# Each has whole tiles on every processor, and tails of rows and of columns.
LAYERS = {
    "packed_matmul": (lambda x: ops.matmul(x, normal(40, 150)), [(25, 40)]),
    "gelu": (lambda x: gelu(ops.matmul(x, normal(40, 150))), [(25, 40)]),
    "matmul": (ops.matmul, [(31, 40), (40, 139)]),
    "packed_conv": (convolution(80, 20, 3, 3, strides=2, pads=1), [(1, 13, 13, 20)]),
    "winograd_conv": (convolution(80, 64, 3, 3, pads=1), [(1, 19, 19, 64)]),
    "depthwise_conv": (convolution(40, 1, 3, 3, pads=1, groups=40), [(1, 9, 15, 40)]),
    "softmax": (attention, [(2, 31, 32), (2, 70, 32), (2, 70, 64)]),
}


@cache
def layers():
    """A graph of all the layers, its inputs, and the results of the operators' definitions."""
    graph, inputs, expected = ts.Graph(), [], []
    for name, (function, shapes) in LAYERS.items():
        arrays = [normal(*shape, seed=at) for at, shape in enumerate(shapes)]
        values = [graph.input(f"{name}{at}", shape) for at, shape in enumerate(shapes)]
        graph.output(name, function(*values))
        inputs += arrays
        expected.append(function(*arrays))
    return graph, inputs, expected


@cache
def compiled(target):
    return ts.compile(layers()[0], target)


def test_neon_gives_the_right_results(tmp_path):
    _, inputs, expected = layers()
    for found, wanted in zip(
        run_elsewhere(compiled(NEON), NEON, inputs, tmp_path), expected, strict=True
    ):
        assert_close(found, wanted)


def test_sixteen_lanes_give_the_right_results():
    graph, inputs, expected = layers()
    module = ts.compile(graph, stand_in("x86-64-v4"))
    assert "f32x16" in module.get_source()
    for found, wanted in zip(module(*inputs), expected, strict=True):
        assert_close(found, wanted)


def inner_loops(module, target, folder):
    """The function and the text of each innermost loop. Clang's comments mark loops and spills."""
    processor = replace(target.processor, flags=(*target.processor.flags, "-S"))
    assembly = Toolchain(target, folder).kernel_object(module.get_source(), processor).read_text()
    for function, text in re.findall(r"^(\w+):.*?\n(.*?)^\.Lfunc_end", assembly, re.M | re.S):
        loops, innermost = defaultdict(str), []
        for block in re.split(r"^(?=\.LBB|(?:#|//) %bb)", text, flags=re.M):
            if "This Inner Loop Header" in block:
                innermost.append(re.match(r"\.L(\w+)", block)[1])
                loops[innermost[-1]] += block
            elif header := re.search(r"in Loop: Header=(\w+)", block):
                loops[header[1]] += block
        yield from ((function, loops[header]) for header in innermost)


def spills(loop):
    return re.findall(r".*(?:16|32|64)-byte (?:Folded )?(?:Spill|Reload)", loop)


@pytest.mark.parametrize(
    ("target", "product"), [(NEON, r"fmla\sv\d+\.4s"), (AVX512, r"vfmadd\w+ps.*zmm")], ids=str
)
def test_no_sum_of_products_spills_a_vector(target, product, tmp_path):
    widest = defaultdict(int)
    for function, loop in inner_loops(compiled(target), target, tmp_path):
        count = len(re.findall(product, loop))
        # Loops that also add are no register tiles. Winograd's transforms are among them, whose 36
        # points cannot all be in registers.
        if count and not re.search(r"fadd|fsub|vaddps|vsubps", loop):
            assert spills(loop) == [], function
            widest[function] = max(widest[function], count)
    for name in LAYERS:
        assert max(n for function, n in widest.items() if name in function) >= 15, name


@pytest.mark.parametrize(
    ("cpu", "weight", "instruction"),
    [
        ("armv8-a-dotprod", 127, r"sdot\sv\d+\.4s"),
        ("armv8-a-i8mm", 127, r"smmla\sv\d+\.4s"),
        ("x86-64-v3-vnni", 127, r"\{vex\}\s+vpdpbusd.*ymm"),
        ("x86-64-v4-vnni", 127, r"vpdpbusd.*zmm"),
        *(
            (cpu, weight, f"{instruction}.*{register}")
            for cpu, register in (("x86-64-v3", "ymm"), ("x86-64-v4", "zmm"))
            for weight, instruction in ((32, "vpmaddubsw"), (64, "vpmaddubsw"), (127, "vpmaddwd"))
        ),
    ],
)
def test_integer_products_use_the_instruction_and_do_not_spill(cpu, weight, instruction, tmp_path):
    target = ts.Target(f"{PROCESSORS[cpu].architecture}-linux-gnu", cpu=cpu)
    graph, one = ts.Graph(), np.ones((), np.float32)
    x = dequantize(graph.input("x", (60, 256), "uint8"), one)
    graph.output("y", x @ dequantize(graph.constant(np.full((256, 128), weight, np.int8)), one))
    assert_dominates(instruction, ts.compile(graph, target), target, tmp_path)


@pytest.mark.parametrize(
    ("cpu", "precision", "rows", "instruction"),
    [
        ("x86-64-v4-bf16", "bf16", 60, r"vdpbf16ps.*zmm"),
        ("armv8-a-i8mm", "bf16", 60, r"bfmmla\sv\d+\.4s"),
        ("armv8-a-i8mm", "bf16", 2, r"bfdot\sv\d+\.4s"),
        ("armv8-a-fp16", "f16", 60, r"fmlal\sv\d+\.4s"),
    ],
)
def test_narrow_floats_use_the_instruction(cpu, precision, rows, instruction, tmp_path):
    target, graph = ts.Target(f"{PROCESSORS[cpu].architecture}-linux-gnu", cpu=cpu), ts.Graph()
    graph.output("y", graph.input("x", (rows, 256)) @ normal(256, 320))
    assert_dominates(instruction, ts.compile(graph, target, precision=precision), target, tmp_path)


def assert_dominates(instruction, module, target, folder):
    loops = [loop for _, loop in inner_loops(module, target, folder)]
    hottest = max(loops, key=lambda loop: len(re.findall(instruction, loop)))
    count, lines = len(re.findall(instruction, hottest)), re.findall(r"^\t[a-z{]", hottest, re.M)
    assert count >= 12
    assert len(lines) <= 5 * count
    assert spills(hottest) == []
