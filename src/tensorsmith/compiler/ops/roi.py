"""Pools over regions of interest, whose sizes come from data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from tensorsmith.compiler.ir.build import all_of, as_index, call, cast, maximum, minimum, select
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.lang.loops import Array, Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.sums import Sums
from tensorsmith.compiler.ops.expect import require_choice, require_shape
from tensorsmith.compiler.ops.interpolation import clamp, floor_index
from tensorsmith.compiler.ops.movement import transpose
from tensorsmith.compiler.ops.operator import operator, require
from tensorsmith.compiler.ops.precision import widened
from tensorsmith.compiler.ops.validate import per_axis, require_float, require_rank

# Bounds the time that a huge or infinite region can take.
_MOST_SAMPLES = 1 << 12


class _Bins:
    """Loops over the bins of all regions. The channels of `pixels` come last, to be vectorized."""

    def __init__(self, name: str, x: Tensor, regions: Dim, bins: Sequence[int]) -> None:
        require_float(x)
        require_rank(x, "the input", 4)
        self.images, self.channels, *self.sizes = x.shape
        require(all_of(*(size > 0 for size in self.sizes)), "the image is empty")
        self.b, self.bins = Loops(name), per_axis(bins, 2, "the pooled shape")
        self.pixels: Tensor = transpose(widened(x), (0, 2, 3, 1))
        self._result = self.b.output((regions, self.channels, *self.bins), x.dtype)

    def image(self, index: Expr) -> Expr:
        image = self.b.let(as_index(index), "image")
        inside = all_of(image >= 0, image < self.images)
        message = "a region is in image {} of {}"
        self.b.check(inside, message, image, self.images, failure="IndexError")
        return image

    @contextmanager
    def each_region(self) -> Iterator[Expr]:
        with self.b.range(self._result.shape[0], name="region", kind="parallel") as region:
            yield region

    @contextmanager
    def each_bin(self, region: Expr) -> Iterator[tuple[tuple[Expr, Expr], Array]]:
        """Gives the bin's position, and a value for each channel, which is stored afterwards."""
        b = self.b
        with b.range(self.bins[0], name="row") as row, b.range(self.bins[1], name="column") as at:
            values = b.scratch(self.channels, self.pixels.dtype, "values")
            yield (row, at), values
            with b.range(self.channels, name="c") as c:
                self._result[region, c, row, at] = values[c]

    @contextmanager
    def each_channel(self) -> Iterator[Expr]:
        with self.b.range(self.channels, name="c", kind="vectorized") as c:
            yield c


@operator
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    bins: Sequence[int],
    *,
    scale: float = 1.0,
    samples: int = 0,
    mode: str = "avg",
    half_pixel: bool = True,
) -> Tensor:
    """Cut each of `regions[r] = (x1, y1, x2, y2)` of image `images[r]` into `bins`, and pool
    `samples` by `samples` interpolated points of each, or by default about one for each pixel.

    As ONNX defines it, the mode "max" takes the largest of the weighted corners of all points.
    """
    require_choice(mode, ("avg", "max"), "the mode")
    require_rank(regions, "the regions", 2)
    require_shape(regions, (regions.shape[0], 4), "the regions")
    require_shape(images, regions.shape[:1], "the images of the regions")
    pool = _Bins("roi_align", x, regions.shape[0], bins)
    b, real = pool.b, pool.pixels.dtype
    with pool.each_region() as region:
        image, starts, steps, counts = pool.image(images[region]), [], [], []
        for at, parts in enumerate(pool.bins):
            low, high = (cast(real, regions[region, end - at]) * scale for end in (1, 3))
            starts.append(b.let(low - (0.5 if half_pixel else 0), "start"))
            steps.append(b.let((high - low if half_pixel else maximum(high - low, 1)) / parts))
            count = samples if samples > 0 else floor_index(call("ceil", steps[at]))
            counts.append(b.let(maximum(count, 0), "samples"))
            message = (
                f"a bin would take {{}} samples along an axis, and the limit is {_MOST_SAMPLES}"
            )
            b.check(counts[at] <= _MOST_SAMPLES, message, counts[at])
        points = counts[0] * counts[1]

        def neighbours(at: int, part: Expr, sample: Expr) -> list[tuple[Expr, Expr]]:
            within = (cast(real, sample) + 0.5) * steps[at] / cast(real, counts[at])
            return _neighbours(
                b, starts[at] + cast(real, part) * steps[at] + within, pool.sizes[at]
            )

        with pool.each_bin(region) as ((row, column), values):
            sums = Sums(b, values.shape, real, points) if mode == "avg" else None
            values.fill(select(points > 0, real.limits[0], 0.0))
            with b.range(counts[0]) as i, b.range(counts[1]) as j:
                rows, columns = neighbours(0, row, i), neighbours(1, column, j)
                with pool.each_channel() as c:
                    corners = [
                        v * w * pool.pixels[image, p, q, c] for p, v in rows for q, w in columns
                    ]
                    if sums:
                        sums.runs[c] += reduce(Expr.__add__, corners)
                    else:
                        values[c] = reduce(maximum, corners, values[c])
                if sums:
                    sums.end_step(i * counts[1] + j)
            if sums:
                with pool.each_channel() as c:
                    values[c] = sums[c] / cast(real, maximum(points, 1))
    return b.finish()  # type: ignore[no-any-return]


def _neighbours(b: Loops, place: Expr, size: Dim) -> list[tuple[Expr, Expr]]:
    """Two indices with their weights, which are zero more than a pixel away from the image."""
    end = cast(place.dtype, size)
    near = b.let(cast(place.dtype, all_of(place >= -1, place <= end)), "near")
    inside = b.let(minimum(maximum(place, 0), end - 1), "place")
    low, fraction = b.let(floor_index(inside), "low"), inside - call("floor", inside)
    return [(clamp(low, size), (1 - fraction) * near), (clamp(low + 1, size), fraction * near)]


@operator
def max_roi_pool(x: Tensor, regions: Tensor, bins: Sequence[int], scale: float = 1.0) -> Tensor:
    """The largest pixel in each of the `bins` of `regions[r] = (image, x1, y1, x2, y2)`, which are
    rounded to whole pixels and include their ends. An empty bin gives zero."""
    require_rank(regions, "the regions", 2)
    require_shape(regions, (regions.shape[0], 5), "the regions")
    pool = _Bins("max_roi_pool", x, regions.shape[0], bins)
    b, real = pool.b, pool.pixels.dtype
    with pool.each_region() as region:
        image = pool.image(floor_index(regions[region, 0]))

        def pixel(column: int) -> Expr:
            place = cast(real, regions[region, column]) * scale
            return select(place < 0, -floor_index(0.5 - place), floor_index(place + 0.5))

        def span(at: int, part: Expr) -> list[Expr]:
            first, last = pixel(2 - at), pixel(4 - at)
            step = cast(real, maximum(last - first + 1, 1)) / pool.bins[at]
            ends = cast(real, part) * step, call("ceil", cast(real, part + 1) * step)
            return [b.let(clamp(first + floor_index(end), pool.sizes[at] + 1)) for end in ends]

        with pool.each_bin(region) as ((row, column), values):
            (top, bottom), (left, right) = span(0, row), span(1, column)
            values.fill(select(all_of(top < bottom, left < right), real.limits[0], 0.0))
            with b.range(top, bottom) as i, b.range(left, right) as j:
                p, q = map(clamp, (i, j), pool.sizes)
                with pool.each_channel() as c:
                    values[c] = maximum(values[c], pool.pixels[image, p, q, c])
    return b.finish()  # type: ignore[no-any-return]
