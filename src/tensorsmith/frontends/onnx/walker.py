"""Walks through the nodes of a model, into functions and branches, and converts them one by one.

Its place is a stack of frames rather than Python's own, so that it can fork at a branch. Each
side then walks on through the nodes that follow, until the ranks of both agree again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import onnx

from tensorsmith.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    BoundsError,
    DivisionError,
    ModelError,
    ShapeError,
    UnsupportedError,
    originating_in,
)
from tensorsmith.compiler.graph.control_flow import Region
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.build import as_condition
from tensorsmith.compiler.ir.expr import Const, Expr
from tensorsmith.compiler.ir.sizes import Shape
from tensorsmith.compiler.ir.stmt import Check, verbatim
from tensorsmith.compiler.ops.attention import with_sizes_unless_empty
from tensorsmith.frontends.onnx import function_bodies, loop_and_scan, validity
from tensorsmith.frontends.onnx.contrib import UNOFFICIAL
from tensorsmith.frontends.onnx.expansion import Expansion, FunctionKey, require_depth, require_room
from tensorsmith.frontends.onnx.function_bodies import is_expandable
from tensorsmith.frontends.onnx.narrow_types import Narrow, constant
from tensorsmith.frontends.onnx.node import CONVERTERS, ConstantNeededError, Item, Node, TensorList
from tensorsmith.frontends.onnx.old_opsets import FIRST_MODERN_OPSET, upgraded
from tensorsmith.frontends.onnx.reader import read_initializer
from tensorsmith.frontends.onnx.scopes import Scope, label, origin
from tensorsmith.frontends.plugins import Plugin, Plugins, apply_plugin

Key: TypeAlias = tuple[Scope, str]

# A branch that fails to compile in one of these ways may well never be taken.
_ILL_TYPED = (ArgumentError, ArgumentTypeError, BoundsError, DivisionError)

CONTROL_FLOW = ("If", *loop_and_scan.CONVERTERS)


@dataclass
class Model:
    """What holds throughout one import."""

    folder: Path | None
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    plugins: Plugins
    # The shapes that some inputs are held to only where they are read.
    late_shapes: dict[Key, Shape] = field(default_factory=dict)

    @cached_property
    def expansion(self) -> Expansion:
        return Expansion(self.functions)

    def local_function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload))

    def plugin(self, node: onnx.NodeProto, opset: int) -> Plugin | None:
        domain = function_bodies.standard(node.domain)
        found = self.plugins.find(domain, node.op_type)
        return None if found and is_expandable(node.op_type, opset, domain) else found


class _Frame(NamedTuple):
    """The node `at` of `scope` is next, or is the one that the frame above expands."""

    scope: Scope
    at: int


class Walker:
    """Adds to `region`. What is not among its own `values`, it finds in those of `outer`.

    Its nodes are imported `copies` times in all, for unrolled trips and branches that stay apart.
    """

    def __init__(
        self, model: Model, region: Region, outer: Walker | None = None, copies: int = 1
    ) -> None:
        self._model = model
        self._region = region
        self._outer = outer
        self._depth: int = outer._depth + 1 if outer else 0
        self._copies = copies
        self._side: Scope | None = None
        self._values: dict[Key, Item] = {}
        self._frames: list[_Frame] = []

    def run(self, scope: Scope, inputs: Mapping[str, Item]) -> list[Item]:
        """The outputs of `scope`."""
        self._enter(scope, inputs)
        while not self._is_done():
            self._step()
        return [self._get(scope, name) for name in scope.outputs]

    def _is_done(self) -> bool:
        (scope, at), *above = self._frames
        return not above and at == len(scope.nodes)

    def _get(self, scope: Scope, name: str) -> Item:
        if not name:
            return None
        key = scope.owner(name), name
        walker: Walker | None = self
        while walker and key not in walker._values:
            walker = walker._outer
        if walker:
            item = _each(walker._values[key], self._region.capture)
            shape = self._model.late_shapes.get(key)
            return with_sizes_unless_empty(item, shape, f"input {name!r}") if shape else item
        data = read_initializer(key[0].initializers[name], self._model.folder)
        self._values[key] = value = constant(self._region.graph, data, name)
        return value

    def _enter(self, scope: Scope, inputs: Mapping[str, Item]) -> None:
        require_depth(max(len(self._frames), self._depth))
        self._model.expansion.spend(len(scope.nodes) if self._frames or self._outer else 0)
        self._values.update({(scope, name): item for name, item in inputs.items()})
        self._frames.append(_Frame(scope, 0))

    def _step(self) -> None:
        scope, at = self._frames[-1]
        if at == len(scope.nodes):
            results = [self._get(scope, name) for name in scope.outputs]
            self._frames.pop()
            self._complete(results)
            return
        proto = scope.nodes[at]
        place = f"{scope.prefix}{label(proto)}"
        with originating_in(f"{proto.op_type} {place!r}"), self._region.graph.labelled(place):
            opset = scope.opsets.get(function_bodies.standard(proto.domain), 1)
            items = [self._get(scope, name) for name in proto.input]
            self._convert(scope, Node(proto, opset, self._region, items, self._model.folder))

    def _convert(self, scope: Scope, node: Node) -> None:
        proto, name = node.proto, function_bodies.full_name(node.proto)
        if local := self._model.local_function(proto):
            declared = [*local.attribute, *(default.name for default in local.attribute_proto)]
            validity.check_attributes(proto, declared, "the model's function")
            self._call(scope, node, function_bodies.instantiate(local, proto.attribute))
            return
        is_direct = name in CONVERTERS or name in CONTROL_FLOW
        plugin = None if is_direct else self._model.plugin(proto, node.opset)
        is_standard = not plugin and not function_bodies.standard(proto.domain)
        is_standard &= name not in UNOFFICIAL
        if is_standard:
            validity.check_node(proto, node.opset)
        if name == "If":
            self._branch(scope, node)
        elif name in loop_and_scan.CONVERTERS:
            self._complete(
                loop_and_scan.CONVERTERS[name](node, self._body(scope, node.attribute("body")))
            )
        elif name in CONVERTERS:
            with function_bodies.diagnosing(node):
                is_old = is_standard and node.opset < FIRST_MODERN_OPSET
                result = CONVERTERS[name](upgraded(node) if is_old else node)
            if is_standard:
                validity.check_types(node)  # Where a converter objects too, it says more.
                if isinstance(result, Value) and (narrow := validity.narrow_result(node)):
                    result = Narrow(result, narrow)
            if isinstance(result, onnx.FunctionProto):
                self._call(scope, node, result)
            else:
                self._complete(result if isinstance(result, Sequence) else [result])
        elif plugin:
            self._complete(apply_plugin(plugin, node.sizing, node.inputs, node.attributes()))
        else:
            self._call(scope, node, function_bodies.expand_schema(proto, node.opset, node.items))

    def _complete(self, results: Sequence[Item]) -> None:
        """Define the outputs of the present node, and move on."""
        scope, at = self._frames[-1]
        proto = scope.nodes[at]
        for name in proto.output[len(results) :]:
            if name in scope.last_use:
                with originating_in(origin(proto)):
                    raise UnsupportedError(f"only its first {len(results)} output(s) are computed")
        for name, item in zip(proto.output, results, strict=False):
            self._values[scope, name] = item
        self._frames[-1] = _Frame(scope, at + 1)

    def _call(self, scope: Scope, node: Node, function: onnx.FunctionProto) -> None:
        if any(node.items[len(function.input) :]):
            raise ModelError(f"it has {len(node.items)} inputs, and takes {len(function.input)}")
        opsets = {**scope.opsets, **function_bodies.opset_versions(function.opset_import)}
        inner = Scope(function, opsets, prefix=f"{node.graph.label}/")
        given = dict(zip(inner.inputs, node.items, strict=False))
        self._enter(inner, dict.fromkeys(inner.inputs) | given)

    def _body(self, scope: Scope, graph: onnx.GraphProto) -> loop_and_scan.Body:
        inner = Scope(graph, scope.opsets, scope, scope.prefix)
        size, spent = self._model.expansion.size(graph), self._model.expansion.spent

        def run(region: Region, items: Sequence[Item], trips: int = 1) -> list[Item]:
            require_room(self._copies * trips * size)
            if trips == 1:
                self._discard_since(spent)
            if len(items) != len(inner.inputs):
                raise ModelError(f"its body takes {len(inner.inputs)} inputs, not {len(items)}")
            given = dict(zip(inner.inputs, items, strict=True))
            return Walker(self._model, region, self, self._copies * trips).run(inner, given)

        return run

    def _branch(self, scope: Scope, node: Node) -> None:
        graphs = [node.attribute("then_branch"), node.attribute("else_branch")]
        if any(graph.input or len(graph.output) != len(node.proto.output) for graph in graphs):
            raise ModelError("its branches must take no inputs and give as many outputs as it has")
        scopes = [Scope(graph, scope.opsets, scope, scope.prefix) for graph in graphs]
        condition = node.sizing.decide(as_condition(node.scalar(0)))
        if isinstance(condition, Const):
            self._enter(scopes[0 if condition.value else 1], {})
            return
        spent = self._model.expansion.spent
        conditions = [condition, node.sizing.decide(~condition)]
        sides = [self._fork(*side) for side in zip(scopes, conditions, strict=True)]
        if failure := _walk_until_alike(sides):
            self._discard_since(spent)
            good, error = 1 - sides.index(failure[0]), verbatim(failure[1])
            message = f"these inputs take a branch that cannot run: {error}"
            node.graph.check(Check(conditions[good], "ShapeError", message), origin(node.proto))
            node.sizing.assume(conditions[good])
            self._enter(scopes[good], {})
        elif _kinds(sides[0]._live()) == _kinds(sides[1]._live()):
            self._join(condition, sides)
        else:
            cause = "its branches give different ranks or types, so its condition must be known"
            raise ConstantNeededError(cause, tuple(self._region.model_inputs(node.input(0))))

    def _fork(self, scope: Scope, condition: Expr) -> Walker:
        is_apart = self._side is not None and self._side not in dict(self._frames)
        side = Walker(self._model, self._region.inner(), self, self._copies * (1 + is_apart))
        require_room(2 * side._copies)
        side._side = scope
        side._region.sizing.assume(condition)
        side._frames = list(self._frames)
        side._enter(scope, {})
        return side

    def _discard_since(self, spent: int) -> None:
        """What was imported since then is imported again, and may be for each region around."""
        require_room((self._model.expansion.spent - spent) * 2 ** (self._region.depth + 1))

    def _position(self) -> list[int]:
        return [frame.at for frame in self._frames]

    def _has_declared_ranks(self) -> bool:
        scope = self._frames[0].scope
        found = ((self._get(scope, name), rank) for name, rank in scope.declared_ranks.items())
        return all(x.ndim == rank for x, rank in found if isinstance(x, Value))

    def _live(self) -> dict[Key, Item]:
        """The results of this walker's nodes that those to come will read."""
        places = dict(self._frames)
        return {
            (scope, name): item
            for (scope, name), item in self._values.items()
            if scope in places and scope.last_use.get(name, -1) >= places[scope]
            if name not in scope.initializers
        }

    def _join(self, condition: Expr, sides: Sequence[Walker]) -> None:
        live = [side._live() for side in sides]
        results = [[x for key in live[0] for x in _tensors(items[key])] for items in live]
        joined = iter(self._region.branch(condition, [side._region for side in sides], results))
        for key, item in live[0].items():
            self._values[key] = _each(item, lambda _: next(joined))
        self._frames = sides[0]._frames


