"""Reads nested dicts that users write, so that every complaint names its key."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError

T = TypeVar("T")

_MISSING: Any = object()
_KINDS = {bool: "True or False", int: "an integer", float: "a number", str: "a string"}


@dataclass(frozen=True)
class Field:
    """`value`, which the user would reach by the expression `path`."""

    value: Any
    path: str

    def __contains__(self, key: str) -> bool:
        return key in self._mapping()

    def __getitem__(self, key: str) -> Field:
        if key not in self:
            raise ArgumentError(f"{self.path} lacks the key {key!r}")
        return self.get(key, _MISSING)

    def get(self, key: str, default: Any) -> Field:
        return Field(self._mapping().get(key, default), f"{self.path}[{key!r}]")

    def with_keys(self, *known: str) -> Field:
        """This dict, if it has no other keys."""
        for key in self._mapping():
            if key not in known:
                raise ArgumentError(
                    f"{self.path} has the unknown key {key!r}", hint=suggest(key, known)
                )
        return self

    def entries(self) -> dict[Any, Field]:
        return {key: self[key] for key in self._mapping()}

    def items(self) -> list[Field]:
        if not isinstance(self.value, list | tuple):
            raise self.mistyped("a list")
        return [Field(item, f"{self.path}[{at}]") for at, item in enumerate(self.value)]

    def of(self, kind: type[T]) -> T:
        """The value, which is a bool, an int, a float or a str."""
        accepted = (int, float) if kind is float else kind
        if not isinstance(self.value, accepted) or isinstance(self.value, bool) != (kind is bool):
            raise self.mistyped(_KINDS[kind])
        return kind(self.value)  # type: ignore[call-arg]

    def at_least(self, least: T) -> T:
        """The value, which is a number of the type of `least`."""
        number = self.of(type(least))
        if not self.value >= least:
            raise self.wrong(f"it must be at least {least}")
        return number

    def among(self, choices: Collection[str]) -> str:
        if self.of(str) not in choices:
            raise self.wrong(suggest(self.value, choices))
        return str(self.value)

    def wrong(self, hint: str) -> ArgumentError:
        return ArgumentError(f"{self.path} cannot be {reprlib.repr(self.value)}", hint=hint)

    def mistyped(self, wanted: str) -> ArgumentTypeError:
        return ArgumentTypeError(f"{self.path} must be {wanted}, got {reprlib.repr(self.value)}")

    def _mapping(self) -> Mapping[Any, Any]:
        if not isinstance(self.value, Mapping):
            raise self.mistyped("a dict")
        return self.value


def suggest(given: object, known: Collection[str]) -> str:
    if close := difflib.get_close_matches(str(given), known, n=1, cutoff=0.75):
        return f"did you mean {close[0]!r}?"
    return f"use one of {', '.join(known)}" if known else "there are none"
