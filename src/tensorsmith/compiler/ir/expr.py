"""Expression nodes.

Nodes are immutable and interned: two with the same structure are one object, so `is` compares
them and hashing is free. `==` is the comparison of the language and builds a node.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias, dataclass_transform
from weakref import ref

from tensorsmith.compiler.ir.dtype import BOOL, INDEX, DType
from tensorsmith.compiler.ir.overloads import Operators

if TYPE_CHECKING:
    from tensorsmith.compiler.ir.buffer import Buffer

# On integers "/" and "%" truncate, as in C; "//" and "mod" floor, as in Python.
# "min" and "max" give NaN if either operand is NaN.
BinaryOp = Literal["+", "-", "*", "/", "%", "//", "mod", "min", "max", "&", "|", "^", "<<", ">>"]
CompareOp = Literal["<", "<=", "==", "!="]
Failure = Literal["IndexError", "ShapeError", "ValueError", "ZeroDivisionError"]
Dim: TypeAlias = "int | Expr"

_NO_VARIABLES: frozenset[Var] = frozenset()
_serials = itertools.count(1)


class Expr(Operators):
    """A value of type `dtype`. `variables` are its free variables."""

    dtype: DType
    variables: frozenset[Var]
    reads_memory: bool
    children: tuple[Expr, ...]

    # What `polynomial`, `prover` and `samples` have found out, which holds wherever the node is.
    known_age: Any = None
    known_polynomial: Any = None
    known_interval: Any = None
    known_samples: Any = None

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return self

    def __repr__(self) -> str:
        from tensorsmith.compiler.ir.printer import Printer

        return Printer().expr(self)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _Entry(ref[Any]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


# A WeakValueDictionary would do, at several times the cost of making a node.
_interned: dict[tuple[Any, ...], _Entry] = {}
_interning = threading.RLock()


def _forget(dead: _Entry) -> None:
    with _interning:
        if _interned.get(dead.key) is dead:
            del _interned[dead.key]


class _Interned(Expr):
    """Every node but a variable. A metaclass would slow down each `match` and `isinstance`."""

    _leaf_reads: ClassVar[bool] = False

    def __new__(cls, *fields: Any) -> Any:
        # As keys, 0.0 equals -0.0 and NaN does not equal itself.
        key = (repr(fields[0]), fields[1]) if cls is Const else (cls, fields)
        if (known := _interned.get(key)) is not None and (other := known()) is not None:
            return other
        node: Any = object.__new__(cls)
        node._fill(*fields)
        node.dtype, node.children = node._type_and_children()
        variables, reads = _NO_VARIABLES, cls._leaf_reads
        for child in node.children:
            reads = reads or child.reads_memory
            if not child.variables <= variables:
                variables = variables | child.variables if variables else child.variables
        node.variables = variables.difference(node.axes) if cls is Reduce else variables
        node.reads_memory = reads
        entry = _Entry(node, _forget)
        entry.key = key
        with _interning:
            if (other := _interned.setdefault(key, entry)()) is not None:
                return other
            _interned[key] = entry
        return node

    def _type_and_children(self) -> tuple[DType, tuple[Expr, ...]]:
        raise NotImplementedError


@dataclass_transform(eq_default=False, frozen_default=True)
def _node(cls: Any) -> Any:
    """A dataclass whose fields are filled in only if the node is new. It is frozen only to the type
    checker, since assignments that go around `__setattr__` are slow."""
    dataclass(eq=False, repr=False)(cls)
    cls._fill = cls.__init__
    del cls.__init__
    return cls


@_node
class Const(_Interned):
    value: int | float
    type: DType

    def _type_and_children(self) -> tuple[DType, tuple[Expr, ...]]:
        return self.type, ()


@dataclass(eq=False, repr=False)
class Var(Expr):
    """A variable, distinct from all others. Wherever it is in scope, `start <= it < stop`."""

    name: str
    type: DType = INDEX
    start: Expr | None = None
    stop: Expr | None = None
    serial: int = field(init=False, default_factory=lambda: next(_serials))

    def __post_init__(self) -> None:
        self.dtype, self.children = self.type, ()
        self.variables, self.reads_memory = frozenset([self]), False


@dataclass(eq=False, repr=False)
class Axis(Var):
    """A variable that takes every value of its range: an axis of a tensor or of a reduction."""

    extent: Dim = 0
    is_reduction: bool = False

    @property
    def var(self) -> Var:
        """The axis as a value, which TVM tells apart."""
        return self

    @property
    def first(self) -> Expr:
        return ZERO if self.start is None else self.start


@_node
class Binary(_Interned):
    op: BinaryOp
    left: Expr
    right: Expr

    def _type_and_children(self) -> tuple[DType, tuple[Expr, ...]]:
        return self.left.dtype, (self.left, self.right)

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Binary(self.op, *children)


@_node
class Compare(_Interned):
    op: CompareOp
    left: Expr
    right: Expr

    def _type_and_children(self) -> tuple[DType, tuple[Expr, ...]]:
        return BOOL.with_lanes(self.left.dtype.lanes), (self.left, self.right)

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Compare(self.op, *children)


@_node
class Select(_Interned):
    """A scalar condition evaluates only the side that it picks. A vector one evaluates both."""

    condition: Expr
    then: Expr
    otherwise: Expr

    def _type_and_children(self) -> tuple[DType, tuple[Expr, ...]]:
        return self.then.dtype, (self.condition, self.then, self.otherwise)

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Select(*children)


@_node
class Cast(_Interned):
    type: DType
    value: Expr

    def _type_and_children(self) -> tuple[DType, tuple[Expr, ...]]:
        return self.type, (self.value,)

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Cast(self.type.with_lanes(children[0].dtype.lanes), children[0])


@_node
class Call(_Interned):
    """A pure function from the table in `intrinsics`."""

    type: DType
    function: str
    arguments: tuple[Expr, ...]

    def _type_and_children(self) -> tuple[DType, tuple[Expr, ...]]:
        return self.type, self.arguments

    def with_children(self, children: Sequence[Expr]) -> Expr:
        lanes = children[0].dtype.lanes if children else 1
        return Call(self.type.with_lanes(lanes), self.function, tuple(children))


@_node
class Load(_Interned):
    """One index per axis or, once buffers are flattened, a single offset in elements."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    _leaf_reads: ClassVar[bool] = True

    def _type_and_children(self) -> tuple[DType, tuple[Expr, ...]]:
        lanes = self.indices[-1].dtype.lanes if self.indices else 1
        return self.buffer.dtype.with_lanes(lanes), self.indices

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Load(self.buffer, tuple(children))