def _walk_until_alike(sides: Sequence[Walker]) -> tuple[Walker, str] | None:
    """Advance the sides of a branch until they can join. Gives one that cannot run, and why."""
    a, b = sides
    while a._frames != b._frames or _kinds(a._live()) != _kinds(b._live()):
        if a._is_done() and b._is_done():
            wrong = [side for side in sides if not side._has_declared_ranks()]
            if len(wrong) == 2:
                raise ShapeError("neither branch gives outputs of the ranks that are declared")
            return (wrong[0], "its outputs lack the ranks that are declared") if wrong else None
        behind = min(sides, key=Walker._position)
        try:
            behind._step()
        except _ILL_TYPED as error:
            return behind, str(error)
    return None


def _tensors(item: Item) -> tuple[Value, ...]:
    if isinstance(item, Narrow):
        return (item.value,)
    return item.items if isinstance(item, TensorList) else (item,) if item else ()


def _kinds(items: Mapping[Key, Item]) -> dict[Key, Any]:
    return {
        key: (
            item.type if isinstance(item, Narrow) else type(item),
            [(x.dtype, x.ndim) for x in _tensors(item)],
        )
        for key, item in items.items()
    }


def _each(item: Item, function: Callable[[Value], Value]) -> Item:
    if isinstance(item, TensorList):
        return TensorList(tuple(map(function, item.items)))
    if isinstance(item, Narrow):
        return Narrow(function(item.value), item.type)
    return item and function(item)
