"""Illegal definitions and schedules are refused by the line that writes them."""

from types import SimpleNamespace

import pytest

import tensorsmith as ts
from tensorsmith import te

n = te.var("n")
A, V = te.placeholder((8, 8), name="A"), te.placeholder((n,), name="V")
k = te.reduce_axis(8)


@pytest.mark.parametrize(
    ("shape", "body", "kind", "reason"),
    [
        (8, lambda i: A[i + 1, 0], IndexError, "index 8 is out of range for axis 0 of A"),
        (8, lambda i: te.sum(A[i, k - 1], axis=k), IndexError, "index -1 is out of range"),
        (n, lambda i: V[i + 1], IndexError, "index n is out of range"),
        (8, lambda i: 1 if A[i, i] > 0 else 0, TypeError, "te.if_then_else"),
        (8, lambda i: max(A[i, 0], A[i, 1]), TypeError, "no value until the kernel runs"),
        (8, lambda i: A[i], ValueError, "needs 2 indices, got 1"),
        (8, lambda i: A[i / 2, 0], TypeError, "ambiguous"),
        (8, lambda i: A[A[i, 0], 0], TypeError, "must be an integer"),
        (8, lambda i: A[i, k], ValueError, "does not reduce over it"),
        (8, lambda i: te.sum(A[i, k], axis=k) + 1, ValueError, "part of a larger expression"),
        (8, lambda i: te.sum(A[i, 0], axis=i), TypeError, "use te.reduce_axis"),
        (8, lambda i, j: A[i, j], ValueError, "has 1 axes, but its function takes 2"),
        (8, lambda i: A[i, 0] & 1, TypeError, "needs integers"),
        (8, lambda i: A[i, 0:2], TypeError, "got slice"),
        (8, lambda i: None, TypeError, "got NoneType"),
        (8, lambda i: A, TypeError, "a whole tensor"),
        (8, 1.0, TypeError, "needs a function"),
        (-1, lambda i: 0, ValueError, "cannot be negative"),
        (2.5, lambda i: 0, TypeError, "must be an integer"),
    ],
)
def test_definitions(shape, body, kind, reason):
    with pytest.raises(kind, match=reason) as caught:
        te.compute(shape, body)
    assert isinstance(caught.value, ts.Error)


@pytest.fixture
def t():
    """B is read by both C, a reduction, and D, the output."""
    B = te.compute((8, 8), lambda x, y: A[x, y] * 2, name="B")
    C = te.compute((8,), lambda r: te.sum(B[r, k], axis=k), name="C")
    D = te.compute((8, 8), lambda i, j: B[i, j] / C[i], name="D")
    s, (i, j) = te.create_schedule(D.op), D.op.axis
    return SimpleNamespace(s=s, B=B, C=C, D=D, b=s[B], c=s[C], d=s[D], r=C.op.axis[0], i=i, j=j)


