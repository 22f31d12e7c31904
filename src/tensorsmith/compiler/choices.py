"""The decisions that schedules and passes leave open to a tuner."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

# For the key of each kernel or convolution, the options that replace its defaults.
Tuning: TypeAlias = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class Choices:
    """Code asks for each decision by name, and gets its own default unless `given` says otherwise.

    Afterwards `offered` holds the options of every decision that came up, the default first.
    No option changes a result beyond rounding.
    """

    given: Mapping[str, int] = field(default_factory=dict)
    offered: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def pick(self, name: str, default: int, others: Iterable[int]) -> int:
        options = tuple(dict.fromkeys([default, *others]))
        self.offered.setdefault(name, options)
        return self.given[name] if self.given.get(name) in options else default


@dataclass(frozen=True)
class Decisions:
    """The choices of a whole model. Afterwards `asked` holds those of every key that came up."""

    given: Tuning = field(default_factory=dict)
    asked: dict[str, Choices] = field(default_factory=dict, repr=False)

    def about(self, key: str) -> Choices:
        return self.asked.setdefault(key, Choices(self.given.get(key, {})))
