"""Distinct, printable names for variables and buffers."""

from __future__ import annotations

import re
from collections.abc import Iterable


class Names:
    """Gives each thing an ASCII identifier of its own, close to the name that it asks for."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._given: dict[object, str] = {}
        self._attempts: dict[str, int] = {}

    def of(self, thing: object, wish: str) -> str:
        """The name of `thing`, chosen now if it has none."""
        name = self._given.get(thing)
        if name is None:
            name = self._given[thing] = self.fresh(wish)
        return name

    def fresh(self, wish: str) -> str:
        name = stem = self.spell(wish)
        while name in self._taken:
            self._attempts[stem] = self._attempts.get(stem, 0) + 1
            name = f"{stem}_{self._attempts[stem]}"
        self._taken.add(name)
        return name

    def spell(self, wish: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_")[-48:].lstrip("_")
        return stem if stem[:1].isalpha() else f"v{stem}"
