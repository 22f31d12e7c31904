"""Plans one arena for all the values that kernels hand to each other.

The arena is a row of slots, and values that are never alive together share one. A slot is as
large as its largest value, so the plan holds for whatever the open sizes turn out to be.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from tensorsmith.graph.fusion import Group
from tensorsmith.graph.graph import Value
from tensorsmith.ir.expr import Dim
from tensorsmith.ir.sizes import estimate, larger, product, round_up

ALIGNMENT = 64
# How many free slots are compared, which keeps planning linear in the size of the graph.
_CANDIDATES = 16


@dataclass
class Plan:
    """`slots` are sizes in bytes. `owners` maps each alias to the value whose bytes it is."""

    slots: list[Dim] = field(default_factory=list)
    places: dict[Value, int] = field(default_factory=dict)
    owners: dict[Value, Value] = field(default_factory=dict)

    def owner(self, value: Value) -> Value:
        return self.owners.get(value, value)


def plan_memory(groups: Sequence[Group], external: Set[Value]) -> Plan:
    """Place the outputs of `groups`, except those in `external`, whose memory is the caller's."""
    plan = Plan()
    last_use: dict[Value, Group] = {}
    for group in groups:
        if group.is_alias:
            plan.owners[group.outputs[0]] = plan.owner(group.inputs[0])
        for value in (*group.inputs, *group.outputs):
            last_use[plan.owner(value)] = group
    free: list[int] = []
    for group in groups:
        for value in () if group.is_alias else group.outputs:
            if value not in external:
                size = round_up(product(value.shape) * value.dtype.size, ALIGNMENT)
                plan.places[value] = _take_slot(plan.slots, free, size)
        for value in dict.fromkeys(map(plan.owner, (*group.inputs, *group.outputs))):
            if last_use[value] is group and value in plan.places:
                free.append(plan.places[value])
    return plan


def _take_slot(slots: list[Dim], free: list[int], size: Dim) -> int:
    """The free slot that must grow least. Of equals, the last freed is the likeliest to be cached."""
    if not free:
        slots.append(size)
        return len(slots) - 1
    needed = estimate(size)
    candidates = free[: -_CANDIDATES - 1 : -1]
    slot = min(candidates, key=lambda at: max(needed - estimate(slots[at]), 0))
    del free[-1 - candidates.index(slot)]
    slots[slot] = larger(slots[slot], size)
    return slot
