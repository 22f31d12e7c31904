"""What the operators that read between elements share."""

from __future__ import annotations

from tensorsmith.compiler.ir.build import as_index, call, cast, maximum, minimum, select
from tensorsmith.compiler.ir.dtype import INT32
from tensorsmith.compiler.ir.expr import Dim, Expr

# The distance from which on each kernel is zero.
RADIUS = {"linear": 1, "cubic": 2}


def kernel_weight(mode: str, distance: Expr, a: float = -0.75) -> Expr:
    """The weight of an element at `distance`: a triangle, or Keys' cubic with the parameter `a`."""
    d = abs(distance)
    if mode == "linear":
        return maximum(1 - d, 0)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return select(d <= 1, near, select(d < 2, far, 0))


def floor_index(place: Expr) -> Expr:
    """`place` rounded down. It saturates at 32 bits, so that index arithmetic cannot overflow."""
    return as_index(cast(INT32, call("floor", place)))


def clamp(index: Expr, size: Dim) -> Expr:
    """The valid index that is closest to `index`."""
    return minimum(maximum(as_index(index), 0), size - 1)
