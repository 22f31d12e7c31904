import numpy as np
import pytest
from operator_checks import Checks
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith.compiler.ops.attention import attention, rotary_embedding


def reference(query, key, value, bias):
    key, value = (x.repeat(query.shape[1] // x.shape[1], 1) for x in (key, value))
    powers = np.exp(query.astype("float64") @ key.swapaxes(2, 3) / query.shape[3] ** 0.5 + bias)
    return powers / np.maximum(powers.sum(3, keepdims=True), 1e-300) @ value


@pytest.mark.slow
@pytest.mark.parametrize("key_heads", [1, 2])
def test_one_library_serves_every_length(key_heads):
    graph = ts.Graph()
    query = graph.input("query", ("batch", 4, "queries", 8))
    key, value = (graph.input(name, ("batch", key_heads, "keys", 8)) for name in ("key", "value"))
    mask = graph.input("mask", ("queries", "keys"), "bool")
    graph.output("y", attention(query, key, value, mask, causal=True))
    module = ts.compile(graph)
    for batch, queries, keys in [(2, 19, 21), (1, 1, 5), (1, 3, 0)]:
        query = normal(batch, 4, queries, 8)
        key, value = (normal(batch, key_heads, keys, 8, seed=seed) for seed in (1, 2))
        mask = normal(queries, keys) > -0.5
        mask[1:2] = False
        expected = reference(query, key, value, np.where(np.tril(mask), 0, -np.inf))
        assert_close(module(query, key, value, mask), expected)


def test_float16_scores_do_not_overflow():
    checks, big = Checks(), np.full((1, 1, 2, 64), 100, "float16")
    checks.add(attention, big, big, big, np.float16([0, -np.inf]), expected=big)
    checks.verify()


def test_heads_must_divide():
    with pytest.raises(ts.Error, match="4 heads do not divide into 3 groups"):
        attention(normal(1, 4, 2, 8), normal(1, 3, 2, 8), normal(1, 3, 2, 8))


def test_rotation_is_a_complex_product():
    checks, x, angles = Checks(open_sizes=True), normal(2, 3, 5, 10), normal(7, 4)
    positions = np.int64([[0, 1, 2, 3, 4], [6, 5, 4, 0, 0]])
    tables, turns = (np.cos(angles), np.sin(angles)), np.exp(1j * angles[positions])[:, None]
    for interleaved, real, imaginary in [
        (False, np.s_[..., :4], np.s_[..., 4:8]),
        (True, np.s_[..., 0:8:2], np.s_[..., 1:8:2]),
    ]:
        expected, turned = x.copy(), (x[real] + 1j * x[imaginary]) * turns
        expected[real], expected[imaginary] = turned.real, turned.imag
        checks.add(
            rotary_embedding,
            x,
            *tables,
            positions,
            interleaved=interleaved,
            expected=expected,
            floor=1,
        )
    checks.verify()
    with pytest.raises(IndexError):
        rotary_embedding(x, *tables, positions + 1)
