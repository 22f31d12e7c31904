"""Schedules and lowers the groups of a graph. Equal groups share one kernel."""

from __future__ import annotations

import hashlib

from tensorsmith.errors import originating_in
from tensorsmith.graph.fusion import Group
from tensorsmith.graph.layout import Layouts
from tensorsmith.ir.expr import Axis, Var
from tensorsmith.ir.names import Names
from tensorsmith.ir.program import Kernel
from tensorsmith.lang.lowering.lower import lower
from tensorsmith.lang.printer import format_tensors
from tensorsmith.schedules.auto import auto_schedule
from tensorsmith.target import Target


class KernelTable:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._kernels: dict[bytes, Kernel] = {}
        self._names = Names()
        self._sizes = Names()
        self.definitions: dict[str, str] = {}

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(self._kernels.values())

    def kernel_for(self, group: Group, layouts: Layouts) -> Kernel:
        """A kernel that takes the group's inputs, then its outputs, then sizes."""
        inputs, outputs = group.define(layouts)
        text = format_tensors([*inputs, *outputs], _KernelNames(self._sizes))
        key = hashlib.sha256(text.encode()).digest()
        if key not in self._kernels:
            name = self._names.fresh("_".join(node.operator.name for node in group.nodes[:4]))
            with originating_in((group.anchor or group.nodes[-1]).origin):
                schedule = auto_schedule(outputs, self._target)
                self._kernels[key] = lower(schedule, [*inputs, *outputs], name)
            self.definitions[name] = text
        return self._kernels[key]


class _KernelNames(Names):
    """Starts afresh for each kernel, except that an open size has one name in all of them."""

    def __init__(self, sizes: Names) -> None:
        super().__init__()
        self._sizes = sizes

    def of(self, thing: object, wish: str) -> str:
        is_size = isinstance(thing, Var) and not isinstance(thing, Axis) and thing.start is not None
        return f"${self._sizes.of(thing, wish)}" if is_size else super().of(thing, wish)
