"""A model's kernels, each defined by a group of its nodes. Equal groups share one."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import dataclass, field

from tensorsmith.common.errors import ScheduleError, UnsupportedError
from tensorsmith.common.target import Gpu, Target
from tensorsmith.compiler.choices import Decisions
from tensorsmith.compiler.codegen.cache import content_key
from tensorsmith.compiler.driver.recipe import Recipe, lying_inside
from tensorsmith.compiler.graph.fusion import Group
from tensorsmith.compiler.graph.layout import Layouts
from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.expr import Axis, Dim, Var
from tensorsmith.compiler.ir.names import Names
from tensorsmith.compiler.ir.printer import Printer
from tensorsmith.compiler.ir.program import Kernel
from tensorsmith.compiler.ir.stmt import NOTHING
from tensorsmith.compiler.ir.traverse import captures, free_variables
from tensorsmith.compiler.lang.lowering.gpu.launches import split_launches
from tensorsmith.compiler.lang.operations import ComputeOp, LoopOp, Tensor, operations
from tensorsmith.compiler.lang.tensor_text import format_tensors
from tensorsmith.compiler.products.plans import Inside


@dataclass(frozen=True, eq=False)
class ModelKernel(Kernel):
    """A kernel without its body, which `recipe` makes, and the groups that it serves, in order.

    A tuning log knows it by `key`, and the cache by `content`.
    """

    recipe: Recipe
    definition: str
    key: str
    content: str
    groups: list[Group] = field(default_factory=list)


class KernelTable:
    def __init__(self, target: Target, decisions: Decisions, level: int = 0) -> None:
        self._target = (
            Target(target.triple, cpu=target.processor.name) if target.upgrades else target
        )
        self._level = level
        self._decisions = decisions
        self._names = Names()
        self._sizes = Names()
        self._by_structure: dict[Hashable, ModelKernel] = {}
        self._by_key: dict[str, ModelKernel] = {}

    @property
    def kernels(self) -> tuple[ModelKernel, ...]:
        return tuple(self._by_key.values())

    def kernel_for(self, group: Group, layouts: Layouts) -> Kernel:
        """A kernel that takes the group's inputs, then its outputs, then sizes."""
        structure = group.structure(layouts)
        if structure not in self._by_structure:
            self._by_structure[structure] = self._declare(group, *group.define(layouts))
        self._by_structure[structure].groups.append(group)
        return self._by_structure[structure]

    def _declare(self, group: Group, inputs: list[Tensor], outputs: list[Tensor]) -> ModelKernel:
        sizes = _sizes([*inputs, *outputs])
        names = _KernelNames(self._sizes, set(sizes))
        text = format_tensors([*inputs, *outputs], names)
        for inside in filter(None, map(lying_inside, outputs)):
            ends = Printer(names).exprs(map(as_index, (inside.start, inside.size)))
            text += f"\n# Its start in a larger tensor, and the size of axis {inside.axis}: {ends}"
        key = kernel_key(text)
        if key not in self._by_key:
            # A name that follows from the definition stays the same when other layers change.
            stem = "_".join(node.operator.name for node in group.nodes[:4])
            name = self._names.fresh(at_level(f"{stem[:40]}_{key[:6]}", self._level))
            choices = self._decisions.about(key)
            origin = (group.anchor or group.nodes[-1]).origin
            recipe = Recipe(name, inputs, outputs, sizes, self._target, choices, origin)
            plans = [op.plan for op in operations(outputs) if isinstance(op, ComputeOp)]
            settings = name, self._target, sorted(choices.given.items()), plans
            content = content_key(text, names.ranges(), repr(settings))
            self._by_key[key] = ModelKernel(
                name, recipe.parameters, tuple(outputs), NOTHING, recipe, text, key, content
            )
        return self._by_key[key]


def at_level(name: str, level: int) -> str:
    """What a kernel is called in the code for one of a library's processors."""
    return f"{level}_{name}" if level else name


def kernel_key(definition: str) -> str:
    return hashlib.sha256(definition.encode()).hexdigest()[:32]


def _sizes(tensors: Sequence[Tensor]) -> list[Var]:
    """The variables that the definitions of `tensors` take from outside."""

    def mentions() -> Iterator[Dim]:
        for op in operations(tensors):
            yield from (size for tensor in op.outputs for size in tensor.shape)
            if isinstance(op, LoopOp):
                yield from captures(op.body)[1]
            elif isinstance(op, ComputeOp):
                yield from op.body
                yield from (op.plan.start, op.plan.size) if isinstance(op.plan, Inside) else ()
                yield from (end for axis in op.reduce_axis for end in (axis.first, axis.extent))

    return [var for var in free_variables(mentions()) if not isinstance(var, Axis)]


class _KernelNames(Names):
    """Starts afresh for each kernel, except that each of its `sizes` has one name in all."""

    def __init__(self, shared: Names, sizes: Set[Var]) -> None:
        super().__init__()
        self._shared, self._sizes = shared, sizes
        self._variables: set[Var] = set()

    def of(self, thing: object, wish: str) -> str:
        if isinstance(thing, Var):
            self._variables.add(thing)
        return (
            f"${self._shared.of(thing, wish)}" if thing in self._sizes else super().of(thing, wish)
        )

    def ranges(self) -> str:
        """What else the loops depend on: the ages of the variables, and the bounds of the sizes."""
        printer, variables = Printer(self), free_variables(self._variables)
        sizes = (var for var in variables if var in self._sizes)
        ends = [
            [var.dtype, *(printer.expr(end) for end in (var.start, var.stop) if end is not None)]
            for var in sizes
        ]
        return repr([printer.exprs(variables), ends])


def refusal(kernels: Sequence[Kernel], gpu: Gpu) -> UnsupportedError | None:
    """One error that names every operator of a model that a GPU cannot run."""
    reasons: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for kernel in kernels:
        if isinstance(kernel, ModelKernel):
            loops = kernel.recipe.lower()
            try:
                split_launches(loops, gpu)
            except (ScheduleError, UnsupportedError) as error:
                nodes = (node for group in kernel.groups for node in group.nodes)
                reasons[error.cause].update(dict.fromkeys(node.origin for node in nodes))
    listed = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in reasons.items())
    message = f"these operators cannot run on {gpu.kind}: {listed}"
    return UnsupportedError(message) if reasons else None
