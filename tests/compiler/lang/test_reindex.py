import numpy as np
import pytest
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import te


def correlation(n):
    x, w = te.placeholder((n + 2, 3), name="x"), te.placeholder((3, 3, 5), name="w")
    r, c = te.reduce_axis((-1, 2), "r"), te.reduce_axis(3, "c")
    y = te.compute((n, 5), lambda i, f: te.sum(x[i + 1 + r, c] * w[r + 1, c, f], axis=[r, c]), "y")
    return x, w, y


@pytest.mark.parametrize("n", [7, te.var("n")], ids=str)
def test_tiles_are_whole_and_their_zeros_meet_no_infinity(n):
    x, w, y = correlation(n)
    s = te.create_schedule(y.op)
    s[y].split(y.op.axis[0], 4)
    s[y].split(s[y].fuse(*y.op.reduce_axis), 4)
    total, windows, weights = s.reindex(y, "global")
    assert (total.shape[1:], windows.shape[1:], weights.shape) == ((4, 5), (4, 3, 4), (5, 3, 4))
    a, b = abs(normal(9, 3)), abs(normal(3, 3, 5))
    a[0, 0] = b[2, 2, 4] = np.inf
    expected = sum((a[r : r + 7, :, None] * b[r]).sum(1) for r in range(3))
    assert_close(ts.build(s, [x, w, y])(a, b), expected)


def test_refusals():
    x, _, y = correlation(7)
    s = te.create_schedule(y.op)
    s[y].unroll(y.op.axis[1])
    with pytest.raises(ts.Error, match="cannot reindex y: its loops are marked"):
        s.reindex(y, "local")

    def triangle(i):
        k = te.reduce_axis((0, i))
        return te.sum(x[k, 0] * x[k, 1], axis=k)

    for body, reason in [(triangle, "depends on i"), (lambda i: x[i, 0] * 2, "not a sum of prod")]:
        z = te.compute((9,), body)
        with pytest.raises(ts.Error, match=reason):
            te.create_schedule(z.op).reindex(z, "local")
