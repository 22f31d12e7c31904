"""Buffers: the memory that loads and stores name."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from tensorsmith.compiler.ir.dtype import DType
from tensorsmith.compiler.ir.expr import Dim

# "local" is private to a thread and meant for registers; "shared" to a block of GPU threads.
Scope = Literal["global", "shared", "local"]


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense row-major array, distinct from all others."""

    name: str
    dtype: DType
    shape: tuple[Dim, ...]
    scope: Scope = "global"
    device: str = "cpu"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> Dim:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.elements * self.dtype.size
