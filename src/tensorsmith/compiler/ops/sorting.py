"""Operators that put elements in order, by means of a binary heap."""

from __future__ import annotations

from collections.abc import Callable

from tensorsmith.compiler.ir.build import (
    all_of,
    any_of,
    as_index,
    logical_not,
    maximum,
    minimum,
    select,
)
from tensorsmith.compiler.ir.dtype import INT64, DType
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.sizes import product, unravel
from tensorsmith.compiler.lang.loops import Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.operator import operator, require, require_equal
from tensorsmith.compiler.ops.precision import working_dtype
from tensorsmith.compiler.ops.validate import normal_axis, require_float, require_rank

# A key, and the place that it came from.
_Entry = tuple[Expr, Expr]
# The least and the greatest coordinate along one axis, then along the other.
_Box = tuple[Expr, Expr, Expr, Expr]


def _precedes(a: _Entry, b: _Entry, *, largest: bool) -> Expr:
    """A total order. NaN counts as the largest key, and of equal keys the earlier goes first."""

    def above(x: Expr, y: Expr) -> Expr:
        return any_of(x > y, all_of(x != x, y == y)) if x.dtype.is_float else x > y

    first, second = (a[0], b[0]) if largest else (b[0], a[0])
    return any_of(above(first, second), all_of(logical_not(above(second, first)), a[1] < b[1]))


