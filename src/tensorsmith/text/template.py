"""A checkpoint's chat template, rendered as transformers does, and trusted with nothing."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from tensorsmith.common.errors import ArgumentError, MissingPackageError, ModelError

try:
    from jinja2 import TemplateError, ext, nodes, parser, sandbox, utils
except ImportError:
    raise MissingPackageError("a chat", "jinja2", extra="text") from None


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        functions = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
            "dict": lambda *items, **named: dict(*items, **named),  # A type offers too much.
            "namespace": _Namespace,
        }
        try:
            self._template = environment.from_string(source, {**special_tokens, **functions})
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise ModelError(f"cannot read the model's chat template: {error}") from None

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The conversation, up to where the assistant's next message begins."""
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except ArgumentError:
            raise
        except Exception as error:
            raise ModelError(f"the model's chat template failed: {error}") from None


def _refuse(reason: str) -> NoReturn:
    raise ArgumentError(f"the model's chat template refuses these messages: {reason}")


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(utils.Namespace):
    """Has no special methods of the template's, which filters would call outside the sandbox."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") and name != "__class__":
            raise AttributeError(name)
        return super().__getattribute__(name)
