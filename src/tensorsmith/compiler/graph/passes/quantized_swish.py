"""Makes the swish of a quantised model cheap, since it costs more than the product before it.

A model spells it as a sigmoid and a product, each between quantisations. The levels in between can
stay floats, and a sigmoid that is rounded to 8 bits need not be right to 24.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.patterns import number_in
from tensorsmith.compiler.graph.rewrite import rewrite, users
from tensorsmith.compiler.ir.approximations import ROUNDER
from tensorsmith.compiler.ir.build import maximum, minimum
from tensorsmith.compiler.ir.dtype import FLOAT32
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.broadcasting import elementwise
from tensorsmith.compiler.ops.operator import operator
from tensorsmith.compiler.ops.quantization import dequantize, requantize

# Up to `_FLAT`, the sigmoid is 1/2 + x * above(x^2) / below(x^2) to within 4e-6, and beyond it is
# constant to within 1e-5. That is a hundredth of the finest step for which it is used.
_ABOVE, _BELOW = (27.1004277, 8297.36025, 289925.472), (1, 1267.54062, 129807.387, 1159735.34)
_FLAT, _MOST_STEPS = 12, 1000
# With these scales, the coefficients stay well inside float32.
_SCALES = 1e-4, 1e3


@dataclass(frozen=True)
class Rounding:
    """A number times `factor`, rounded and kept from `low` to `high`, in units of `scale`."""

    factor: float
    low: float
    high: float
    scale: float


@operator
def rounded_swish(x: Tensor, first: Rounding, second: Rounding) -> Tensor:
    """The level of `x` times the level of its sigmoid. Every step counts here, so the scales go
    into the coefficients, and no bound is applied that cannot be reached."""
    flat, unit = _FLAT / first.scale, first.scale**2
    above = [c * first.scale * second.factor / unit ** (at + 1) for at, c in enumerate(_ABOVE)]
    below = [c / unit**at for at, c in enumerate(_BELOW)]

    def element(value: Expr) -> Expr:
        level = _rounded(value * first.factor, first.low, first.high)
        inside = level if first.low >= -flat else maximum(level, -flat)
        inside = inside if first.high <= flat else minimum(inside, flat)
        square = inside * inside
        ratio = inside * _horner(square, above) / _horner(square, below)
        low = second.low if second.low > 0 else None
        return level * _rounded(ratio + second.factor / 2, low, second.high)

    return elementwise("rounded_swish", element, x)


def _rounded(value: Expr, low: float | None, high: float) -> Expr:
    value = minimum(value + ROUNDER, ROUNDER + high)
    return (value if low is None else maximum(value, ROUNDER + low)) - ROUNDER


def _horner(x: Expr, terms: Sequence[float]) -> Expr:
    return reduce(lambda total, term: total * x + term, terms[2:], terms[0] * x + terms[1])


def fuse_quantized_swish(graph: Graph) -> Graph:
    readers = users(graph)
    swishes = {node for node in graph.nodes if _is_swish(node, readers)}

    def rule(node: Node, arguments: dict[str, Any]) -> Any:
        parts = _parts(arguments["x"]) if node in swishes else None
        if parts is None:
            return None
        x, first, second = parts
        factor = np.float32(arguments["factor"].data * np.float64(first.scale * second.scale))
        product = rounded_swish(x, first, second)
        return requantize(**{**arguments, "x": product, "factor": np.asarray(factor)})

    return rewrite(graph, rule) if swishes else graph


def _is_swish(node: Node, readers: Mapping[Value, Sequence[Node | None]]) -> bool:
    """Levels that others read too are stored, and then they are the cheaper thing to read."""
    if node.operator is not requantize or not _parts(product := node.inputs[0]):
        return False
    assert product.producer is not None
    reals = product.producer.inputs
    levels = [x.producer.inputs[0] for x in reals if x.producer]
    return sorted(len(readers[x]) for x in (product, *reals, *levels)) == [1, 1, 1, 1, 2]


def _parts(product: Value) -> tuple[Value, Rounding, Rounding] | None:
    """A value, its rounding and that of the sigmoid, if `product` is of these two."""
    node = product.producer
    if not node or node.operator is not ops.multiply or len(node.inputs) != 2:
        return None
    for a, b in (node.inputs, node.inputs[::-1]):
        if (x := _rounding(a)) and (gate := _rounding(b)) and (inner := gate[0].producer):
            is_usual = gate[1].factor <= _MOST_STEPS and _SCALES[0] < x[1].scale < _SCALES[1]
            if is_usual and inner.operator is ops.sigmoid and inner.inputs[0] is a:
                return *x, gate[1]
    return None


def _rounding(value: Value) -> tuple[Value, Rounding] | None:
    """What `value` was before it was quantised and dequantised, and what those did."""
    back = value.producer
    if not back or back.operator is not dequantize or value.dtype is not FLOAT32:
        return None
    there = back.inputs[0].producer
    if not there or there.operator is not requantize:
        return None
    zero, same = (number_in(one.arguments["zero_point"] or 0) for one in (there, back))
    factor, scale = number_in(there.arguments["factor"]), number_in(back.arguments["scale"])
    if zero is None or zero != same or factor is None or scale is None:
        return None
    low, high = there.arguments["levels"]
    return there.inputs[0], Rounding(factor, low - zero, high - zero, scale)
