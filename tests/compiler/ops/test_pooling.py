import itertools
import math

import numpy as np
import pytest
from support import assert_close, normal

from tensorsmith.compiler.ops import pooling


def spans(size, parts):
    return [slice(at * size // parts, math.ceil((at + 1) * size / parts)) for at in range(parts)]


@pytest.mark.parametrize("output", [(1, 1), (3, 4), (4, 5), (9, 8)])
def test_adaptive_pools_cover_the_input(output):
    x = normal(2, 3, 6, 8)
    regions = [x[..., *span] for span in itertools.product(*map(spans, x.shape[2:], output))]

    def each(reduce):
        return np.stack([reduce(r, axis=(2, 3)) for r in regions], -1).reshape(2, 3, *output)

    assert_close(pooling.adaptive_average_pool(x, output), each(np.mean))
    maxima = pooling.adaptive_max_pool(x, output)
    np.testing.assert_array_equal(maxima, each(np.max))
    indices = pooling.adaptive_max_pool_indices(x, maxima).reshape(2, 3, -1)
    found = np.take_along_axis(x.reshape(2, 3, -1), indices, -1)
    np.testing.assert_array_equal(found.reshape(maxima.shape), maxima)