@pytest.mark.parametrize(
    ("primitive", "reason"),
    [
        (lambda t: t.c.parallel(k), "reduction axis k update the same element; use rfactor"),
        (lambda t: t.c.vectorize(k), "update the same element"),
        (lambda t: t.c.bind(k, te.thread_axis("blockIdx.x")), "only the threads of one block"),
        (lambda t: t.b.compute_at(t.c, t.r), "D runs outside .* data that is not written"),
        (lambda t: t.c.compute_at(t.b, t.B.op.axis[0]), "B does not read it"),
        (lambda t: t.c.compute_at(t.d, t.r), "belongs to another stage"),
        (lambda t: t.c.compute_at(t.D, t.i), "must be a stage"),
        (lambda t: t.d.split(t.r, 2), "belongs to another stage"),
        (lambda t: t.d.split(t.i, 0), "positive integer"),
        (lambda t: t.d.split(t.i, 2, 2), "either factor or nparts"),
        (lambda t: t.d.tile(t.i, t.i, 2, 2), "named twice"),
        (lambda t: t.d.fuse(t.j, t.i), "adjacent and in order"),
        (lambda t: t.c.fuse(t.r, k), "cannot share a loop"),
        (lambda t: t.d.reorder(t.i, t.i), "named twice"),
        (lambda t: t.d.compute_inline(), "it is an output"),
        (lambda t: t.c.compute_inline(), "it is a reduction"),
        (lambda t: t.b.set_scope("texture"), "not global, shared or local"),
        (lambda t: t.b.storage_align(t.i, 4, 1), "its own output axes"),
        (lambda t: t.b.prefetch(t.C, t.B.op.axis[0], 1), "does not read"),
        (lambda t: t.d.bind(t.i, "blockIdx.x"), "not a te.thread_axis"),
        (lambda t: t.d.bind(t.i, te.thread_axis((0, 4), "threadIdx.x")), "has 8 steps"),
        (lambda t: t.s.rfactor(t.C, t.r), "not a reduction axis"),
        (lambda t: t.s.rfactor(t.C, k, 2), "no axis 2"),
        (lambda t: t.s.cache_read(A, "local", [t.D]), "D does not read it"),
        (lambda t: t.s.cache_write(t.C, "texture"), "not global, shared or local"),
        (lambda t: t.s.pad(t.D, t.i, 4), "it is an output"),
        (lambda t: t.s[A].unroll(t.i), "not defined by te.compute"),
        (lambda t: t.s[V], "not part of this schedule"),
    ],
)
def test_a_refused_primitive_changes_nothing(t, primitive, reason):
    before = str(t.s), str(ts.lower(t.s, [A, t.D]))
    with pytest.raises(ValueError, match=reason) as caught:
        primitive(t)
    assert isinstance(caught.value, ts.Error)
    assert (str(t.s), str(ts.lower(t.s, [A, t.D]))) == before


def test_loops_that_are_spent_or_taken(t):
    outer, inner = t.d.split(t.i, 2)
    with pytest.raises(ts.Error, match="already split or fused"):
        t.d.unroll(t.i)
    with pytest.raises(ts.Error, match="already scheduled"):
        t.s.cache_write(t.D, "local")
    t.d.bind(outer, te.thread_axis("threadIdx.x"))
    with pytest.raises(ts.Error, match="another of its loops is bound"):
        t.d.bind(inner, te.thread_axis("threadIdx.x"))
    with pytest.raises(ts.Error, match=r"is bound to threadIdx\.x"):
        t.d.split(outer, 2)


def test_a_range_must_follow_the_axis_that_it_depends_on():
    def element(i):
        before = te.reduce_axis((0, i), "before")
        return te.sum(V[before], axis=before)

    stage = te.create_schedule(te.compute((n,), element)).stages[-1]
    with pytest.raises(ts.Error, match="the range of before depends on i"):
        stage.reorder(*stage.leaf_iter_vars[::-1])


def test_a_placement_that_a_later_line_could_mend_names_its_own_line(t):
    t.b.compute_at(t.d, t.i)
    with pytest.raises(ts.Error, match=r"test_refusals.py:\d+: B is computed in the loop i of D"):
        ts.lower(t.s, [A, t.D])
    t.c.compute_at(t.d, t.i)
    assert "B: float32[1, 8]" in str(ts.lower(t.s, [A, t.D]))


def test_a_stage_inside_a_block_cannot_start_blocks(t):
    t.d.bind(t.i, te.thread_axis("blockIdx.x"))
    t.c.compute_at(t.d, t.i)
    t.c.bind(t.r, te.thread_axis("blockIdx.y"))
    with pytest.raises(ts.Error, match="inside a block of D"):
        ts.lower(t.s, [A, t.D])


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda t: ts.build(t.s, [t.D]), "the input A is missing"),
        (lambda t: ts.build(t.s, [A]), "the output D is missing"),
        (lambda t: ts.build(t.s, [A, A, t.D]), "listed twice"),
        (lambda t: ts.build(t.s), "must be a list"),
        (lambda t: ts.build(t.D, [A, t.D]), "expected a schedule"),
        (lambda t: ts.build([]), "expected a schedule"),
        (lambda t: ts.build(t.s, [A, t.D], name="a b"), "cannot name a function"),
        (lambda t: ts.build([ts.lower(t.s, [A, t.D])] * 2), "two functions are named 'main'"),
    ],
)
def test_builds(t, build, reason):
    with pytest.raises(ts.Error, match=reason):
        build(t)
