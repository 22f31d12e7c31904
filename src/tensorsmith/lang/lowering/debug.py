"""The debug build, which trusts no proof and checks every access."""

from __future__ import annotations

from dataclasses import replace

from tensorsmith.ir.build import all_of, as_index, cast
from tensorsmith.ir.dtype import INT64
from tensorsmith.ir.expr import Binary, Checked, Expr, Load
from tensorsmith.ir.program import Kernel
from tensorsmith.ir.stmt import NOTHING, Prefetch, verbatim
from tensorsmith.ir.traverse import map_accesses, rewrite_stmt


def check_accesses(kernel: Kernel) -> Kernel:
    """`kernel`, failing with the tensor and the index at the first access that is out of range."""
    body = rewrite_stmt(kernel.body, lambda stmt: NOTHING if isinstance(stmt, Prefetch) else stmt)
    return replace(kernel, body=map_accesses(body, _checked))


def _checked(load: Load) -> Load:
    if not load.indices:
        return load
    shape = tuple(map(as_index, load.buffer.shape))
    slots = ", ".join(["{}"] * len(shape))
    message = f"{verbatim(load.buffer.name)}[{slots}] is out of range for the sizes [{slots}]"
    inside = all_of(*map(_within, load.indices, shape))
    first = Checked(load.indices[0], inside, "IndexError", message, (*load.indices, *shape))
    return Load(load.buffer, (first, *load.indices[1:]))


def _within(index: Expr, size: Expr) -> Expr:
    # The simplifier reasons only about indices, so it cannot remove a comparison of data.
    position = cast(INT64, index)
    return Binary("&", position >= 0, position < cast(INT64, size))
