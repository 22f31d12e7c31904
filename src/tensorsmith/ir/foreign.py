"""Code that another compiler made, which a program calls and its library holds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol


class ForeignCode(Protocol):
    """Functions of the C type `int32_t (const TSValue* arguments, int32_t count, TSError*)`.

    The name of each stands for its contents, so the text of a program says all that it does. Both
    methods take the back end's toolchain, and give files in its folder.
    """

    def objects(self, toolchain: Any) -> Sequence[Path]:
        """The code, with no global symbol but those functions."""

    def libraries(self, toolchain: Any) -> Sequence[Path]:
        """The parts of the system's C library, from which the objects may import."""
