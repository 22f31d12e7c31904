"""Decision trees, as data that one kernel walks.

Numbers become unsigned keys in the same order, with NaN as 0. On the circle of keys, one test for a
range then stands for every comparison, whichever way it sends NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import or_

from tensorsmith.compiler.ir.build import as_index, cast, maximum, minimum, reinterpret, select
from tensorsmith.compiler.ir.dtype import as_dtype
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.lang.loops import Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.sums import RUN_OF_PRODUCTS
from tensorsmith.compiler.ops.broadcasting import elementwise
from tensorsmith.compiler.ops.operator import operator
from tensorsmith.compiler.ops.validate import require_float

# A step waits for two loads in a row. This many trees side by side fill that time.
LANES = 8
# The columns of a node. It leads to the node FIRST, or to the next if its FEATURE has one of the
# WIDTH keys from LOW on. A leaf has no WIDTH and leads to itself, and LOW is its row of values.
FEATURE, LOW, WIDTH, FIRST = range(4)
# How the values of leaves are joined, and what changes nothing in that.
JOINS: dict[str, tuple[Callable[[Expr, Expr], Expr], float]] = {
    "sum": (lambda a, b: a + b, 0.0),
    "min": (minimum, math.inf),
    "max": (maximum, -math.inf),
}
# The rows that go through a group of trees while it is cached.
_ROWS = 128


@operator
def ordered_keys(x: Tensor) -> Tensor:
    """Unsigned integers that compare as the floats of `x` do. NaN is 0, and no number is 1."""
    require_float(x)
    unsigned, middle = as_dtype(f"uint{x.dtype.bits}"), 1 << (x.dtype.bits - 1)

    def key(value: Expr) -> Expr:
        bits = reinterpret(unsigned, value)
        return select(value != value, 0, select(bits < middle, bits + middle, 0 - bits))

    return elementwise("keys", key, x)


@operator
def walk_trees(
    keys: Tensor, nodes: Tensor, values: Tensor, columns: Tensor, lanes: int, width: Dim, join: str
) -> Tensor:
    """The values of the leaves that the rows of `keys` reach, as `[run, row, width]`. Each run of
    trees is joined in order, and is short enough for a sum to stay accurate.

    The first `nodes` are the roots, in groups of `lanes`. The values of a group go to the result's
    columns from `columns[group]` on.
    """
    (rows, _), (groups,), (combine, neutral) = keys.shape, columns.shape, JOINS[join]
    length = RUN_OF_PRODUCTS // lanes
    runs, blocks = (groups + length - 1) // length, (rows + _ROWS - 1) // _ROWS
    b = Loops("walk_trees")
    out = b.output((runs, rows, width), values.dtype)
    with b.range(blocks * runs, name="task", kind="parallel") as task:
        run, top = task % runs, task // runs * _ROWS
        bottom = minimum(top + _ROWS, rows)
        with b.range(top, bottom, name="row") as row, b.range(width, name="column") as column:
            out[run, row, column] = neutral
        with b.range(run * length, minimum((run + 1) * length, groups), name="group") as group:
            start = b.let(as_index(columns[group]), "start")
            with b.range(top, bottom, name="row") as row:
                leaves = _descend(b, keys, row, nodes, [group * lanes + at for at in range(lanes)])
                with b.range(values.shape[1], name="column", kind="vectorized") as column:
                    found = (values[leaf, column] for leaf in leaves)
                    place = run, row, start + column
                    out[place] = reduce(combine, found, out[place])
    result: Tensor = b.finish()
    return result


def _descend(b: Loops, keys: Tensor, row: Expr, nodes: Tensor, roots: list[Expr]) -> list[Expr]:
    """Take `row` down from all `roots` in step, so that the only branch is the one at the end."""
    places = [b.scalar(root, nodes.dtype, "node") for root in roots]
    with b.while_(lambda: reduce(or_, (nodes[x.value, WIDTH] for x in places)) != 0):
        for place in places:
            at = place.value
            is_inside = keys[row, nodes[at, FEATURE]] - nodes[at, LOW] < nodes[at, WIDTH]
            place.value = nodes[at, FIRST] + cast(nodes.dtype, is_inside)
    return [b.let(as_index(nodes[place.value, LOW]), "leaf") for place in places]
