"""The record of a schedule's primitives, which prints as the Python that repeats them."""

from __future__ import annotations

import builtins
import functools
import keyword
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from tensorsmith.compiler.ir.expr import Axis
from tensorsmith.compiler.ir.names import Names
from tensorsmith.compiler.lang.operations import Operation, Tensor
from tensorsmith.compiler.lang.tensorize import Intrinsic

if TYPE_CHECKING:
    from tensorsmith.compiler.lang.stage import Stage

Primitive = TypeVar("Primitive", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class _Step:
    """`ops` are those of all stages before the step, and `origin` is the line that made it."""

    receiver: object
    primitive: str
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    result: Any
    ops: list[Any]
    origin: str


class Transcript:
    def __init__(self, stages: list[Stage], results: Sequence[Stage]) -> None:
        self.stages = stages
        self.first_ops = [stage.op for stage in stages]
        self.outputs = [stage.op.output(0) for stage in results]
        self.steps: list[_Step] = []

    def origin(self, stage: Stage, primitive: str) -> str:
        """Where `primitive` was last applied to `stage`."""
        steps = (
            s for s in reversed(self.steps) if s.receiver is stage and s.primitive == primitive
        )
        return next(steps).origin

    def __str__(self) -> str:
        return _Script(self).text()


def recorded(primitive: Primitive) -> Primitive:
    """Note each successful call of a method of a schedule or of a stage."""

    @functools.wraps(primitive)
    def method(receiver: Any, *arguments: Any, **keywords: Any) -> Any:
        transcript: Transcript = getattr(receiver, "schedule", receiver).transcript
        ops, count = [stage.op for stage in transcript.stages], len(transcript.steps)
        result = primitive(receiver, *arguments, **keywords)
        caller = sys._getframe(1)
        origin = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        # This step takes the place of those that it is made of.
        step = _Step(receiver, primitive.__name__, arguments, keywords, result, ops, origin)
        transcript.steps[count:] = [step]
        return result

    return cast(Primitive, method)


class _Script:
    """Names each tensor and axis just before the first step that uses it."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._fresh = Names([*keyword.kwlist, *dir(builtins), "s", "te", "schedule"]).fresh
        self._names: dict[object, str] = {}
        self._parameters = [self._define(tensor) for tensor in transcript.outputs]
        self._head = [f"s = te.create_schedule([{', '.join(self._parameters)}])"]
        self._body: list[str] = []

    def text(self) -> str:
        for step in self._transcript.steps:
            self._body.append(self._call(step))
        lines = [f"    {line}" for line in (*self._head, *self._body, "return s")]
        return "\n".join([f"def schedule({', '.join(self._parameters)}):", *lines])

    def _define(self, thing: Tensor | Axis | Intrinsic) -> str:
        if thing not in self._names:
            self._names[thing] = self._fresh(thing.name)
        return self._names[thing]

    def _targets(self, things: Any) -> str:
        if not isinstance(things, tuple):
            return self._define(things)
        names = ", ".join(map(self._define, things))
        return names if len(things) > 1 else f"({names},)"

    def _call(self, step: _Step) -> str:
        receiver = self._value(step.receiver, step)
        given = [self._value(argument, step) for argument in step.arguments]
        given += [f"{name}={self._value(value, step)}" for name, value in step.keywords.items()]
        call = f"{receiver}.{step.primitive}({', '.join(given)})"
        return call if step.result is None else f"{self._targets(step.result)} = {call}"

    def _value(self, value: Any, step: _Step) -> str:
        match value:
            case list() | tuple():
                return f"[{', '.join(self._value(item, step) for item in value)}]"
            case Tensor() | Axis() | Intrinsic():
                if value not in self._names:
                    self._introduce(value, step)
                return self._names[value]
            case Operation():
                return f"{self._value(value.output(0), step)}.op"
            case np.generic():
                return repr(value.item())
            case _ if hasattr(value, "op"):
                return f"s[{self._value(value.op.output(0), step)}]"
        return "s" if hasattr(value, "transcript") else repr(value)

    def _introduce(self, thing: Tensor | Axis | Intrinsic, step: _Step) -> None:
        if isinstance(thing, Axis):
            op, member = next(_owners(thing, step.ops))
            stage = f"s[{self._value(op.output(0), step)}]"
            self._body.append(f"{self._targets(getattr(op, member))} = {stage}.op.{member}")
            return
        for at, op in enumerate(self._transcript.first_ops):
            if thing in op.outputs:
                source = f"s.stages[{at}].op.output({op.outputs.index(thing)})"
                self._head.append(f"{self._define(thing)} = {source}")
                return
        for op in step.ops:
            if thing in op.outputs and (named := [t for t in op.outputs if t in self._names]):
                source = f"{self._names[named[0]]}.op.output({op.outputs.index(thing)})"
                self._body.append(f"{self._define(thing)} = {source}")
                return
        self._parameters.append(self._define(thing))  # What `tensorize` was given.


def _owners(axis: Axis, ops: Sequence[Any]) -> Iterator[tuple[Operation, str]]:
    for op in ops:
        for member in ("axis", "reduce_axis"):
            if any(own is axis for own in getattr(op, member, ())):
                yield op, member
