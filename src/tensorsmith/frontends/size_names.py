"""Tells the name of a size from what merely says that a size is open."""

from __future__ import annotations

from collections.abc import Iterable
from string import punctuation, whitespace

_PLACEHOLDERS = {"", "any", "dyn", "dynamic", "n/a", "nan", "nil", "none", "null"}
_PLACEHOLDERS |= {"undefined", "unk", "unknown", "unspecified", "variable"}


def is_placeholder(size: object) -> bool:
    """Whether `size` is such as "None", "?", "*" or "-1". Two of these need not be equal."""
    if not isinstance(size, str):
        return False
    word = size.strip(punctuation + whitespace).lower()
    return word in _PLACEHOLDERS or word.isdecimal()


def untied(name: str, shape: Iterable[int | str]) -> tuple[int | str, ...]:
    """The shape of the input `name`, with a name of its own for each placeholder."""
    return tuple(f"{name}.{at}" if is_placeholder(n) else n for at, n in enumerate(shape))
