"""TensorIR's functions and schedules, as tensor expressions and the steps that schedule them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tensorsmith import te
from tensorsmith.common.errors import ArgumentTypeError, ScheduleError, UnknownNameError
from tensorsmith.compat.ir_module import IRModule
from tensorsmith.compat.missing import Partial


class _Step(NamedTuple):
    """A primitive of a stage. Stage and loops go by position, so it fits any fresh schedule."""

    stage: int
    primitive: str
    loops: tuple[int, ...]
    keywords: dict[str, Any]

    def apply(self, schedule: te.Schedule) -> Any:
        stage = schedule.stages[self.stage]
        loops = [stage.leaf_iter_vars[at] for at in self.loops]
        return getattr(stage, self.primitive)(*loops, **self.keywords)


@dataclass(frozen=True, eq=False)
class PrimFunc(Partial):
    spelling = "tvm.tir.PrimFunc"

    arguments: tuple[Any, ...]
    symbol: str | None = None
    steps: tuple[_Step, ...] = ()

    def with_attr(self, key: str, value: Any) -> PrimFunc:
        """The other attributes steered TVM's passes, and change nothing here."""
        return replace(self, symbol=str(value)) if key == "global_symbol" else self

    def schedule(self) -> te.Schedule:
        tensors = (x for x in self.arguments if isinstance(x, te.Tensor))
        schedule = te.create_schedule([x for x in tensors if not x.op.is_placeholder])
        for step in self.steps:
            step.apply(schedule)
        return schedule


def create_prim_func(ops: Sequence[Any]) -> PrimFunc:
    return PrimFunc(tuple(ops))


class _Block(NamedTuple):
    function: str
    stage: int


@dataclass(frozen=True, eq=False)
class _Loop:
    block: _Block
    axis: Any


class Schedule(Partial):
    """Each step is checked at once, on a schedule of its own. `mod` has the steps so far."""

    spelling = "tvm.s_tir.Schedule"

    def __init__(self, mod: IRModule | PrimFunc) -> None:
        self.mod = mod if isinstance(mod, IRModule) else IRModule.from_expr(mod)
        if not all(isinstance(function, PrimFunc) for function in self.mod.functions.values()):
            raise ArgumentTypeError("only the results of te.create_prim_func can be scheduled")
        self._schedules = {name: f.schedule() for name, f in self.mod.functions.items()}

    def get_sblock(self, name: str, func_name: str | None = None) -> _Block:
        if func_name is None:
            func_name = next(iter(self._schedules)) if len(self._schedules) == 1 else "main"
        stages = self.mod[func_name].schedule().stages
        blocks = {at: s.op.name for at, s in enumerate(stages) if not s.op.is_placeholder}
        found = [at for at in blocks if blocks[at] == name]
        if len(found) != 1:
            raise UnknownNameError(
                f"{func_name} has {len(found)} blocks named {name!r}",
                hint=f"its blocks are {', '.join(blocks.values())}",
            )
        return _Block(func_name, found[0])

    get_block = get_sblock

    def get_loops(self, block: _Block | str) -> list[_Loop]:
        block = self.get_sblock(block) if isinstance(block, str) else block
        return [_Loop(block, axis) for axis in self._stage(block).leaf_iter_vars]

    def split(self, loop: _Loop, factors: Sequence[int | None]) -> list[_Loop]:
        """Factors before the None are split off the outside, and those after it off the inside."""
        given = list(factors)
        if len(given) < 2 or given.count(None) > 1:
            raise ScheduleError(f"a split takes two factors or more, one at most None, got {given}")
        if None not in given:
            extent = loop.axis.extent
            if not isinstance(extent, int) or math.prod(filter(None, given)) < extent:
                raise ScheduleError(f"the factors {given} do not cover {extent} steps")
            given[0] = None
        outer: list[_Loop] = []
        inner: list[_Loop] = []
        for factor in reversed(given[given.index(None) + 1 :]):
            loop, last = self._apply("split", [loop], factor=factor)
            inner.insert(0, last)
        for count in given[: given.index(None)]:
            first, loop = self._apply("split", [loop], nparts=count)
            outer.append(first)
        return [*outer, loop, *inner]

    def fuse(self, *loops: _Loop) -> _Loop:
        return self._apply("fuse", loops)[0]

    def reorder(self, *loops: _Loop) -> None:
        self._apply("reorder", loops)

    def bind(self, loop: _Loop, thread_axis: str) -> None:
        self._apply("bind", [loop], thread_ivar=te.thread_axis(thread_axis))

    def parallel(self, loop: _Loop) -> None:
        self._apply("parallel", [loop])

    def unroll(self, loop: _Loop) -> None:
        self._apply("unroll", [loop])

    def vectorize(self, loop: _Loop) -> None:
        self._apply("vectorize", [loop])

    def _stage(self, block: _Block) -> te.Stage:
        stage: te.Stage = self._schedules[block.function].stages[block.stage]
        return stage

    def _apply(self, primitive: str, loops: Sequence[_Loop], **keywords: Any) -> list[_Loop]:
        if not loops or not all(isinstance(x, _Loop) and x.block == loops[0].block for x in loops):
            raise ScheduleError(f"{primitive} takes loops of one block, as get_loops gives them")
        block = loops[0].block
        places = {axis: at for at, axis in enumerate(self._stage(block).leaf_iter_vars)}
        if gone := [loop.axis.name for loop in loops if loop.axis not in places]:
            raise ScheduleError(f"cannot {primitive} {gone[0]}: it has been split or fused")
        step = _Step(block.stage, primitive, tuple(places[loop.axis] for loop in loops), keywords)
        made = step.apply(self._schedules[block.function])
        function = self.mod[block.function]
        self.mod = self.mod.with_function(
            block.function, replace(function, steps=(*function.steps, step))
        )
        axes = () if made is None else made if isinstance(made, tuple) else (made,)
        return [_Loop(block, axis) for axis in axes]
