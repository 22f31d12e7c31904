"""What each primitive does to the loops, and that the results stay right."""

import numpy as np
import pytest
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.compiler.ir.expr import Const
from tensorsmith.compiler.ir.stmt import Allocate, For, Prefetch
from tensorsmith.compiler.ir.traverse import walk_stmt


def matmul(m, n, depth):
    A, B = te.placeholder((m, depth), name="A"), te.placeholder((depth, n), name="B")
    k = te.reduce_axis(depth)
    return A, B, te.compute((m, n), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")


def check_matmul(function, *sizes):
    run = ts.build(function)["main"]
    for m, n, depth in sizes:
        a, b, c = normal(m, depth), normal(depth, n), np.full((m, n), np.nan, "float32")
        run(a, b, c)
        assert_close(c, a @ b)


def statements(function, kind):
    return [stmt for stmt in walk_stmt(function.body) if isinstance(stmt, kind)]


def test_a_producer_split_by_another_factor_stays_inside_its_tensor():
    A = te.placeholder((48,), name="A")
    C = te.compute((48,), lambda i: A[i], name="C")
    D = te.compute((48,), lambda i: C[i], name="D")
    s = te.create_schedule(D.op)
    s[C].split(C.op.axis[0], factor=10)
    s[C].compute_at(s[D], s[D].split(D.op.axis[0], factor=32)[0])
    a, d = np.arange(48, dtype="float32"), np.full(64, -1, "float32")
    ts.build(s, [A, D], debug=True)["main"](a, d[:48])
    assert d.tolist() == [*range(48), *[-1] * 16]


def test_from_blocks_of_four_channels_to_blocks_of_two():
    X = te.placeholder((2, 5, 2, 2, 4), name="X")
    plain = te.compute((2, 20, 2, 2), lambda n, c, h, w: X[n, c // 4, h, w, c % 4])
    Y = te.compute((2, 10, 2, 2, 2), lambda n, c, h, w, b: plain[n, c * 2 + b, h, w])
    fused = te.create_schedule(Y.op)
    outer, inner = fused[Y].split(fused[Y].fuse(*Y.op.axis), factor=6)
    fused[plain].compute_at(fused[Y], outer)
    fused[Y].vectorize(inner)
    module = ts.build([ts.lower(fused, [X, Y], "a"), ts.lower(te.auto_schedule(Y), [X, Y], "b")])
    x = np.arange(160, dtype="float32").reshape(X.shape)
    for name in "ab":
        y = np.empty(Y.shape, "float32")
        module[name](x, y)
        for c in range(20):
            np.testing.assert_array_equal(y[:, c // 2, ..., c % 2], x[:, c // 4, ..., c % 4])


def test_padded_register_tiles_have_constant_extents_for_open_sizes():
    A, B, C = matmul(*map(te.var, "mnk"))
    s = te.create_schedule(C.op)
    total = s.cache_write(C, "local")
    panel = s.cache_read(B, "global", [total])
    panel, total = (s.pad(t, t.op.axis[1], 8) for t in (panel, total))
    rows, row = s[C].split(C.op.axis[0], factor=3)
    columns, column = s[C].split(C.op.axis[1], factor=8, peel=False)
    s[C].reorder(columns, rows, row, column)
    s[C].unroll(row)
    s[panel].compute_at(s[C], columns)
    s[total].compute_at(s[C], rows)
    s[total].reorder(*s[total].op.reduce_axis, *s[total].op.axis)
    s[total].unroll(s[total].op.axis[0])
    s[total].vectorize(s[total].op.axis[1])
    function = ts.lower(s, [A, B, C])
    marked = [loop for loop in statements(function, For) if loop.kind != "serial"]
    assert all(isinstance(loop.extent, Const) for loop in marked)
    tiles = [a.buffer.shape for a in statements(function, Allocate) if a.buffer.scope == "local"]
    assert sorted(set(tiles)) == [(1, 8), (2, 8), (3, 8)]
    check_matmul(function, (7, 21, 5), (2, 8, 0), (0, 3, 3), (6, 1, 9))


def test_storage_and_prefetches():
    A, B, C = matmul(8, 32, 20)
    s = te.create_schedule(C.op)
    cache = s.cache_read(B, "global", [C])
    s[cache].set_scope("shared")
    s[cache].storage_align(cache.op.axis[0], 16, 3)
    s[C].prefetch(A, C.op.axis[0], 2)
    function = ts.lower(s, [A, B, C])
    assert "float32[20, 35] @ shared" in str(function)
    assert "prefetch(A[i + 2, line * 16])" in str(function)
    assert "__builtin_prefetch" in ts.build(function).get_source()
    check_matmul(function, (8, 32, 20))


def test_steps_that_read_the_same_lines_share_their_prefetches():
    A = te.placeholder((6, 128), name="A")
    k = te.reduce_axis(128)
    B = te.compute((24,), lambda i: te.sum(A[i // 4, k], axis=k), name="B")
    s = te.create_schedule(B.op)
    s[B].prefetch(A, B.op.axis[0], 4)
    function = ts.lower(s, [A, B])
    # Four steps read one row of eight lines, so each fetches two of the next row's.
    (burst,) = (loop for loop in statements(function, For) if isinstance(loop.body, Prefetch))
    assert str(burst.extent) == "2"
    assert "prefetch(A[i // 4 + 1, i % 4 * 32 + line * 16])" in str(function), str(function)
    a, b = normal(6, 128), np.empty(24, "float32")
    ts.build(function)["main"](a, b)
    assert_close(b, a.sum(1).repeat(4))


@pytest.mark.parametrize(("width", "prefetches"), [(16, 2), (256, 4)])
def test_an_open_loop_prefetches_more_where_its_steps_read_more(width, prefetches):
    rows, k = te.var("rows"), te.reduce_axis(32)
    A, W = te.placeholder((rows, 32), name="A"), te.placeholder((3, 32, width), name="W")
    B = te.compute((3, rows, width), lambda p, i, j: te.sum(A[i, k] * W[p, k, j], axis=k))
    s = te.create_schedule(B.op)
    panel, row, column = B.op.axis
    s[B].reorder(panel, row, k, column)
    s[B].vectorize(column)
    s[B].prefetch(W, panel, 1)
    module = ts.build(s, [A, W, B])
    assert module.get_source().count("__builtin_prefetch") == prefetches
    a, w, b = normal(5, 32), normal(3, 32, width), np.empty((3, 5, width), "float32")
    module["main"](a, w, b)
    assert_close(b, a @ w)


def test_a_gpu_schedule_runs_on_the_cpu():
    A, B, C = matmul(te.var("m"), 20, 12)
    s = te.create_schedule(C.op)
    shared = s.cache_read(A, "shared", [C])
    block, thread = s[C].split(C.op.axis[0], factor=4)
    s[C].bind(block, te.thread_axis("blockIdx.x"))
    s[C].bind(thread, te.thread_axis((0, 4), "threadIdx.x"))
    s[C].bind(C.op.reduce_axis[0], te.thread_axis("threadIdx.y"))
    s[shared].compute_at(s[C], block)
    s[shared].bind(shared.op.axis[0], te.thread_axis("threadIdx.x"))
    function = ts.lower(s, [A, B, C])
    bound = [(loop.thread, loop.kind) for loop in statements(function, For) if loop.thread]
    # After the reduction, a tree of four steps joins the twelve threads.
    threads = [(f"threadIdx.{d}", "serial") for d in "xxy" + "y" * 4]
    assert bound == [("blockIdx.x", "parallel"), *threads]
    check_matmul(function, (9, 20, 12), (0, 20, 12))


TILE = te.Intrinsic(
    "tile",
    """
static void tile(const float* a, int64_t a_row, const float* b, int64_t b_row,
                 float* c, int64_t c_row) {
  for (int i = 0; i < 2; ++i)
    for (int k = 0; k < 3; ++k)
      for (int j = 0; j < 4; ++j)
        c[i * c_row + j] = __builtin_fmaf(a[i * a_row + k], b[k * b_row + j], c[i * c_row + j]);
}""",
)


def tiled(C, factors=(2, 4, 3)):
    s = te.create_schedule(C.op)
    parts = list(map(s[C].split, (*C.op.axis, *C.op.reduce_axis), factors))
    s[C].reorder(*(outer for outer, _ in parts), *(inner for _, inner in parts))
    return s, parts[0][1]


def test_tensorize_calls_full_tiles_and_keeps_loops_for_tails():
    A, B, C = matmul(*map(te.var, "mnk"))
    s, first = tiled(C)
    s[C].tensorize(first, matmul(2, 4, 3)[2], TILE)
    s[C].parallel(s[C].leaf_iter_vars[0])
    function = ts.lower(s, [A, B, C])
    assert "tile(A[i_o * 2, k_o * 3], k, B[k_o * 3, j_o * 4], n, C[i_o * 2, j_o * 4], n)" in str(
        function
    )
    assert str(s).startswith("def schedule(C, C_1, tile):")
    check_matmul(function, (4, 8, 6), (5, 9, 7), (1, 1, 1), (2, 4, 0))


def test_tensorize_without_a_reduction_in_two_functions():
    x = te.placeholder((8,), "uint8")
    ones = te.compute((8,), lambda i: te.popcount(x[i]))
    source = """static void ones(const uint8_t* x, uint8_t* y) {
      for (int i = 0; i < 8; ++i) y[i] = __builtin_popcount(x[i]);
    }"""
    X = te.placeholder((3, 19), "uint8")
    Y = te.compute(X.shape, lambda i, j: te.popcount(X[i, j]))
    s = te.create_schedule(Y.op)
    s[Y].tensorize(s[Y].split(Y.op.axis[1], 8)[1], ones, te.Intrinsic("ones", source))
    data, result = np.arange(199, 256, dtype="uint8").reshape(3, 19), np.empty((3, 19), "uint8")
    ts.build([ts.lower(s, [X, Y], name) for name in "fg"])["g"](data, result)
    np.testing.assert_array_equal(result, np.unpackbits(data[..., None], axis=2).sum(2))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            lambda a, b, i, j, k: te.max(a[i, k] * b[k, j], axis=k),
            "does not reduce in the same way",
        ),
        (lambda a, b, i, j, k: te.sum(a[i, k] + b[k, j], axis=k), "where the intrinsic has"),
        (lambda a, b, i, j, k: te.sum(a[i, 2 - k] * b[k, j], axis=k), "does not move as"),
        (lambda a, b, i, j, k: te.sum(b[i, k] * b[k, j], axis=k), "two different tensors"),
        (lambda a, b, i, j, k: a[i, 0] * b[0, j], "1 reduction loops are to be replaced"),
    ],
)
def test_tensorize_refuses_another_computation(body, reason):
    (a, b, _), k, C = matmul(2, 4, 3), te.reduce_axis(3), matmul(8, 8, 6)[2]
    s, first = tiled(C)
    with pytest.raises(ts.Error, match=f"cannot tensorize C: .*{reason}"):
        s[C].tensorize(first, te.compute((2, 4), lambda i, j: body(a, b, i, j, k)), TILE)


def test_tensorize_refuses_other_sizes_and_strides():
    A, B, C = matmul(8, 8, 6)
    s, first = tiled(C, (2, 8, 3))
    s[C].tensorize(first, matmul(2, 4, 3)[2], TILE)
    with pytest.raises(ts.Error, match=r"test_primitives.py:\d+: .* 8 steps, and the intrinsic 4"):
        ts.lower(s, [A, B, C])
    with pytest.raises(ts.Error, match="is tensorized"):
        s[C].split(first, 2)
    s, first = tiled(C)
    s[C].tensorize(first, matmul(2, 4, 3)[2], TILE)
    cache = s.cache_read(B, "global", [C])
    s[cache].reorder_storage(*cache.op.axis[::-1])
    with pytest.raises(ts.Error, match="last axis of B is not contiguous"):
        ts.lower(s, [A, B, C])
