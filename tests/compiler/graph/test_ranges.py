"""No pass narrows a number, or moves a factor to where it comes too late."""

import numpy as np
import pytest
from onnx_text import parse
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import ops
from tensorsmith.compiler.ops.attention import attention

HALF = "g (float16[1, 4] x) => (float16[1, 4] y) <float16 two = {16384}, int64[1] last = {1}>"
SPELLED_OUT = {
    "LayerNorm": (
        """mean = ReduceMean(x, last) centred = Sub(x, mean) squares = Pow(centred, two)
        variance = ReduceMean(squares, last) spread = Sqrt(variance) y = Div(centred, spread)""",
        [1.732, -0.577, -0.577, -0.577],
    ),
    "RMSNorm": (
        """squares = Mul(x, x) turned = Transpose(squares) mean = ReduceMean(turned)
        root = Sqrt(mean) factor = Reciprocal(root) y = Mul(x, factor)""",
        [2, 0, 0, 0],
    ),
    "unit length": (
        "turned = Transpose(x) dot = MatMul(x, turned) length = Sqrt(dot) y = Div(x, length)",
        [1, 0, 0, 0],
    ),
    "a cast still rounds": (
        "wide = Cast<to = 1>(x) squares = Mul(wide, wide) s = Cast<to = 10>(squares) y = Sqrt(s)",
        [np.inf, 0, 0, 0],
    ),
}


@pytest.mark.parametrize("name", SPELLED_OUT)
def test_a_formula_on_float16_works_in_float32(name):
    nodes, expected = SPELLED_OUT[name]
    found = ts.compile(parse(f"{HALF} {{ {nodes} }}"))(np.float16([[600, 0, 0, 0]]))
    assert found.dtype == np.float16
    np.testing.assert_allclose(found[0], expected, atol=1e-3)


def test_float32_statistics_of_float16_data_stay_float32():
    graph, one = ts.Graph(), np.ones(2, "float32")
    mean, variance = np.float32([1000.3, 1e5]), np.float32([1e-2, 1e10])
    graph.output(
        "y", ops.batch_norm(graph.input("x", (1, 2), "float16"), one, -one, mean, variance)
    )
    np.testing.assert_allclose(ts.compile(graph)(np.float16([[1000, 0]])), [[-4, -2]], rtol=1e-3)


def test_factors_on_the_operands_keep_a_product_finite():
    graph, huge = ts.Graph(), np.full((1, 2, 2), 1e20, "float32")
    a, b = graph.input("a", huge.shape), graph.input("b", huge.shape)
    graph.output("both", (a * 0.01) @ (b * 0.01))
    graph.output("right", a @ (b / 200) * 0.02)
    graph.output("attention", attention(a, b, a, scale=1e-4) * 2e16)
    for found in ts.compile(graph)(huge, huge):
        np.testing.assert_allclose(found, np.full(huge.shape, 2e36), rtol=1e-6)


@pytest.mark.parametrize("size", [1e25, 1e-25])
def test_a_scale_is_not_folded_into_weights_that_cannot_hold_it(size):
    graph, x, weight = ts.Graph(), normal(1, 2, 5), normal(3, 2, 1)
    graph.output("y", ops.conv(graph.input("x", x.shape), weight * np.float32(size)) * size)
    assert_close(ts.compile(graph)(x / np.float32(size)), weight[..., 0] @ x * size)
