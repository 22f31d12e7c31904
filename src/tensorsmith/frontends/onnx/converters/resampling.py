"""ONNX's operators that read between elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsmith.errors import ModelError, ShapeError
from tensorsmith.frontends.onnx.node import Node, converts
from tensorsmith.graph.graph import Value
from tensorsmith.ir.sizes import same_size
from tensorsmith.ops.resize import Interpolation, resize, scaled_size
from tensorsmith.ops.validate import normal_axes

# The names that some operators have, or had, for the modes.
_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def _mode(node: Node, default: str) -> str:
    mode: str = node.attribute("mode", default)
    return _MODES.get(mode, mode)


def _given(node: Node, position: int) -> Value | None:
    """An optional input, which exporters also omit by making it empty."""
    value = node.optional(position)
    return None if value is None or any(same_size(size, 0) for size in value.shape) else value


@converts("Upsample")
def _upsample(node: Node) -> Any:
    how = Interpolation(_mode(node, "nearest"), "asymmetric", "floor_if_enlarging")
    x = node.input(0)
    scales = node.attribute("scales") if node.opset < 9 else node.known(1).tolist()
    return _scaled(x, scales, how, range(x.ndim), None)


@converts("Resize")
def _resize(node: Node) -> Any:
    if node.opset < 11:
        return _upsample(node)
    x, region = node.input(0), _given(node, 1)
    how = Interpolation(
        _mode(node, "nearest"),
        node.attribute("coordinate_transformation_mode", "half_pixel"),
        node.attribute("nearest_mode", "round_prefer_floor"),
        node.attribute("cubic_coeff_a", -0.75),
        bool(node.attribute("antialias", 0)),
        bool(node.attribute("exclude_outside", 0)),
        node.attribute("extrapolation_value", 0.0),
    )
    axes = normal_axes(node.attribute("axes", None), x.ndim)
    if _given(node, 3) is not None:
        policy = node.attribute("keep_aspect_ratio_policy", "stretch")
        sizes = node.integers("sizes", 3, 11)
        return resize(x, sizes, how, axes=axes, region=region, keep_aspect=policy)
    if _given(node, 2) is None:
        raise ModelError("it has neither scales nor sizes")
    return _scaled(x, node.known(2).tolist(), how, axes, region)


def _scaled(
    x: Value, scales: Sequence[float], how: Interpolation, axes: Sequence[int], region: Value | None
) -> Any:
    if len(scales) != len(axes):
        raise ShapeError(f"got {len(scales)} scales for {len(axes)} axes")
    sizes = [scaled_size(x.shape[at], scale) for at, scale in zip(axes, scales, strict=True)]
    return resize(x, sizes, how, axes=axes, scales=scales, region=region)
