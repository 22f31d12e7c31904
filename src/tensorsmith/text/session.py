"""A sequence of tokens that a model has read."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import compress, count

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, ContextError
from tensorsmith.text.cache import Cache, Logits

# The most tokens in one call, which bounds its working memory and how long others wait for it.
PIECE_TOKENS = 256


class Session:
    """Made by `Model.session`. Its part of the model's cache is free again once it is dropped."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._tokens: list[int] = []
        self._pages: list[int] = []
        with cache.lock:
            cache.sessions.add(self)

    @property
    def tokens(self) -> list[int]:
        """All that were fed."""
        return self._tokens.copy()

    def feed(self, tokens: Iterable[int]) -> Logits:
        """Append `tokens`, and give the float32 logits that follow the last."""
        tokens = checked(tokens, self._cache.vocabulary)
        if len(self._tokens) + len(tokens) > self._cache.context:
            raise ContextError(
                f"the context holds {self._cache.context} tokens, "
                f"and {len(tokens)} more do not fit after {len(self._tokens)}"
            )
        for start in range(0, len(tokens), PIECE_TOKENS):
            logits: Logits = feed_together([self], [tokens[start : start + PIECE_TOKENS]])[0]
        return logits

    def reset(self) -> None:
        """Forget all tokens."""
        with self._cache.lock:
            self._tokens, self._pages = [], []


def checked(tokens: Iterable[int], vocabulary: int) -> list[int]:
    try:
        tokens = list(map(operator.index, tokens))
    except TypeError as error:
        raise ArgumentTypeError(f"tokens are a sequence of integers: {error}") from None
    if not tokens:
        raise ArgumentError("the model needs at least one token, and got none")
    for token in min(tokens), max(tokens):
        if not 0 <= token < vocabulary:
            raise ArgumentError(f"there is no token {token} in a vocabulary of {vocabulary}")
    return tokens


def feed_together(sessions: Sequence[Session], rows: Sequence[Sequence[int]]) -> Logits:
    """One call for several sessions, which reads the weights once. The rows are of one length."""
    cache = sessions[0]._cache
    with cache.lock:
        for session, row in zip(sessions, rows, strict=True):
            cache.extend(session._pages, len(session._tokens) + len(row))
        logits = cache.run(sessions, rows)
        for session, row in zip(sessions, rows, strict=True):
            session._tokens += row
    return logits


def resume(cache: Cache, tokens: Sequence[int]) -> Session:
    """A new session with the longest beginning of `tokens` that any living session has read."""
    with cache.lock:
        new = Session(cache)
        known = {session: _shared_length(session._tokens, tokens) for session in cache.sessions}
        donor = max(known, key=known.__getitem__)
        whole, rest = divmod(known[donor], cache.page_tokens)
        # Only a full page is never written again.
        new._pages = donor._pages[:whole] + ([cache.copy(donor._pages[whole])] if rest else [])
        new._tokens = donor._tokens[: known[donor]]
    return new


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    return next(compress(count(), map(operator.ne, one, other)), min(len(one), len(other)))
