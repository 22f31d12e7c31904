"""The default schedule of a random expression, against NumPy."""

from random import Random

import numpy as np
import pytest
from random_kernels import STEPS

import tensorsmith as ts
from tensorsmith import te

# Large enough for vectors, tiles and threads to come into play.
EXTENTS = [1, 2, 7, 16, 35, 70, 131]


def random_expression(random):
    sizes = [random.choice(EXTENTS) for _ in "mn"]
    shape = [te.var("n") if random.random() < 0.2 else size for size in sizes]
    tensor = source = te.placeholder(shape, "int32", "x")
    expected = data = np.random.default_rng(sizes).integers(-9, 10, sizes, "int32")
    for _ in range(random.randint(1, 3)):
        result, reference = random.choice(STEPS)(tensor)
        tensor = te.compute(result.shape, lambda *i, x=result: x[i].astype("int32"))
        expected = reference(expected).astype("int32")
    return [source, tensor], data, expected


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_compiled(seed):
    random = Random(seed)
    cases = {f"case{number}": random_expression(random) for number in range(20)}
    module = ts.build(
        [ts.lower(te.auto_schedule(args[1]), args, name) for name, (args, _, _) in cases.items()]
    )
    for name, (_, data, expected) in cases.items():
        np.testing.assert_array_equal(module[name](data), expected, err_msg=name)
