"""Each setting gives the distribution that its definition does."""

import numpy as np
import pytest
from support import normal

import tensorsmith as ts
from tensorsmith.text.sampling import Sampler, Sampling, _floor

# Four tokens that lie in different blocks, among many that cannot be drawn.
PLACES, CHANCES = [3, 700, 701, 1299], [0.1, 0.4, 0.2, 0.3]
LOGITS = np.full(1300, -np.inf, np.float32)
LOGITS[PLACES] = np.log(CHANCES)


def draws(count, logits=LOGITS, prompt=(0,), **settings):
    sampler = Sampler(Sampling(**{"temperature": 1, "seed": 0} | settings), prompt)
    return [sampler.draw(logits.copy()) for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-60}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 5000}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"min_p": 0.4}, [0, 4, 2, 3]),
        ({"min_p": 0.4, "temperature": 0.5}, [0, 16, 0, 9]),
    ],
)
def test_frequencies(settings, weights):
    counts = np.bincount(draws(2000, **settings), minlength=len(LOGITS))
    assert np.flatnonzero(counts).tolist() == np.compress(weights, PLACES).tolist()
    np.testing.assert_allclose(counts[PLACES] / 2000, np.divide(weights, sum(weights)), atol=0.03)


@pytest.mark.parametrize("top_p", [0.01, 0.5, 0.9, 0.99])
@pytest.mark.parametrize("spread", [0.1, 4])
def test_top_p_keeps_what_a_full_sort_would(top_p, spread):
    weights = np.exp(spread * normal(5000))
    weights /= weights.max()
    sums = np.sort(weights)[::-1].cumsum(dtype=np.float64)
    kept = weights >= _floor(weights, Sampling(top_p=top_p))
    assert kept.sum() == 1 + (sums < top_p * sums[-1]).sum()


@pytest.mark.parametrize("top_k", [1, 7, 10, 11, 4999])
def test_top_k_keeps_so_many(top_k):
    weights = np.exp(normal(5000) - 5)
    assert (weights >= _floor(weights, Sampling(top_k=top_k))).sum() == top_k


def test_the_penalty_counts_the_prompt_and_the_reply_once():
    settings = {"prompt": [0, 0], "temperature": 0, "repetition_penalty": 2}
    assert draws(4, np.float32([4, 3, 2.5, 1.5]), **settings) == [1, 2, 0, 0]
    assert draws(3, np.float32([-1, -1.5, -3]), **settings) == [1, 0, 0]


def test_seeds():
    assert draws(30, seed=7) == draws(30, seed=7) != draws(30, seed=-7)
    assert draws(30, seed=None) != draws(30, seed=None)


def test_a_nan_is_no_token():
    with pytest.raises(ts.Error, match="a logit of nan"):
        draws(1, np.float32([1, np.nan, 2]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_k", 1.5),
        ("top_p", 1.1),
        ("min_p", "0.1"),
        ("repetition_penalty", 0),
        ("seed", 0.5),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=f"{name} must be an? .* got {value!r}"):
        Sampling(**{name: value})
