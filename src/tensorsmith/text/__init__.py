"""Runs compiled language models: tokenizing, sampling and the loop."""

from tensorsmith.common.errors import ContextError
from tensorsmith.text.model import Chat, Model, load
from tensorsmith.text.reply import Reply
from tensorsmith.text.session import Session
from tensorsmith.text.transcriber import Transcriber, load_transcriber

__all__ = [
    "Chat",
    "ContextError",
    "Model",
    "Reply",
    "Session",
    "Transcriber",
    "load",
    "load_transcriber",
]
