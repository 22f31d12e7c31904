"""The indices of GPU blocks and threads, to which loops can be bound."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorsmith.common.errors import ArgumentError
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import normal

_TAGS = (*(f"{level}Idx.{d}" for level in ("block", "thread") for d in "xyz"), "vthread")


@dataclass(frozen=True, eq=False)
class ThreadAxis:
    """With an `extent`, only a loop of that extent can be bound to it."""

    tag: str
    extent: Dim | None = None

    @property
    def is_block(self) -> bool:
        return self.tag.startswith("block")

    @property
    def is_virtual(self) -> bool:
        return self.tag == "vthread"

    def __repr__(self) -> str:
        dom = f"(0, {self.extent}), " if isinstance(self.extent, int) else ""
        return f"te.thread_axis({dom}{self.tag!r})"


def thread_axis(dom: Any = None, tag: str = "", name: str = "") -> ThreadAxis:
    """An index such as "blockIdx.x", "threadIdx.y" or "vthread", for `Stage.bind`. The tag may
    follow a range, `(0, extent)`. `name` is accepted as in TVM, and not used."""
    if isinstance(dom, str):
        dom, tag = None, dom
    if tag not in _TAGS:
        raise ArgumentError(f"there is no thread axis {tag!r}", hint=f"use {', '.join(_TAGS)}")
    if dom is None:
        return ThreadAxis(tag)
    if not (isinstance(dom, tuple | list) and len(dom) == 2 and type(dom[0]) is int and not dom[0]):
        raise ArgumentError(f"the range of {tag} must be (0, extent), got {dom!r}")
    return ThreadAxis(tag, normal(dom[1]))
