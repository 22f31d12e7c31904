"""Checks of a whole shape, and of a choice among names."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tensorsmith.common.errors import ArgumentError
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ops.operator import require_equal
from tensorsmith.compiler.ops.validate import Shaped, require_rank


def require_shape(x: Shaped | None, shape: Sequence[Dim], what: str) -> None:
    """An operand that is omitted passes."""
    if x is not None:
        require_rank(x, what, len(shape))
        for at, (found, wanted) in enumerate(zip(x.shape, shape, strict=True)):
            require_equal(found, wanted, f"axis {at} of {what}")


def require_choice(value: object, choices: Collection[str], what: str) -> None:
    if value not in choices:
        raise ArgumentError(f"{what} cannot be {value!r}", hint=f"use one of {', '.join(choices)}")