class _Heap:
    """Entries in scratch memory. No entry is `higher` than its parent, and the root is entry 0."""

    def __init__(
        self, b: Loops, capacity: Dim, dtype: DType, higher: Callable[[_Entry, _Entry], Expr]
    ) -> None:
        self._b, self._higher = b, higher
        self._keys = b.scratch(capacity, dtype, "keys")
        self._places = b.scratch(capacity, INT64, "places")

    def __getitem__(self, at: Dim) -> _Entry:
        return self._keys[at], self._places[at]

    def __setitem__(self, at: Dim, entry: _Entry) -> None:
        self._keys[at], self._places[at] = entry

    def arrange(self, size: Dim) -> None:
        """Make a heap of the first `size` entries."""
        with self._b.range(size // 2) as step:
            at = size // 2 - 1 - step
            self.sink(self[at], at, size)

    def sink(self, entry: _Entry, start: Dim, size: Dim) -> None:
        """Put `entry` in the place of the one at `start`, and move it down to where it belongs."""
        b = self._b
        hole, end = b.scalar(as_index(start), name="hole"), b.scalar(as_index(size), name="end")
        with b.while_(lambda: 2 * hole.value + 1 < end.value):
            left = 2 * hole.value + 1
            right = minimum(left + 1, size - 1)
            child = b.let(select(self._higher(self[right], self[left]), right, left), "child")
            with b.if_(self._higher(self[child], entry)):
                self[hole.value] = self[child]
                hole.value = child
            with b.else_():
                end.value = 0
        self[hole.value] = entry

    def pop(self, size: Dim) -> _Entry:
        """Take the root out of a heap of `size` entries."""
        root = self[0]
        self.sink(self[size - 1], 0, size - 1)
        return root


@operator
def top_k(x: Tensor, k: Dim, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along `axis`, in order, and their indices.

    Equal elements keep their order, and NaN counts as the largest.
    """
    axis = normal_axis(axis, x.ndim)
    size, others = x.shape[axis], (*x.shape[:axis], *x.shape[axis + 1 :])
    require(all_of(k >= 0, k <= size), "cannot take {} of {} elements", k, size)
    b = Loops("top_k")
    shape = (*others[:axis], k, *others[axis:])
    values, indices = b.output(shape, x.dtype), b.output(shape, INT64)
    kind = "parallel" if others else "serial"
    with b.if_(k > 0), b.range(product(others), name="row", kind=kind) as row:
        rest = unravel(row, others)

        def at(index: Expr) -> tuple[Expr, ...]:
            return (*rest[:axis], index, *rest[axis:])

        # The root is the worst of the best so far, so most elements cost one comparison.
        heap = _Heap(b, k, x.dtype, lambda p, q: _precedes(q, p, largest=largest))
        with b.range(k) as i:
            heap[i] = x[at(i)], i
        heap.arrange(k)
        with b.range(k, size) as i:
            entry = b.let(x[at(i)], "key"), i
            with b.if_(_precedes(entry, heap[0], largest=largest)):
                heap.sink(entry, 0, k)
        with b.range(k) as i:
            values[at(k - 1 - i)], indices[at(k - 1 - i)] = heap.pop(k - i)
    return b.finish()  # type: ignore[no-any-return]


@operator
def suppress_boxes(
    boxes: Tensor,
    scores: Tensor,
    limit: Dim,
    overlap: float | Expr,
    least_score: float | Expr | None = None,
    centred: bool = False,
) -> tuple[Tensor, Tensor]:
    """Of `boxes[image, box, 4]` with `scores[image, class, box]`, the indices of those to keep,
    best first, as `[image, class, rank]`, and how many of them are valid, as `[image, class]`.

    A class keeps at most `limit` boxes. They score above `least_score`, and their intersection with
    a better one is at most `overlap` of their union. A box is two opposite corners or, if
    `centred`, its centre and its sizes.
    """
    require_float(boxes, scores)
    require_rank(boxes, "the boxes", 3)
    require_rank(scores, "the scores", 3)
    images, classes, count = scores.shape
    require_equal(boxes.shape[0], images, "the images of the boxes")
    require_equal(boxes.shape[1], count, "the number of boxes")
    require_equal(boxes.shape[2], 4, "the coordinates of a box")
    require(all_of(overlap >= 0, overlap <= 1), "the overlap must be from 0 to 1")
    b = Loops("suppress")
    kept, counts = b.output(scores.shape, INT64), b.output((images, classes), INT64)
    with b.range(images * classes, name="task", kind="parallel") as task:
        image, label = unravel(task, (images, classes))
        heap = _Heap(b, count, scores.dtype, lambda p, q: _precedes(p, q, largest=True))
        waiting, found = b.scalar(0, name="waiting"), b.scalar(0, name="found")
        with b.range(count) as i:
            score = scores[image, label, i]
            with b.if_(True if least_score is None else score > least_score):
                heap[waiting.value] = score, i
                waiting.value += 1
        heap.arrange(waiting.value)
        with b.while_(lambda: all_of(waiting.value > 0, found.value < limit)):
            _, candidate = heap.pop(waiting.value)
            waiting.value -= 1
            box = _box(b, boxes, image, candidate, centred=centred)
            rival, clear = b.scalar(0, name="rival"), b.scalar(True, name="clear")
            with b.while_(lambda: all_of(clear.value, rival.value < found.value)):
                other = _box(b, boxes, image, kept[image, label, rival.value], centred=centred)
                clear.value = logical_not(_overlap(box, other) > overlap)
                rival.value += 1
            with b.if_(clear.value):
                kept[image, label, found.value] = candidate
                found.value += 1
        counts[image, label] = found.value
    return b.finish()  # type: ignore[no-any-return]


def _box(b: Loops, boxes: Tensor, image: Expr, index: Expr, *, centred: bool) -> _Box:
    real = working_dtype(boxes.dtype)
    p, q, r, s = (b.let(boxes[image, index, at].astype(real), "edge") for at in range(4))
    if centred:
        return p - r / 2, p + r / 2, q - s / 2, q + s / 2
    return minimum(p, r), maximum(p, r), minimum(q, s), maximum(q, s)


def _overlap(a: _Box, b: _Box) -> Expr:
    """Intersection over union, which is NaN if neither box has an area."""
    height = maximum(minimum(a[1], b[1]) - maximum(a[0], b[0]), 0)
    width = maximum(minimum(a[3], b[3]) - maximum(a[2], b[2]), 0)
    first, second = ((box[1] - box[0]) * (box[3] - box[2]) for box in (a, b))
    return height * width / (first + second - height * width)


@operator
def list_boxes(kept: Tensor, counts: Tensor, total: Dim) -> Tensor:
    """What `suppress_boxes` found, as `total` rows of image, class and box."""
    b = Loops("list_boxes")
    rows, row = b.output((total, 3), INT64), b.scalar(0, name="row")
    with b.range(counts.shape[0]) as image, b.range(counts.shape[1]) as label:
        found = b.let(counts[image, label], "found")
        with b.range(found) as rank:
            for column, value in enumerate([image, label, kept[image, label, rank]]):
                rows[row.value, column] = value
            row.value += 1
    return b.finish()  # type: ignore[no-any-return]
