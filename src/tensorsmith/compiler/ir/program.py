"""Whole programs: entries that users call, and the kernels that entries call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorsmith.common.errors import Error
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.expr import Var
from tensorsmith.compiler.ir.stmt import Stmt

# The most that a GPU's thread moves at once. Every buffer that it is given is aligned for that.
VECTOR_BYTES = 16


@dataclass(frozen=True, eq=False)
class Function:
    """`outputs` are the parameters that `body` writes."""

    name: str
    parameters: tuple[Buffer | Var, ...]
    outputs: tuple[Buffer, ...]
    body: Stmt

    def __str__(self) -> str:
        from tensorsmith.compiler.ir.printer import format_function

        return format_function(self)


@dataclass(frozen=True, eq=False)
class Kernel(Function):
    """A function that trusts its caller: buffers are dense, disjoint and of the right shape,
    and every size is a parameter. `not_for_gpus` says why its schedule suits only a CPU."""

    not_for_gpus: Error | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class DeviceKernel(Function):
    """What each thread of one launch does. It is invoked with the number of blocks along x, y and
    z, and then with its parameters: buffers first, then 64-bit integers.

    `indices` has the variables that stand for such as "threadIdx.x".
    """

    block: tuple[int, ...]
    indices: Mapping[str, Var]
    shared: tuple[Buffer, ...]

    @property
    def shared_bytes(self) -> int:
        """Each array starts on a multiple of the size of a vector."""
        sizes = (buffer.nbytes for buffer in self.shared)
        return sum(size + -size % VECTOR_BYTES for size in sizes if isinstance(size, int))


@dataclass(frozen=True, eq=False)
class Entry(Function):
    """An exported function. `prologue` reads the sizes of the arguments, checks them, and defines
    each output whose shape follows from them. Run alone, it is the entry's shape function."""

    prologue: tuple[Stmt, ...]
    # For each input that callers may omit: its default's offset in the weights, and its shape.
    defaults: Mapping[Buffer, tuple[int, tuple[int, ...]]] = field(default_factory=dict)
    # For each input that is state, the output that feeds it. Some are changed `in_place`: the
    # runtime starts the output as a copy of the input, unless the two are the same memory.
    state: Mapping[Buffer, Buffer] = field(default_factory=dict)
    in_place: tuple[Buffer, ...] = ()
    # The inputs among those that kernels store with this axis outermost, as they do their outputs.
    outermost: Mapping[Buffer, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Program:
    """What one library holds. Entries see the packed weights as the bytes of `weights`."""

    entries: tuple[Entry, ...]
    kernels: tuple[Kernel, ...]
    weights: Buffer | None = None
    device_kernels: tuple[DeviceKernel, ...] = ()
    # The C of each kernel, once it is printed. Its body is then only an outline.
    sources: tuple[str, ...] = ()
    # The same functions on the same weights, for each of the target's better processors.
    upgrades: tuple[Program, ...] = ()

    def __str__(self) -> str:
        parts = (*self.device_kernels, *self.kernels, *self.entries, *self.upgrades)
        return "\n\n".join(map(str, parts))
