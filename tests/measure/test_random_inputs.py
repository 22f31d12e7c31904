import numpy as np
import pytest

from tensorsmith.measure.random_inputs import random_inputs, with_shapes, with_sizes
from tensorsmith.runtime.description import Parameter

OPEN = [Parameter("x", "float32", ("n", "t")), Parameter("y", "float32", ("n", "t", 3))]


def test_floats_and_bytes_are_random_and_the_rest_are_one():
    dtypes = ["bfloat16", "float32", "int8", "uint8", "int64", "bool"]
    inputs = random_inputs([Parameter(dtype, dtype, (5000,)) for dtype in dtypes], {})
    assert [x.dtype.name for x in inputs.values()] == dtypes
    assert inputs["float32"].std() == pytest.approx(1, abs=0.1)
    assert set(inputs["int8"].tolist()) == set(range(-128, 128))
    assert set(inputs["uint8"].tolist()) == set(range(256))
    assert (inputs["int64"] == 1).all() and inputs["bool"].all()


def test_open_sizes_are_given_guessed_or_refused():
    given = {"x": np.zeros((5, 7), np.float32)}
    assert with_sizes(OPEN, given) == [Parameter("y", "float32", (5, 7, 3))]
    inputs = random_inputs(with_shapes(OPEN, {"y": (5, 7, 3)}), given)
    assert inputs["x"] is given["x"] and inputs["y"].shape == (5, 7, 3)
    with pytest.raises(ValueError, match="has open sizes"):
        random_inputs(OPEN, given)
    with pytest.raises(KeyError, match="there is no input 'z'"):
        with_shapes(OPEN, {"z": (1,)})
