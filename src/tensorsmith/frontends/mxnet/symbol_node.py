"""An MXNet node as a converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from tensorsmith.common.errors import ModelError, UnsupportedError
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.graph.sizing import Sizing

T = TypeVar("T")

_REQUIRED: Any = object()
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Node:
    """MXNet writes every attribute as text, in the way of the language that built the model."""

    attributes: Mapping[str, str]
    inputs: Sequence[Value]
    sizing: Sizing
    _read: set[int] = field(default_factory=set, init=False)

    def input(self, position: int) -> Value:
        if position >= len(self.inputs):
            raise ModelError(f"input {position} is missing")
        self._read.add(position)
        return self.inputs[position]

    def all_inputs(self) -> list[Value]:
        """One or more."""
        return list(map(self.input, range(max(len(self.inputs), 1))))

    def unread(self) -> list[Value]:
        return [x for at, x in enumerate(self.inputs) if at not in self._read]

    def text(self, name: str, default: Any = _REQUIRED) -> str:
        return self._parse(name, default, str)

    def flag(self, name: str, default: bool = False) -> bool:
        return self._parse(name, default, lambda text: _FLAGS[text.lower()])

    def integer(self, name: str, default: Any = _REQUIRED) -> int:
        return self._parse(name, default, _integer)

    def real(self, name: str, default: Any = _REQUIRED) -> float:
        return self._parse(name, default, float)

    def integers(self, name: str, default: Any = _REQUIRED) -> list[int]:
        """An empty list stands for the default too."""
        found = self._parse(name, default, lambda text: list(map(_integer, _items(text))))
        return found if found or default is _REQUIRED else default

    def bounds(self, name: str) -> list[int | None]:
        """A list in which some integers are left open."""
        return self._parse(
            name, [], lambda text: [None if x == "None" else _integer(x) for x in _items(text)]
        )

    def choice(self, name: str, options: Mapping[str, T], default: Any = _REQUIRED) -> T:
        text = self.text(name, default)
        if text not in options:
            raise UnsupportedError(f"{name}={text!r} is not supported")
        return options[text]

    def refuse(self, *flags: str) -> None:
        for name in filter(self.flag, flags):
            raise UnsupportedError(f"{name}=True is not supported")

    def _parse(self, name: str, default: Any, parse: Callable[[str], T]) -> T:
        text = self.attributes.get(name, "None")
        if text == "None":
            if default is _REQUIRED:
                raise ModelError(f"the attribute {name!r} is missing")
            return default  # type: ignore[no-any-return]
        try:
            return parse(text)
        except (ValueError, KeyError):
            raise ModelError(f"the attribute {name!r} cannot be {text!r}") from None


def _integer(text: str) -> int:
    return int(text.removesuffix("L"))  # as Python 2 wrote them


def _items(text: str) -> list[str]:
    return text.strip("()[] ").replace(",", " ").split()


Converter: TypeAlias = Callable[[Node], Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str) -> Callable[[Converter], Converter]:
    """Register a function that gives a node's result, or a list of its results."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(ops, converter))
        return converter

    return register
