"""Expression nodes.

Nodes are immutable and interned: two with the same structure are one object, so `is` compares
them and hashing is free. `==` is the comparison of the language and builds a node.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias
from weakref import ref

from tensorsmith.ir.dtype import BOOL, INDEX, DType
from tensorsmith.ir.operators import Operators

if TYPE_CHECKING:
    from tensorsmith.ir.buffer import Buffer

# On integers "/" and "%" truncate, as in C; "//" and "mod" floor, as in Python.
# "min" and "max" give NaN if either operand is NaN.
BinaryOp = Literal["+", "-", "*", "/", "%", "//", "mod", "min", "max", "&", "|", "^", "<<", ">>"]
CompareOp = Literal["<", "<=", "==", "!="]
Failure = Literal["IndexError", "ShapeError", "ValueError", "ZeroDivisionError"]
Dim: TypeAlias = "int | Expr"

_NO_VARIABLES: frozenset[Var] = frozenset()
_serials = itertools.count(1)
# A WeakValueDictionary would do, at several times the cost of making a node.
_interned: dict[tuple[Any, ...], ref[Any]] = {}
_interning = threading.RLock()


def _forget(key: tuple[Any, ...], dead: ref[Any]) -> None:
    with _interning:
        if _interned.get(key) is dead:
            del _interned[key]


class _Interning(type):
    def __call__(cls, *fields: Any) -> Any:
        # As keys, 0.0 equals -0.0 and NaN does not equal itself.
        key = (cls, repr(fields[0]), fields[1]) if cls is Const else (cls, *fields)
        if (known := _interned.get(key)) is not None and (node := known()) is not None:
            return node
        node = super().__call__(*fields)
        with _interning:
            if (known := _interned.get(key)) is not None and (other := known()) is not None:
                return other
            _interned[key] = ref(node, partial(_forget, key))
        return node


class _Unique(_Interning):
    def __call__(cls, *fields: Any, **named: Any) -> Any:
        return type.__call__(cls, *fields, **named)


@dataclass(frozen=True, eq=False, repr=False)
class Expr(Operators, metaclass=_Interning):
    """A value of type `dtype`. `variables` are its free variables."""

    dtype: DType = field(init=False)
    variables: frozenset[Var] = field(init=False)
    reads_memory: bool = field(init=False)
    children: tuple[Expr, ...] = field(init=False)

    _leaf_reads: ClassVar[bool] = False

    def __post_init__(self) -> None:
        variables, reads = _NO_VARIABLES, self._leaf_reads
        self.__dict__["children"] = self._children()
        for child in self.children:
            reads = reads or child.reads_memory
            if not child.variables <= variables:
                variables = variables | child.variables if variables else child.variables
        self.__dict__.update(dtype=self._infer_dtype(), variables=variables, reads_memory=reads)

    def _infer_dtype(self) -> DType:
        return self.children[0].dtype

    def _children(self) -> tuple[Expr, ...]:
        return ()

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return self

    def __repr__(self) -> str:
        from tensorsmith.ir.printer import format_expr

        return format_expr(self)

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    value: int | float
    type: DType

    def _infer_dtype(self) -> DType:
        return self.type


@dataclass(frozen=True, eq=False, repr=False)
class Var(Expr, metaclass=_Unique):
    """A variable, distinct from all others. Wherever it is in scope, `start <= it < stop`."""

    name: str
    type: DType = INDEX
    start: Expr | None = None
    stop: Expr | None = None
    serial: int = field(init=False, default_factory=lambda: next(_serials))

    def __post_init__(self) -> None:
        self.__dict__.update(
            dtype=self.type, variables=frozenset([self]), reads_memory=False, children=()
        )


@dataclass(frozen=True, eq=False, repr=False)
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


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Expr):
    op: BinaryOp
    left: Expr
    right: Expr

    def _children(self) -> tuple[Expr, ...]:
        return self.left, self.right

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Binary(self.op, *children)


@dataclass(frozen=True, eq=False, repr=False)
class Compare(Expr):
    op: CompareOp
    left: Expr
    right: Expr

    def _infer_dtype(self) -> DType:
        return BOOL.with_lanes(self.left.dtype.lanes)

    def _children(self) -> tuple[Expr, ...]:
        return self.left, self.right

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Compare(self.op, *children)


@dataclass(frozen=True, eq=False, repr=False)
class Select(Expr):
    """A scalar condition evaluates only the side that it picks. A vector one evaluates both."""

    condition: Expr
    then: Expr
    otherwise: Expr

    def _infer_dtype(self) -> DType:
        return self.then.dtype

    def _children(self) -> tuple[Expr, ...]:
        return self.condition, self.then, self.otherwise

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Select(*children)


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Expr):
    type: DType
    value: Expr

    def _infer_dtype(self) -> DType:
        return self.type

    def _children(self) -> tuple[Expr, ...]:
        return (self.value,)

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Cast(self.type.with_lanes(children[0].dtype.lanes), children[0])


@dataclass(frozen=True, eq=False, repr=False)
class Call(Expr):
    """A pure function from the table in `intrinsics`."""

    type: DType
    function: str
    arguments: tuple[Expr, ...]

    def _infer_dtype(self) -> DType:
        return self.type

    def _children(self) -> tuple[Expr, ...]:
        return self.arguments

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Call(self.type.with_lanes(children[0].dtype.lanes), self.function, tuple(children))


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    """One index per axis or, once buffers are flattened, a single offset in elements."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    _leaf_reads: ClassVar[bool] = True

    def _infer_dtype(self) -> DType:
        return self.buffer.dtype.with_lanes(self.indices[-1].dtype.lanes if self.indices else 1)

    def _children(self) -> tuple[Expr, ...]:
        return self.indices

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Load(self.buffer, tuple(children))


