"""Schedules and lowers the groups of a graph. Equal groups share one kernel."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from tensorsmith.choices import Decisions
from tensorsmith.errors import originating_in
from tensorsmith.graph.fusion import Group
from tensorsmith.graph.layout import Layouts
from tensorsmith.ir.build import as_condition
from tensorsmith.ir.expr import Axis, Var
from tensorsmith.ir.names import Names
from tensorsmith.ir.program import Kernel
from tensorsmith.ir.sizes import product
from tensorsmith.ir.stmt import If
from tensorsmith.lang.lowering.lower import lower
from tensorsmith.lang.printer import format_tensors
from tensorsmith.lang.schedule import Schedule
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.packed import packed_matmul
from tensorsmith.schedules.auto import schedule_for
from tensorsmith.schedules.gpu.auto import gpu_schedule
from tensorsmith.schedules.machine import Machine
from tensorsmith.target import Target


@dataclass(frozen=True, eq=False)
class Scheduled:
    """A kernel, the tensors that define it, and the groups that it serves, in order."""

    key: str
    kernel: Kernel
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    groups: list[Group] = field(default_factory=list)


class KernelTable:
    def __init__(self, target: Target, decisions: Decisions | None = None) -> None:
        self._target = target
        self._decisions = decisions or Decisions()
        self._names = Names()
        self._sizes = Names()
        self._by_structure: dict[Hashable, Scheduled] = {}
        self.scheduled: dict[str, Scheduled] = {}
        self.definitions: dict[str, str] = {}

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(entry.kernel for entry in self.scheduled.values())

    @property
    def origins(self) -> dict[str, list[str]]:
        """The operators that each kernel computes, as messages name them."""
        return {
            entry.kernel.name: [node.origin for group in entry.groups for node in group.nodes]
            for entry in self.scheduled.values()
        }

    def kernel_for(self, group: Group, layouts: Layouts) -> Kernel:
        """A kernel that takes the group's inputs, then its outputs, then sizes."""
        structure = group.structure(layouts)
        if structure not in self._by_structure:
            self._by_structure[structure] = self._schedule(group, layouts)
        self._by_structure[structure].groups.append(group)
        return self._by_structure[structure].kernel

    def _schedule(self, group: Group, layouts: Layouts) -> Scheduled:
        inputs, outputs = group.define(layouts)
        text = format_tensors([*inputs, *outputs], _KernelNames(self._sizes))
        key = kernel_key(text)
        if key not in self.scheduled:
            name = self._names.fresh("_".join(node.operator.name for node in group.nodes[:4]))
            with originating_in((group.anchor or group.nodes[-1]).origin):
                kernel = lower(self._default_schedule(outputs, key), [*inputs, *outputs], name)
                kernel = self._with_case_of_one_row(kernel, group, inputs, outputs)
            self.scheduled[key] = Scheduled(key, kernel, inputs, outputs)
            self.definitions[name] = text
        return self.scheduled[key]

    def _with_case_of_one_row(
        self, kernel: Kernel, group: Group, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Kernel:
        """A decoder of open length mostly takes one token, for which other loops are faster."""
        if self._target.gpu or [node.operator for node in group.anchors] != [packed_matmul]:
            return kernel
        left, panels = group.anchors[0].inputs
        rows, processor = product(left.shape[:-1]), self._target.processor
        if isinstance(rows, int) or panels.data is None or panels.data.nbytes < processor.l2_bytes:
            return kernel
        schedule = schedule_for(outputs, Machine(processor, one_row=True))
        special = lower(schedule, [*inputs, *outputs], kernel.name)
        return replace(kernel, body=If(as_condition(rows == 1), special.body, kernel.body))

    def _default_schedule(self, outputs: Sequence[Tensor], key: str) -> Schedule:
        if self._target.gpu:
            return gpu_schedule(outputs, self._target.gpu)
        return schedule_for(outputs, Machine(self._target.processor, self._decisions.about(key)))


def kernel_key(definition: str) -> str:
    """What a kernel is known by, in a table and in a tuning log."""
    return hashlib.sha256(definition.encode()).hexdigest()[:32]


class _KernelNames(Names):
    """Starts afresh for each kernel, except that an open size has one name in all of them."""

    def __init__(self, sizes: Names) -> None:
        super().__init__()
        self._sizes = sizes

    def of(self, thing: object, wish: str) -> str:
        is_size = isinstance(thing, Var) and not isinstance(thing, Axis) and thing.start is not None
        return f"${self._sizes.of(thing, wish)}" if is_size else super().of(thing, wish)
