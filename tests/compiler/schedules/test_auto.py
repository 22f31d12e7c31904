"""Default schedules give NumPy's results, and make the loops that are known to be fast."""

import re

import numpy as np
import pytest
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import ops, te
from tensorsmith.compiler.ir.expr import Const
from tensorsmith.compiler.ir.stmt import Allocate, For
from tensorsmith.compiler.ir.traverse import walk_stmt

AVX2 = ts.Target("x86_64-linux-gnu", cpu="x86-64-v3")


def scheduled(function, *shapes, target="cpu"):
    inputs = [te.placeholder(shape) for shape in shapes]
    result = function(*inputs)
    return te.auto_schedule(result.op, target), [*inputs, result]


def statements(kind, function, *shapes):
    body = ts.lower(*scheduled(function, *shapes, target=AVX2)).body
    return [stmt for stmt in walk_stmt(body) if isinstance(stmt, kind)]


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def attention(q, k, v):
    return ops.matmul(ops.softmax(ops.matmul(q, ops.transpose(k, (0, 2, 1)))), v)


def numpy_attention(q, k, v):
    return softmax(q @ k.transpose(0, 2, 1), -1) @ v


CASES = {
    "matmul with tails": (ops.matmul, np.matmul, [(37, 29), (29, 43)]),
    "matmul in blocks": (ops.matmul, np.matmul, [(530, 70), (70, 201)]),
    "batched matmul": (ops.matmul, np.matmul, [(2, 3, 14, 9), (3, 9, 17)]),
    "transposed operand": (
        lambda a, b: ops.matmul(a, ops.transpose(b)),
        lambda a, b: a @ b.T,
        [(20, 33), (19, 33)],
    ),
    "transposed result": (
        lambda a, b: ops.transpose(ops.matmul(a, b)),
        lambda a, b: (a @ b).T,
        [(20, 7), (7, 19)],
    ),
    "vector times matrix": (ops.matmul, np.matmul, [(70,), (70, 37)]),
    "matrix times vector": (ops.matmul, np.matmul, [(37, 70), (70,)]),
    "dot product": (ops.matmul, np.matmul, [(1000,), (1000,)]),
    "empty reduction": (ops.matmul, np.matmul, [(5, 0), (0, 7)]),
    "sum of rows": (lambda x: ops.sum(x, 1), lambda x: x.sum(1), [(300, 131)]),
    "sum of columns": (lambda x: ops.sum(x, 0), lambda x: x.sum(0), [(300, 131)]),
    "largest of all": (ops.max, np.max, [(9, 77)]),
    "softmax of rows": (ops.softmax, lambda x: softmax(x, -1), [(3, 50, 131)]),
    "softmax of columns": (lambda x: ops.softmax(x, 1), lambda x: softmax(x, 1), [(3, 50, 45)]),
    "softmax of one row": (ops.softmax, lambda x: softmax(x, -1), [(1000,)]),
    "attention": (attention, numpy_attention, [(2, 31, 8), (2, 45, 8), (2, 45, 20)]),
    "broadcast": (ops.add, np.add, [(7, 1, 2100), (5, 1)]),
}


@pytest.mark.parametrize("name", CASES)
def test_results(name):
    function, reference, shapes = CASES[name]
    arrays = [normal(*shape, seed=at) for at, shape in enumerate(shapes)]
    assert_close(ts.build(*scheduled(function, *shapes))(*arrays), reference(*arrays))


def test_open_sizes():
    m, k, n = (te.var(name) for name in "mkn")
    module = ts.build(*scheduled(lambda a, b: ops.softmax(ops.matmul(a, b)), (m, k), (k, n)))
    for rows, depth, columns in [(1, 1, 1), (0, 3, 4), (5, 0, 4), (23, 9, 50), (130, 40, 97)]:
        a, b = normal(rows, depth), normal(depth, columns, seed=1)
        assert_close(module(a, b), softmax(a @ b, -1))


@pytest.mark.parametrize("sizes", [(1024, 1024, 1024), (1000, 999, 1001), (128, 384, 1536)])
def test_every_register_tile_has_a_constant_size(sizes):
    m, k, n = sizes
    loops = statements(For, ops.matmul, (m, k), (k, n))
    in_tiles = [loop for loop in loops if loop.kind == "unrolled" or loop.var.name.endswith(".c")]
    assert in_tiles
    assert all(isinstance(loop.extent, Const) for loop in in_tiles)


def test_attention_never_stores_all_its_scores():
    shapes = [(4, 640, 32)] * 3
    sizes = sorted(a.buffer.elements for a in statements(Allocate, attention, *shapes))
    assert sizes[-2:] == [4 * 640 * 32] * 2  # the keys and the values, packed
    assert sizes[-3] <= 640 * 32


@pytest.mark.parametrize(("length", "tasks"), [(768, "512"), (128, "128")])
def test_softmax_passes_over_memory_once_and_takes_short_rows_in_groups(length, tasks):
    loops = statements(For, ops.softmax, (512, length))
    assert [str(loop.extent) for loop in loops if loop.kind == "parallel"] == [tasks]


def test_an_open_number_of_short_rows():
    module = ts.build(*scheduled(ops.softmax, (te.var("rows"), 37)))
    for rows in (0, 1, 3, 4, 5, 402):
        x = normal(rows, 37)
        assert_close(module(x), softmax(x, -1))


@pytest.mark.parametrize(
    ("target", "vector"),
    [
        (AVX2, "f32x8"),
        (ts.Target("x86_64-linux-gnu", cpu="x86-64-v4"), "f32x16"),
        ("aarch64-linux-gnu", "f32x4"),
    ],
)
def test_one_schedule_serves_every_vector_width(target, vector):
    module = ts.build(*scheduled(ops.matmul, (24, 64), (64, 64), target=target), target=target)
    assert set(re.findall(r"f32x\d+", module.get_source())) == {vector}


@pytest.mark.parametrize(
    "term",
    [
        lambda q, k, by_step, by_key: q * k * 0.125,
        lambda q, k, by_step, by_key: q * by_step * k,
        lambda q, k, by_step, by_key: (q - by_step) * (k * by_key),
    ],
)
def test_a_factor_may_be_an_expression(term):
    def scores(q, k, by_step, by_key):
        d = te.reduce_axis(40)
        return te.compute(
            (30, 43), lambda i, j: te.sum(term(q[i, d], k[j, d], by_step[d], by_key[j]), d)
        )

    shapes = (30, 40), (43, 40), (40,), (43,)
    tiles = [a.buffer.shape for a in statements(Allocate, scores, *shapes)]
    assert (6, 16) in tiles
    q, k, by_step, by_key = arrays = [normal(*shape, seed=at) for at, shape in enumerate(shapes)]
    expected = term(q[:, None].astype("float64"), k, by_step, by_key[:, None]).sum(-1)
    assert_close(ts.build(*scheduled(scores, *shapes))(*arrays), expected)