@dataclass(frozen=True, eq=False, repr=False)
class Checked(Expr):
    """`value`, evaluated only if `condition` holds. If not, the function fails with `message`,
    in which each `{}` stands for one of the integers `details`."""

    value: Expr
    condition: Expr
    failure: Failure
    message: str
    details: tuple[Expr, ...]

    # It can fail, so like a load it must not be moved past the condition that protects it.
    _leaf_reads: ClassVar[bool] = True

    def _children(self) -> tuple[Expr, ...]:
        return self.value, self.condition, *self.details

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


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Expr):
    """Element `position` of the tuple that `reducer` makes of `sources` over `axes`."""

    reducer: Reducer
    sources: tuple[Expr, ...]
    axes: tuple[Axis, ...]
    position: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__["variables"] = self.variables.difference(self.axes)

    def _infer_dtype(self) -> DType:
        return self.sources[self.position].dtype

    def _children(self) -> tuple[Expr, ...]:
        return self.sources

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Reduce(self.reducer, tuple(children), self.axes, self.position)


@dataclass(frozen=True, eq=False, repr=False)
class Ramp(Expr):
    """The vector `base, base + stride, base + 2 * stride, ...`."""

    base: Expr
    stride: Expr
    lanes: int

    def _infer_dtype(self) -> DType:
        return self.base.dtype.with_lanes(self.lanes)

    def _children(self) -> tuple[Expr, ...]:
        return self.base, self.stride

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Ramp(children[0], children[1], self.lanes)


@dataclass(frozen=True, eq=False, repr=False)
class Broadcast(Expr):
    """A vector with `value` in every lane."""

    value: Expr
    lanes: int

    def _infer_dtype(self) -> DType:
        return self.value.dtype.with_lanes(self.lanes)

    def _children(self) -> tuple[Expr, ...]:
        return (self.value,)

    def with_children(self, children: Sequence[Expr]) -> Expr:
        return Broadcast(children[0], self.lanes)


@dataclass(frozen=True, eq=False, repr=False)
class Pack(Expr):
    """A vector put together from scalars."""

    elements: tuple[Expr, ...]

    def _infer_dtype(self) -> DType:
        return self.elements[0].dtype.with_lanes(len(self.elements))

    def _children(self) -> tuple[Expr, ...]:
        return self.elements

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
