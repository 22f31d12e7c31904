"""OpenAI's requests, answers and errors."""

from __future__ import annotations

import secrets
import time
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from tensorsmith.text.model import Messages
from tensorsmith.text.reply import Reply

Json = dict[str, Any]

# What we do not offer passes only with a value that asks for nothing.
_NEUTRAL: Json = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "n": 1,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "store": False,
    "suffix": "",
    "tool_choice": "none",
    "tools": [],
    # In a message that a client got from a server.
    "annotations": [],
    "tool_calls": [],
}


class Refusal(Exception):
    """An HTTP status, and a `body` in the form that OpenAI's clients read."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _asks_nothing(name: str, value: object) -> bool:
    neutral = _NEUTRAL.get(name)
    # To Python 0 is False, but `logprobs: 0` asks for those of the chosen tokens.
    return value is None or (value == neutral and (value is False) == (neutral is False))


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_neutral(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if not _asks_nothing(name, value)}


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Request(_Strict):
    """What both endpoints take. `Model.generate` checks the ranges that are not OpenAI's own."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: Annotated[list[str], Field(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None  # It names the sender, and asks for nothing.

    usual_tokens: ClassVar[int | None] = None  # without `max_tokens`
    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # of a whole answer, and of a chunk

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = max(error.errors(), key=lambda one: len(one["loc"]))
            place = ".".join(map(str, first["loc"])) or "the body"
            param = str(first["loc"][0]) if first["loc"] else None
            if first["type"] == "extra_forbidden":
                message = f"this server does not support {place}"
                raise Refusal(400, message, param=param, code="unsupported_parameter") from None
            raise Refusal(400, f"{place}: {first['msg']}", param=param) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def options(self) -> Json:
        """For `Model.generate`."""
        names = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop"}
        return self.model_dump(include=names)

    def source(self) -> str | list[int] | Messages:
        raise NotImplementedError

    def content(self, text: str, *, is_first: bool) -> Json:
        """`text` as part of a choice."""
        raise NotImplementedError


class CompletionRequest(Request):
    prompt: str | list[int]

    usual_tokens = 16
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, prompt: Any) -> Any:
        match prompt:
            case [str() | list() as only]:
                return only
            case [str() | list(), *_]:
                raise ValueError("this server takes one prompt in a request")
        return prompt

    def source(self) -> str | list[int]:
        return self.prompt

    def content(self, text: str, *, is_first: bool) -> Json:
        return {"text": text}


class _Part(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_Part]

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def plain(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class ChatRequest(Request):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None

    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        limits = filter(None, (self.max_tokens, self.max_completion_tokens))
        self.max_tokens = min(limits, default=None)
        return self

    def source(self) -> Messages:
        return [message.plain() for message in self.messages]

    def content(self, text: str, *, is_first: bool) -> Json:
        role = {"role": "assistant"} if is_first else {}
        return {"delta" if self.stream else "message": {**role, "content": text}}


class Answer:
    """The objects that answer one request: a whole one, or chunks."""

    def __init__(self, request: Request, reply: Reply, model: str) -> None:
        self._request, self._reply = request, reply
        self._is_first = True
        self._head = {
            "id": f"{request.prefix}-{secrets.token_hex(12)}",
            "object": request.kinds[request.stream],
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, text: str) -> Json:
        return {**self.chunk(text, self._reply.finish_reason), "usage": self._usage()}

    def chunk(self, text: str, finish_reason: str | None = None) -> Json:
        content = self._request.content(text, is_first=self._is_first)
        self._is_first = False
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        return {**self._head, "choices": [choice]}

    def last_chunks(self) -> list[Json]:
        chunks = [self.chunk("", self._reply.finish_reason)]
        if self._request.stream_options.include_usage:
            chunks.append({**self._head, "choices": [], "usage": self._usage()})
        return chunks

    def _usage(self) -> Json:
        read, written = len(self._reply.prompt), len(self._reply.tokens)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": self._reply.cached_tokens},
        }
