import numpy as np
import pytest
from operator_checks import Checks
from support import normal

import tensorsmith as ts
from tensorsmith.compiler.ops.einsum import einsum
from tensorsmith.compiler.ops.linear_algebra import determinant, grouped_matmul

EQUATIONS = {
    "bhqd,bhkd->bhqk": [(2, 3, 5, 17), (2, 3, 19, 17)],
    "ij,jk,kl,l": [(3, 4), (4, 5), (5, 6), (6,)],
    "...ij, ...jk": [(2, 1, 3, 4), (5, 4, 6)],
    "ij,ij->i": [(3, 1), (3, 4)],
    "iij,k->ki": [(3, 3, 4), (5,)],
    "i...i": [(3, 2, 3)],
    "aB": [(2, 3)],
    ",i->": [(), (4,)],
    "ij,jk": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("open_sizes", [False, True])
def test_einsum_is_numpys(open_sizes):
    def contract(*operands, equation):
        return einsum(equation, operands)

    checks = Checks(open_sizes)
    for equation, shapes in EQUATIONS.items():
        arrays = [normal(*shape, seed=at) for at, shape in enumerate(shapes)]
        expected = np.einsum(equation, *arrays)
        checks.add(contract, *arrays, equation=equation, expected=expected, floor=1)
    ones = np.ones(5000, "float16")
    checks.add(contract, ones, ones, equation="i,i", expected=np.float16(5000))
    checks.verify()


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij", "1 terms for 2 operands"),
        ("i,ij", "does not fit the shape"),
        ("ij,jk", "cannot broadcast"),
        ("ii,jk", "repeated i"),
        ("ij,ij->k", "has a new one"),
        ("ij,ij->ii", "repeats a label"),
        ("i1,ij", "not letters"),
    ],
)
def test_bad_equations(equation, message):
    with pytest.raises(ts.Error, match=message):
        einsum(equation, [normal(2, 3), normal(2, 3)])


def test_determinants():
    checks, x = Checks(open_sizes=True), normal(2, 3, 6, 6, dtype="float64")
    checks.add(determinant, x, expected=np.linalg.det(x))
    hard = np.float32([[[0, 1], [1, 0]], [[1, 2], [2, 4]], [[0, 1], [0, 1]], [[0, 1], [np.nan, 1]]])
    checks.add(determinant, hard, expected=np.float32([-1, 0, 0, np.nan]))
    checks.add(determinant, normal(0, 0), expected=np.float32(1))
    checks.verify()


def test_grouped_matmul_checks_its_groups():
    x, weights, groups = normal(3, 4), normal(2, 4, 19), np.int64([[0, 1], [1, 1], [1, 0]])
    graph = ts.Graph()
    picks = graph.input("groups", (3, "picks"), "int64")
    graph.output("y", grouped_matmul(x, weights, picks))
    module = ts.compile(graph)
    np.testing.assert_allclose(
        module(groups), np.einsum("mk,mskn->msn", x, weights[groups]), atol=1e-5
    )
    for wrong in (groups + 1, groups - 1):
        with pytest.raises(IndexError):
            module(wrong)
