"""From logits to a token. Each setting means what it does in transformers."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ArgumentError, ExecutionError
from tensorsmith.text.cache import Logits

_COLDEST = 1e-6  # Below this temperature, the likeliest token is taken.
_BLOCK = 512


@dataclass(frozen=True)
class Sampling:
    """The settings, in the order in which they apply."""

    repetition_penalty: float = 1.0
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        require_within("repetition_penalty", self.repetition_penalty, Real, 0.01, 100)
        require_within("temperature", self.temperature, Real, 0, 100)
        require_within("top_k", self.top_k, Integral, 0, 2**31)
        require_within("top_p", self.top_p, Real, 0, 1)
        require_within("min_p", self.min_p, Real, 0, 1)
        require_within("seed", self.seed or 0, Integral, -(2**63), 2**64)


def require_within(name: str, value: float, kind: type, least: float, most: float) -> None:
    if not (isinstance(value, kind) and least <= value <= most):
        noun = "an integer" if kind is Integral else "a number"
        raise ArgumentError(f"{name} must be {noun} from {least} to {most}, got {value!r}")


def likeliest(logits: Logits) -> int:
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise ExecutionError(f"the model gave a logit of {logits[best]}")
    return best


class Sampler:
    """Draws the tokens of one reply."""

    def __init__(self, settings: Sampling, prompt: Sequence[int]) -> None:
        self._settings = settings
        self._random = random.Random(None if settings.seed is None else str(settings.seed))
        self._seen = np.array(prompt)

    def draw(self, logits: Logits) -> int:
        """Overwrites `logits`."""
        if (penalty := self._settings.repetition_penalty) == 1:
            return self._choose(logits)
        seen = logits[self._seen]
        logits[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty)
        token = self._choose(logits)
        self._seen = np.append(self._seen, token)
        return token

    def _choose(self, logits: Logits) -> int:
        best = likeliest(logits)
        if self._settings.temperature < _COLDEST:
            return best
        logits -= logits[best]
        logits /= self._settings.temperature
        weights = np.exp(logits, out=logits)
        if floor := _floor(weights, self._settings):
            weights *= weights >= floor
        # A running sum of all the weights would take longer than the rest together.
        start = _BLOCK * self._pick(_by_block(np.add, weights))
        return start + self._pick(weights[start : start + _BLOCK])

    def _pick(self, weights: NDArray[np.float32]) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted(self._random.random() * sums[-1], side="right"))


def _floor(weights: NDArray[np.float32], settings: Sampling) -> float:
    """The least weight that passes top-k, top-p and min-p, where the greatest is 1."""
    floor = settings.min_p
    if 0 < (k := settings.top_k) < len(weights):
        if k <= len(peaks := _by_block(np.maximum, weights)):
            # At least k weights reach the kth highest peak, and few more do.
            weights = weights.compress(weights >= np.sort(peaks)[-k])
        weights = np.partition(weights, -k)[-k:]
        floor = max(floor, float(weights[0]))
    if settings.top_p < 1:
        total = weights.sum()
        # The lighter ones together weigh less than top-p leaves out, so they need no sorting.
        light = min(1, total * (1 - settings.top_p) / len(weights))
        heavy = np.sort(weights.compress(weights >= light))
        last = heavy[::-1].cumsum(dtype=np.float64)[:-1].searchsorted(settings.top_p * total)
        floor = max(floor, float(heavy[-1 - last]))
    return floor


def _by_block(operation: np.ufunc, weights: NDArray[np.float32]) -> NDArray[np.float32]:
    return operation.reduceat(weights, np.arange(0, len(weights), _BLOCK))