@_node
class Checked(_Interned):
    """`value`, evaluated only if `condition` holds. If not, the function fails with `message`,
    in which each `{}` stands for one of the integers `details`."""

    value: Expr
    condition: Expr
    failure: Failure
    message: str
    details: tuple[Expr, ...]

    # It can fail, so like a load it must not be moved past the condition that protects it.
    _leaf_reads: ClassVar[bool] = True

    def _type_and_children(self) -> tuple[DType, tuple[Expr, ...]]:
        return self.value.dtype, (self.value, self.condition, *self.details)

    def with_children(self, children: Sequence[Expr]) -> Expr:
        value, condition, *details = children
        return Checked(value, condition, self.failure, self.message, tuple(details))


@dataclass(frozen=True, eq=False)
class Reducer:
    """An associative and commutative way to merge two tuples, `left` and `right`, into one."""

    name: str
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    results: tuple[Expr, ...]
    identities: tuple[Expr, ...]
    is_builtin: bool = False  # then `name` alone says what it does


@_node
class Reduce(_Interned):
    """Element `position` of the tuple that `reducer` makes of `sources` over `axes`."""

    reducer: Reducer
    sources: tuple[Expr, ...]
    axes: tuple[Axis, ...]
    position: int

    def _type_and_children(self) -> tuple[DType, tuple[Expr, ...]]:
        return self.sources[self.position].dtype, self.sources

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Reduce(self.reducer, tuple(children), self.axes, self.position)


@_node
class Ramp(_Interned):
    """The vector `base, base + stride, base + 2 * stride, ...`."""

    base: Expr
    stride: Expr
    lanes: int

    def _type_and_children(self) -> tuple[DType, tuple[Expr, ...]]:
        return self.base.dtype.with_lanes(self.lanes), (self.base, self.stride)

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Ramp(children[0], children[1], self.lanes)


@_node
class Broadcast(_Interned):
    """A vector with `value` in every lane."""

    value: Expr
    lanes: int

    def _type_and_children(self) -> tuple[DType, tuple[Expr, ...]]:
        return self.value.dtype.with_lanes(self.lanes), (self.value,)

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Broadcast(children[0], self.lanes)


@_node
class Pack(_Interned):
    """A vector put together from scalars."""

    elements: tuple[Expr, ...]

    def _type_and_children(self) -> tuple[DType, tuple[Expr, ...]]:
        return self.elements[0].dtype.with_lanes(len(self.elements)), self.elements

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Pack(tuple(children))


@lru_cache(maxsize=8192)
def index_constant(value: int) -> Const:
    """These are the commonest nodes, and the cache keeps them from being made again and again."""
    return Const(value, INDEX)


TRUE = Const(True, BOOL)
FALSE = Const(False, BOOL)
ZERO = Const(0, INDEX)
ONE = Const(1, INDEX)
