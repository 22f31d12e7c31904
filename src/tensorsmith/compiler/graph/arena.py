"""Plans one arena for all the values that kernels hand to each other.

The arena is a row of slots, and values that are never alive together share one. A slot is as
large as its largest value, so the plan holds for whatever the open sizes turn out to be. A value
whose size depends on data gets a block instead, which grows once that size is known. Blocks are
shared in the same way.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import lru_cache

from tensorsmith.compiler.graph.fusion import Group
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.graph.patterns import is_view
from tensorsmith.compiler.graph.places import join, place_of
from tensorsmith.compiler.graph.symbols import roots
from tensorsmith.compiler.graph.views import viewed
from tensorsmith.compiler.ir.expr import Dim, Var
from tensorsmith.compiler.ir.sizes import Shape, estimate, product, round_up

ALIGNMENT = 64
# How many free slots are compared, which keeps planning linear in the size of the graph.
_CANDIDATES = 16


@dataclass
class Slot:
    """`sizes` are those of its values, in bytes, each once."""

    sizes: dict[Dim, None] = field(default_factory=dict)
    estimate: int = 0


@dataclass
class Plan:
    """`owners` maps each alias to the value whose bytes it is.

    `places` gives a value's slot, and `blocks` its block.
    """

    slots: list[Slot] = field(default_factory=list)
    places: dict[Value, int] = field(default_factory=dict)
    blocks: dict[Value, int] = field(default_factory=dict)
    owners: dict[Value, Value] = field(default_factory=dict)

    def owner(self, value: Value) -> Value:
        return self.owners.get(value, value)


def lifetimes(groups: Sequence[Group]) -> tuple[dict[Value, Value], dict[Value, Group]]:
    """Whose bytes each alias or part is, and the last group to touch each owner's."""
    wholes = (group.nodes[0] for group in groups if group.nodes[0].operator is join)
    owners = {x: node.outputs[0] for node in wholes for x in node.inputs if place_of(x)}
    last_use: dict[Value, Group] = {}
    for group in groups:
        if is_view(group.nodes[0]) and group.is_alias:
            source = viewed(group.nodes[0])
            owners[group.outputs[0]] = owners.get(source, source)
        elif group.takes_place and not group.is_alias:
            owners[group.outputs[0]] = group.takes_place[1]
        last_use.update((owners.get(x, x), group) for x in (*group.inputs, *group.outputs))
    return owners, last_use


def plan_memory(groups: Sequence[Group], external: Set[Value], known: Set[Var]) -> Plan:
    """Place the outputs of `groups`, except those in `external`, whose memory is the caller's.

    The arena is laid out when only the symbols in `known` have values.
    """
    owners, last_use = lifetimes(groups)
    plan = Plan(owners=owners)
    free: list[int] = []
    free_blocks: list[int] = []
    new_blocks = itertools.count()
    for group in groups:
        for value in () if group.is_alias else map(plan.owner, group.outputs):
            if value in external or value in plan.places or value in plan.blocks:
                continue
            if group.nodes[-1].subgraphs or not roots(value.shape) <= known:
                plan.blocks[value] = free_blocks.pop() if free_blocks else next(new_blocks)
            else:
                size = _aligned_bytes(value.shape, value.dtype.size)
                plan.places[value] = _take_slot(plan.slots, free, size)
        for value in dict.fromkeys(map(plan.owner, (*group.inputs, *group.outputs))):
            if last_use[value] is group and value in plan.places:
                free.append(plan.places[value])
            elif last_use[value] is group and value in plan.blocks:
                free_blocks.append(plan.blocks[value])
    return plan


@lru_cache(maxsize=256)
def _aligned_bytes(shape: Shape, itemsize: int) -> Dim:
    return round_up(product(shape) * itemsize, ALIGNMENT)


def _take_slot(slots: list[Slot], free: list[int], size: Dim) -> int:
    """The free slot that must grow least. Of equals, the last freed is likeliest in cache."""
    if not free:
        free.append(len(slots))
        slots.append(Slot())
    needed = _estimate(size)
    candidates = free[: -_CANDIDATES - 1 : -1]
    at = min(candidates, key=lambda at: max(needed - slots[at].estimate, 0))
    del free[-1 - candidates.index(at)]
    slots[at].sizes[size] = None
    slots[at].estimate = max(slots[at].estimate, needed)
    return at


_estimate = lru_cache(maxsize=256)(estimate)
