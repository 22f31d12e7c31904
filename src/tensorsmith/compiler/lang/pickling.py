"""Pickles tensor expressions and loops, for other processes and the cache."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from tensorsmith.compiler.ir.dtype import DType, as_dtype, byte_named
from tensorsmith.compiler.ir.expr import Expr, Var
from tensorsmith.compiler.ir.stmt import NOTHING, block
from tensorsmith.compiler.lang.operations import Tensor, operations


class _Pickler(pickle.Pickler):
    """Nodes and types are compared by identity, so they come back through their constructors."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.variables: list[Var] = []
        super().__init__(self.file)

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, DType):
            return byte_named if thing.is_alias else as_dtype, (str(thing),)
        if thing is NOTHING:
            return block, ()
        if isinstance(thing, Tensor):
            # Its operation follows later, as that may hold loads of the tensor itself.
            return _tensor, (thing.name, thing.dtype, thing.shape), vars(thing)
        if isinstance(thing, Var):
            self.variables.append(thing)
        if isinstance(thing, Expr) and is_dataclass(thing):
            return type(thing), tuple(getattr(thing, f.name) for f in fields(thing) if f.init)
        return NotImplemented


def _tensor(name: str, dtype: DType, shape: Any) -> Tensor:
    tensor = Tensor.__new__(Tensor)
    vars(tensor).update(name=name, dtype=dtype, shape=shape)
    return tensor


def pack(thing: Any, tensors: Sequence[Tensor] = ()) -> bytes:
    """`thing` holds `tensors`. Their producers go first, which keeps the recursion shallow."""
    contents = operations(tensors), thing
    scout, pickler = _Pickler(), _Pickler()
    scout.dump(contents)
    # Normal forms order variables by age, so they are made again in the order of their age.
    pickler.dump((sorted(scout.variables, key=lambda var: var.serial), *contents))
    return pickler.file.getvalue()


def unpack(packed: bytes) -> Any:
    return pickle.loads(packed)[-1]
