"""From text to tokens and back, with the `tokenizers` package."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from tensorsmith.common.errors import ArgumentError, MissingPackageError, ModelError

try:
    import tokenizers
    from tokenizers import decoders, pre_tokenizers
except ImportError:
    raise MissingPackageError("text", "tokenizers", extra="text") from None

# Unicode keeps this for a program's own use. It is removed after special tokens were looked for.
_BREAK = "\ufdd0"


class Tokenizer:
    def __init__(self, compressed: bytes) -> None:
        try:
            self._inner = inner = tokenizers.Tokenizer.from_buffer(zlib.decompress(compressed))
        except (ValueError, zlib.error) as error:
            raise ModelError(f"cannot read the model's tokenizer: {error}") from None
        # A checkpoint may have been saved with these on.
        inner.no_truncation()
        inner.no_padding()
        steps = [pre_tokenizers.Split(_BREAK, "removed"), inner.pre_tokenizer]
        inner.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        added = inner.get_added_tokens_decoder().values()
        self._special = [token.content for token in added if token.special]

    def plain(self, text: str) -> str:
        """`text`, in which `encode` will find no special token."""
        for special in self._special:
            text = text.replace(special, special[0] + _BREAK + special[1:])
        return text

    def encode(self, text: str, *, framed: bool) -> list[int]:
        """With `framed`, between the tokens that the model expects around any text."""
        try:
            text.encode()
        except UnicodeError as error:
            raise ArgumentError(f"the text is not valid Unicode: {error}") from None
        return list(self._inner.encode(text, add_special_tokens=framed).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode(tokens, skip_special_tokens=True))


class Decoder:
    """Turns tokens into whole characters, one token at a time."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        """What the text comes `after` decides whether it begins with a space."""
        self._tokenizer = tokenizer
        self._held: list[int] = []
        if not self._restart(after):
            self._restart([])

    def add(self, token: int) -> str:
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer._inner, token)
        except Exception:  # It has no type. A stray byte spoils the decoding of those before it.
            text = self._restart(self._held)
        if text:
            self._held = []
        return text or ""

    def finish(self) -> str:
        """What was held back, without a last character that is incomplete."""
        return self._tokenizer.decode(self._held).rstrip("\ufffd")

    def _restart(self, tokens: Sequence[int]) -> str | None:
        self._stream = decoders.DecodeStream(skip_special_tokens=True)
        return self._stream.step(self._tokenizer._inner, tokens)
