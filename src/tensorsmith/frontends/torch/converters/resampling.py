"""`interpolate` and `grid_sample`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.build import all_of, any_of, as_condition, as_index, cast, select
from tensorsmith.compiler.ir.dtype import FLOAT32, FLOAT64, UINT8
from tensorsmith.compiler.ir.expr import Const, Dim, Expr
from tensorsmith.compiler.ir.sizes import larger, normal, same_size
from tensorsmith.compiler.ops.resize import Interpolation, Ratio, resize
from tensorsmith.compiler.ops.sampling import grid_sample
from tensorsmith.frontends.torch.call import Call, converts

# Up to this sum of height and width, PyTorch gives an image to its kernel for channels-last.
_SMALL_IMAGE = 128


@converts("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(call: Call, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Any:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return grid_sample(x, grid, modes[mode], paddings[padding], corners)


def _axes(x: Value, sizes: Sequence[Dim], scales: Sequence[Any]) -> list[tuple[Dim, Dim, Any]]:
    """For each axis its size, its new size, and the scale if one is given."""
    if any(isinstance(scale, Expr) for scale in scales):
        raise UnsupportedError("the scale factor must be a constant")
    given = [float(scale) if scale and scale > 0 else None for scale in scales]
    return list(zip(x.shape[2:], sizes, given + [None] * (len(sizes) - len(given)), strict=True))


def _ratio(call: Call, size: Dim, target: Dim, scale: Any, is_ignored: Expr | bool) -> Ratio:
    """PyTorch goes by the scale, but where it `is_ignored` by the sizes that it has led to."""
    if scale is None or (scale.is_integer() and same_size(target, size * int(scale))):
        return target, size
    test = call.sizing.decide(as_condition(is_ignored))
    if isinstance(test, Const):
        return (target, size) if test.value else (scale, 1)
    return select(test, cast(FLOAT64, target) / cast(FLOAT64, size), scale), 1


def _nearest(how: Interpolation, call: Call, x: Value, sizes: Sequence[Dim], *scales: Any) -> Any:
    """PyTorch has two kernels, which do not always pick the same elements."""
    sizes, source = call.shape(sizes), call.node.args[0]
    traced = source.meta["val"]  # type: ignore[union-attr]
    by_pixel = any_of(
        all_of(len(sizes) > 1, str(traced.stride(1)) == "1", x.shape[1] > 3),
        len(sizes) == 2 and sizes[0] + sizes[1] <= _SMALL_IMAGE,
    )

    def ratio(size: Dim, target: Dim, scale: Any) -> Ratio:
        is_plain = all_of(how is _NEAREST, by_pixel, any_of(target == size, target == 2 * size))
        above, below = _ratio(call, size, target, scale, is_plain)
        if x.dtype is not FLOAT64:
            return above, below
        step = cast(FLOAT64, below) / cast(FLOAT64, above)
        return 1, select(by_pixel, cast(FLOAT32, step), step)

    return resize(x, sizes, how, scales=[ratio(*axis) for axis in _axes(x, sizes, scales)])


def _interpolate(
    how: Interpolation, call: Call, x: Value, sizes: Sequence[Dim], corners: bool, *scales: Any
) -> Any:
    sizes = call.shape(sizes)
    copies = how.mode == "linear" or how.antialias or x.dtype is UINT8

    def ratio(size: Dim, target: Dim, scale: Any) -> Ratio:
        if corners:
            return larger(target - 1, 1), normal(select(target > 1, size - 1, 0))
        return _ratio(call, size, target, scale, copies and target == size)

    # With antialiasing, aligning the corners changes only the scale.
    how = replace(how, coordinates="asymmetric") if corners and not how.antialias else how
    return resize(x, sizes, how, scales=[ratio(*axis) for axis in _axes(x, sizes, scales)])


def _by_size_or_scale(convert: Callable[..., Any], call: Call, x: Value, *arguments: Any) -> Any:
    sizes, *options, scales = arguments
    if sizes is None:
        pairs = zip(x.shape[2:], scales, strict=True)
        sizes = [_scaled(size, scale) for size, scale in pairs]
    return convert(call, x, sizes, *options, *(scales or ()))


def _scaled(size: Dim, scale: float) -> Dim:
    """As PyTorch rounds it: down, after a product of doubles."""
    if isinstance(size, int):
        return int(size * scale)
    top, bottom = float(scale).as_integer_ratio()
    if bottom <= 1024:
        return size * top // bottom
    return as_index(cast("int64", cast("float64", size) * scale))


_NEAREST = Interpolation("nearest", "asymmetric", "floor", like_pytorch=True)
_LINEAR = Interpolation("linear", like_pytorch=True)
_SMOOTH = replace(_LINEAR, antialias=True, exclude_outside=True, cubic_coefficient=-0.5)
_EXACT = replace(_NEAREST, coordinates="tf_half_pixel_for_nn")
_RESAMPLING = {
    **{f"upsample_nearest{rank}d": partial(_nearest, _NEAREST) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_nearest, _EXACT) for rank in (1, 2, 3)},
    "upsample_linear1d": partial(_interpolate, _LINEAR),
    "upsample_bilinear2d": partial(_interpolate, _LINEAR),
    "upsample_trilinear3d": partial(_interpolate, _LINEAR),
    "upsample_bicubic2d": partial(_interpolate, replace(_LINEAR, mode="cubic")),
    "_upsample_bilinear2d_aa": partial(_interpolate, _SMOOTH),
    "_upsample_bicubic2d_aa": partial(_interpolate, replace(_SMOOTH, mode="cubic")),
}
for _name, _converter in _RESAMPLING.items():
    converts(_name)(_converter)
    converts(f"{_name}.vec")(partial(_by_size_or_scale, _converter))
