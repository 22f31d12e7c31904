"""The loop that generates: one reply by itself, or several in step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Literal

from tensorsmith.common.errors import ArgumentError, ContextError
from tensorsmith.text.cache import Cache, Logits
from tensorsmith.text.sampling import Sampler, require_within
from tensorsmith.text.session import PIECE_TOKENS, Session, feed_together, resume

if TYPE_CHECKING:
    from tensorsmith.text.tokenizer import Decoder


class Ending:
    """What ends a reply. Text that may turn out to be a stop string waits here."""

    def __init__(
        self, max_tokens: int | None, tokens: Sequence[int], strings: str | Sequence[str]
    ) -> None:
        self.max_tokens, self.tokens = max_tokens, tokens
        self._strings = [strings] if isinstance(strings, str) else list(strings)
        self._held = ""
        if max_tokens is not None:
            require_within("max_tokens", max_tokens, Integral, 1, 2**31)
        if not all(isinstance(string, str) and string for string in self._strings):
            raise ArgumentError(f"stop takes strings that are not empty, got {strings!r}")

    def release(self, piece: str, *, is_last: bool) -> tuple[str, bool]:
        """The text that is now certain, and whether a stop string follows it."""
        text = self._held + piece
        if found := [at for string in self._strings if (at := text.find(string)) >= 0]:
            return text[: min(found)], True
        doubtful = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._strings)
        )
        end = len(text) if is_last else next(doubtful, len(text))
        self._held = text[end:]
        return text[:end], False


class Reply(Iterator[str]):
    """Gives pieces of text, and computes each when it is asked for.

    `text` and `tokens` are what it has generated so far. `finish_reason` becomes "stop" at a stop
    token or string, and "length" at `max_tokens`. `cached_tokens` of the `prompt` were reused.
    """

    def __init__(
        self, cache: Cache, prompt: list[int], sampler: Sampler, decoder: Decoder, ending: Ending
    ) -> None:
        if len(prompt) >= cache.context:
            raise ContextError(
                f"the prompt has {len(prompt)} tokens, "
                f"which leaves no room in the context of {cache.context}"
            )
        self._cache, self._sampler, self._decoder, self._ending = cache, sampler, decoder, ending
        self.prompt = prompt
        self.cached_tokens = 0
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: Literal["stop", "length"] | None = None

    def __next__(self) -> str:
        while not self.finish_reason:
            if len(self.prompt) + len(self.tokens) == self._cache.context:
                raise ContextError(f"the context of {self._cache.context} tokens is full")
            if piece := advance([self])[0]:
                return piece
        raise StopIteration

    @cached_property
    def _session(self) -> Session:
        """Made late, when others may have read more of the prompt. Its last token gives logits."""
        session = resume(self._cache, self.prompt[:-1])
        self.cached_tokens = len(session._tokens)
        return session

    def _unread(self) -> list[int]:
        start = len(self._session._tokens)
        return self.prompt[start : start + PIECE_TOKENS] or self.tokens[start - len(self.prompt) :]

    def _continue(self, logits: Logits) -> str:
        if len(self._session._tokens) < len(self.prompt):
            return ""
        self.tokens.append(token := self._sampler.draw(logits))
        is_stop = token in self._ending.tokens
        is_last = is_stop or len(self.tokens) == self._ending.max_tokens
        piece = "" if is_stop else self._decoder.add(token)
        piece += self._decoder.finish() if is_last else ""
        piece, is_cut = self._ending.release(piece, is_last=is_last)
        self.text += piece
        self.finish_reason = "stop" if is_stop or is_cut else "length" if is_last else None
        return piece


def advance(replies: Sequence[Reply]) -> list[str]:
    """One call of the model: a token for each reply, or a piece of the prompt of a single one."""
    sessions, rows = [one._session for one in replies], [one._unread() for one in replies]
    return list(map(Reply._continue, replies, feed_together(sessions, rows)))
