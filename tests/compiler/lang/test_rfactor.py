import numpy as np
import pytest
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import te


@pytest.mark.parametrize(("inner", "position"), [(True, -1), (False, 0)])
def test_row_sums_of_any_length(inner, position):
    rows, n = te.var("rows"), te.var("n")
    A, k = te.placeholder((rows, n), name="A"), te.reduce_axis((0, n))
    B = te.compute((rows,), lambda i: te.sum(A[i, k], axis=k), name="B")
    s = te.create_schedule(B.op)
    partial = s.rfactor(B, s[B].split(k, factor=16)[inner], position)
    if inner:
        s[partial].compute_at(s[B], s[B].op.axis[0])
        s[partial].reorder(*partial.op.reduce_axis, partial.op.axis[-1])
        s[partial].vectorize(partial.op.axis[-1])
    else:
        s[partial].parallel(partial.op.axis[0])
    sums = ts.build(s, [A, B])["main"]
    for length in (0, 5, 16, 37):
        a, b = normal(3, length), np.empty(3, "float32")
        sums(a, b)
        assert_close(b, a.sum(1))


def test_argmax_over_fused_axes_with_a_tail():
    def combine(x, y):
        first = te.any(x[1] > y[1], te.all(x[1] == y[1], x[0] < y[0]))
        return [te.if_then_else(first, a, b) for a, b in zip(x, y, strict=True)]

    argmax = te.comm_reducer(combine, lambda *_: (2**62, -np.inf))
    A, j, k = te.placeholder((5, 8), name="A"), te.reduce_axis(5), te.reduce_axis((1, 8))
    where, best = te.compute((), lambda: argmax((j * 8 + k, A[j, k]), axis=[j, k]))
    s = te.create_schedule(where.op)
    partial, _ = s.rfactor(where, s[where].split(s[where].fuse(j, k), nparts=4)[0])
    s[partial].parallel(partial.op.axis[0])
    a, position, value = normal(5, 8) - 9, np.empty((), "int64"), np.empty((), "float32")
    a[:, 0] = 0
    ts.build(s, [A, where, best])["main"](a, position, value)
    assert value == a[:, 1:].max() == a.flat[position]
