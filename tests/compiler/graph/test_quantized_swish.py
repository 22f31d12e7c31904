import numpy as np

import tensorsmith as ts
from tensorsmith import ops

# The scales and zero points of the input, of its sigmoid and of their product.
CASES = [
    ((0.05, np.int8(3)), (1 / 256, np.int8(-128)), (0.02513, np.int8(-117))),
    ((0.9, np.uint8(200)), (1 / 255, np.uint8(0)), (0.2137, np.uint8(2))),
    ((0.002, np.int8(0)), (0.0022, np.int8(-128)), (0.001093, np.int8(0))),
]


def swish(x, first, second, third):
    def rounded(value, scale, zero):
        tables = np.asarray(scale, "float32"), np.asarray(zero)
        return ops.dequantize(ops.quantize(value, *tables, zero.dtype), *tables)

    x = rounded(x, *first)
    return rounded(x * rounded(ops.sigmoid(x), *second), *third)


def test_every_level_gives_what_the_separate_operators_give():
    graph, levels = ts.Graph(), np.arange(-300, 300, dtype="float32")[:, None]
    x = graph.input("x", levels.shape)
    for at, case in enumerate(CASES):
        graph.output(f"y{at}", swish(x @ np.float32([[case[0][0]]]), *case))
    module = ts.compile(graph)
    assert module.get_source("graph").count("rounded_swish(") == len(CASES)
    for found, case in zip(module(levels), CASES, strict=True):
        np.testing.assert_array_equal(found, swish(levels * np.float32(case[0][0]), *case))
