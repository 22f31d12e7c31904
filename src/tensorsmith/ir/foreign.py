"""Code that another compiler made, which a program calls and its library holds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol


class ForeignCode(Protocol):
    """Functions of the C type `int32_t (const TSValue* arguments, int32_t count, TSError*)`.

    The name of each stands for its contents, so the text of a program says all that it does. The
    methods that take the back end's toolchain give files in its folder.
    """

    def on_cuda(self, name: str) -> str | None:
        """The twin of a function that takes CUDA's memory, and then a stream, if it has one."""

    def objects(self, toolchain: Any) -> Sequence[Path]:
        """The code, with no global symbol but those functions."""

    def libraries(self, toolchain: Any) -> Sequence[Path]:
        """The parts of the system's C library, from which the objects may import."""
