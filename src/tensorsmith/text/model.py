"""A compiled language model, and conversations with it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, LibraryError
from tensorsmith.common.files import StrPath
from tensorsmith.runtime.module import Module, load_module
from tensorsmith.text.cache import Cache
from tensorsmith.text.reply import Ending, Reply
from tensorsmith.text.sampling import Sampler, Sampling, require_within
from tensorsmith.text.session import Session, checked

if TYPE_CHECKING:
    from tensorsmith.text.template import Template
    from tensorsmith.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, str]]


def load(path: StrPath, *, threads: int | None = None, context: int | None = None) -> Model:
    """Load a language model's library. `context` lowers the most tokens that a session holds."""
    return Model(load_module(path, threads=threads), context=context)


def text_metadata(module: Module) -> str | None:
    """The JSON that only a language model's library has."""
    return described_text(module._image.description)


def described_text(description: Mapping[str, Any]) -> str | None:
    source = description.get("source") or {}
    found: str | None = source.get("metadata", {}).get("text")
    return found if found and found.startswith("{") and '"page_tokens"' in found else None


class Model:
    """Has a `name`, and a `context`: the most tokens that a session holds. Threads may share it."""

    def __init__(self, module: Module, *, context: int | None = None) -> None:
        if not (metadata := text_metadata(module)):
            raise LibraryError(
                "this library is not a language model",
                hint="compile one from a hub name, or from a folder with config.json",
            )
        self._module, self._about = module, json.loads(metadata)
        if "speech" in self._about:
            hint = "use `tensorsmith transcribe`, or text.load_transcriber"
            raise LibraryError("this library transcribes speech, and continues no text", hint=hint)
        self.name: str = self._about["name"]
        self.context: int = self._about["context"] if context is None else context
        require_within("context", self.context, Integral, 1, self._about["context"])
        self._cache = Cache(module["main"], self._about["page_tokens"], self.context)

    def __repr__(self) -> str:
        return f"<tensorsmith.text.Model {self.name!r}>"

    def session(self) -> Session:
        """An empty sequence, to feed with tokens."""
        return Session(self._cache)

    def encode(self, prompt: str | Messages) -> list[int]:
        """The tokens of a text, or of messages in the chat template.

        In a text, the name of a special token is that token. In a message it stays text.
        """
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt, framed=True)
        messages = [self._plain(message) for message in prompt]
        return self._tokenizer.encode(self._template.render(messages), framed=False)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`, without the special ones."""
        tokens = list(tokens)
        return self._tokenizer.decode(tokens and checked(tokens, self._cache.vocabulary))

    def generate(
        self,
        prompt: str | Messages | Iterable[int],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
    ) -> Reply:
        """Continue a text or tokens, or answer messages. What is None is as in the checkpoint."""
        from tensorsmith.text.tokenizer import Decoder

        given = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
        }
        chosen = {name: value for name, value in given.items() if value is not None}
        sampling = Sampling(**self._about["sampling"] | chosen, seed=seed)
        ending = Ending(max_tokens, self._about["stop_tokens"], stop)
        items: Any = prompt
        is_chat = isinstance(prompt, Sequence) and any(isinstance(x, Mapping) for x in items[:1])
        if is_chat or isinstance(prompt, str):
            items = self.encode(items)
        tokens = checked(items, self._cache.vocabulary)
        decoder = Decoder(self._tokenizer, after=() if is_chat else tokens)
        return Reply(self._cache, tokens, Sampler(sampling, tokens), decoder, ending)

    def chat(self, system: str | None = None) -> Chat:
        """A new conversation, which `system` may instruct."""
        _ = self._tokenizer, self._template  # A model that cannot chat fails now.
        return Chat(self, [] if system is None else [{"role": "system", "content": system}])

    def _plain(self, message: Mapping[str, str]) -> dict[str, str]:
        is_whole = isinstance(message, Mapping) and {"role", "content"} <= message.keys()
        if not is_whole or not all(isinstance(value, str) for value in message.values()):
            raise ArgumentTypeError(
                f"a message is a dict of strings with a role and content, got {message!r:.80}"
            )
        return {key: self._tokenizer.plain(value) for key, value in message.items()}

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if "tokenizer" not in self._module.functions:
            raise ArgumentError(
                f"{self.name} was compiled without a tokenizer, so it takes no text",
                hint="feed tokens to a session, or compile a checkpoint that has tokenizer.json",
            )
        from tensorsmith.text.tokenizer import Tokenizer

        return Tokenizer(self._module["tokenizer"]())

    @cached_property
    def _template(self) -> Template:
        if not self._about["chat_template"]:
            raise ArgumentError(
                f"{self.name} has no chat template", hint="let it continue a text instead"
            )
        from tensorsmith.text.template import Template

        return Template(self._about["chat_template"], self._about["special_tokens"])


class Chat:
    """Made by `Model.chat`. Each turn reads only what is new."""

    def __init__(self, model: Model, messages: Messages) -> None:
        self._model, self._earlier = model, messages
        self._reply: Reply | None = None

    @property
    def messages(self) -> list[Mapping[str, str]]:
        """The conversation so far. A reply counts as far as it was read."""
        last = [{"role": "assistant", "content": self._reply.text}] if self._reply else []
        return [*self._earlier, *last]

    def say(self, text: str, **options: Any) -> Reply:
        """Add the user's message. Takes the options of `Model.generate`."""
        messages = [*self.messages, {"role": "user", "content": text}]
        reply = self._model.generate(messages, **options)
        _ = reply._session  # It takes over the cache while the last reply still holds it.
        self._earlier, self._reply = messages, reply
        return reply
