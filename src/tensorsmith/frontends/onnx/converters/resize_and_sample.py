"""ONNX's operators that read between elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsmith.common.errors import ModelError, ShapeError
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.graph.sizing import Scalar
from tensorsmith.compiler.ir.sizes import same_size
from tensorsmith.compiler.ops.expect import require_choice
from tensorsmith.compiler.ops.resize import Interpolation, resize, scaled_size
from tensorsmith.compiler.ops.roi import max_roi_pool, roi_align
from tensorsmith.compiler.ops.sampling import affine_grid, deform_conv, grid_sample
from tensorsmith.compiler.ops.validate import normal_axes
from tensorsmith.frontends.onnx.converters.convs_and_pools import convolution_attributes
from tensorsmith.frontends.onnx.node import Node, converts

# The names that some operators have, or had, for the modes.
_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def _mode(node: Node, default: str) -> str:
    mode: str = node.attribute("mode", default)
    return _MODES.get(mode, mode)


def unless_empty(value: Value | None) -> Value | None:
    """Exporters also omit an optional input by making it empty."""
    return None if value is None or any(same_size(size, 0) for size in value.shape) else value


@converts("Upsample")
def _upsample(node: Node) -> Any:
    how = Interpolation(_mode(node, "nearest"), "asymmetric", "floor_if_enlarging")
    scales = node.attribute("scales") if node.opset < 9 else node.scalars(1)
    return _scaled(node, scales, how, range(node.input(0).ndim), None)


@converts("Resize")
def _resize(node: Node) -> Any:
    if node.opset < 11:
        return _upsample(node)
    x, region = node.input(0), unless_empty(node.optional(1))
    how = Interpolation(
        _mode(node, "nearest"),
        node.attribute("coordinate_transformation_mode", "half_pixel"),
        node.attribute("nearest_mode", "round_prefer_floor"),
        node.attribute("cubic_coeff_a", -0.75),
        node.flag("antialias"),
        node.flag("exclude_outside"),
        node.attribute("extrapolation_value", 0.0),
    )
    axes = normal_axes(node.attribute("axes", None), x.ndim)
    if unless_empty(node.optional(3)) is not None:
        policy = node.attribute("keep_aspect_ratio_policy", "stretch")
        return resize(x, node.sizes(3), how, axes=axes, region=region, keep_aspect=policy)
    if unless_empty(node.optional(2)) is None:
        raise ModelError("it has neither scales nor sizes")
    return _scaled(node, node.scalars(2), how, axes, region)


def _scaled(
    node: Node,
    scales: Sequence[Scalar],
    how: Interpolation,
    axes: Sequence[int],
    region: Value | None,
) -> Any:
    x = node.input(0)
    if len(scales) != len(axes):
        raise ShapeError(f"got {len(scales)} scales for {len(axes)} axes")
    pairs = zip(axes, scales, strict=True)
    sizes = [node.sizing.size(scaled_size(x.shape[at], scale)) for at, scale in pairs]
    return resize(x, sizes, how, axes=axes, scales=scales, region=region)


@converts("GridSample")
def _grid_sample(node: Node) -> Any:
    padding, corners = node.attribute("padding_mode", "zeros"), node.flag("align_corners")
    return grid_sample(node.input(0), node.input(1), _mode(node, "linear"), padding, corners)


@converts("AffineGrid")
def _affine_grid(node: Node) -> Any:
    return affine_grid(node.input(0), node.sizes(1)[2:], node.flag("align_corners"))


@converts("DeformConv")
def _deform_conv(node: Node) -> Any:
    return deform_conv(
        *map(node.input, range(3)),
        *map(node.optional, (3, 4)),
        offset_groups=node.attribute("offset_group", 1),
        **convolution_attributes(node, node.input(1)),
    )


@converts("RoiAlign")
def _roi_align(node: Node) -> Any:
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    coordinates = node.attribute("coordinate_transformation_mode", default)
    require_choice(coordinates, ("half_pixel", "output_half_pixel"), "the transformation")
    return roi_align(
        *map(node.input, range(3)),
        (node.attribute("output_height", 1), node.attribute("output_width", 1)),
        scale=node.attribute("spatial_scale", 1.0),
        samples=node.attribute("sampling_ratio", 0),
        mode=node.attribute("mode", "avg").lower(),
        half_pixel=coordinates == "half_pixel",
    )


@converts("MaxRoiPool")
def _max_roi_pool(node: Node) -> Any:
    bins, scale = node.attribute("pooled_shape"), node.attribute("spatial_scale", 1.0)
    return max_roi_pool(node.input(0), node.input(1), bins, scale)
