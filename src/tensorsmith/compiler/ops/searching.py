"""Binary search."""

from __future__ import annotations

from tensorsmith.compiler.ir.build import logical_not, select
from tensorsmith.compiler.ir.dtype import INT64
from tensorsmith.compiler.lang.loops import Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.indexing import every_index
from tensorsmith.compiler.ops.operator import operator, require_equal
from tensorsmith.compiler.ops.validate import common_dtype, require_rank


@operator
def search_sorted(table: Tensor, x: Tensor, right: bool = False) -> Tensor:
    """Where each of `x` would go in the ascending last axis of `table`: before its equals, or with
    `right` after them. NaN goes last. Any other axes of `table` are the first of `x`."""
    common_dtype(table, x)
    require_rank(table, "the table", 1, x.ndim + 1)
    *batch, length = table.shape
    for found, size in zip(x.shape, batch, strict=False):
        require_equal(found, size, "the number of tables")
    b = Loops("search_sorted")
    out = b.output(x.shape, INT64)
    with every_index(b, x.shape) as i:
        low, high = b.scalar(0, name="low"), b.scalar(length, name="high")
        with b.while_(lambda: low.value < high.value):
            middle = b.let((low.value + high.value) // 2, "middle")
            entry = table(*i[: len(batch)], middle)
            is_later = b.let(logical_not(entry > x[i] if right else entry >= x[i]), "is_later")
            low.value = select(is_later, middle + 1, low.value)
            high.value = select(is_later, high.value, middle)
        out[i] = low.value
    result: Tensor = b.finish()
    return result
