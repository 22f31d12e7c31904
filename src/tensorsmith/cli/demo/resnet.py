"""ResNet-18, built from the operators. Weights go by the names that timm and torchvision use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph

_NORM = ("weight", "bias", "running_mean", "running_var")


def _blocks() -> Iterator[tuple[str, int, int]]:
    """The name, input channels and output channels of each residual block."""
    channels = 64
    for layer, width in enumerate((64, 128, 256, 512), start=1):
        for block in range(2):
            yield f"layer{layer}.{block}", channels, width
            channels = width


def resnet18(weights: Mapping[str, NDArray[Any]]) -> Graph:
    graph = Graph()

    def normalised_conv(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        weight = weights[f"{conv}.weight"]
        with graph.labelled(conv):
            x = ops.conv(x, weight, strides=stride, pads=weight.shape[-1] // 2)
            return ops.batch_norm(x, *(weights[f"{norm}.{part}"] for part in _NORM))

    x = ops.relu(normalised_conv(graph.input("data", (1, 3, 224, 224)), "conv1", "bn1", stride=2))
    x = ops.max_pool(x, 3, strides=2, pads=1)
    for name, channels, width in _blocks():
        y = ops.relu(normalised_conv(x, f"{name}.conv1", f"{name}.bn1", width // channels))
        y = normalised_conv(y, f"{name}.conv2", f"{name}.bn2")
        if width != channels:
            x = normalised_conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride=2)
        x = ops.relu(y + x)
    graph.output("logits", ops.mean(x, axis=(2, 3)) @ weights["fc.weight"].T + weights["fc.bias"])
    return graph


def seeded_weights() -> dict[str, NDArray[Any]]:
    """Random weights of the right shapes, scaled so that activations neither vanish nor blow up."""
    random = np.random.default_rng(0)
    weights: dict[str, NDArray[Any]] = {}

    def add(conv: str, norm: str, channels: int, width: int, side: int) -> None:
        deviation = (channels * side * side) ** -0.5
        weights[f"{conv}.weight"] = random.normal(0, deviation, (width, channels, side, side))
        for part, middle in zip(_NORM, (1, 0, 0, 1), strict=True):
            weights[f"{norm}.{part}"] = random.uniform(middle - 0.1, middle + 0.1, width)

    add("conv1", "bn1", 3, 64, 7)
    for name, channels, width in _blocks():
        add(f"{name}.conv1", f"{name}.bn1", channels, width, 3)
        add(f"{name}.conv2", f"{name}.bn2", width, width, 3)
        if width != channels:
            add(f"{name}.downsample.0", f"{name}.downsample.1", channels, width, 1)
    weights["fc.weight"] = random.normal(0, 512**-0.5, (1000, 512))
    weights["fc.bias"] = random.normal(0, 0.1, 1000)
    return {name: array.astype(np.float32) for name, array in weights.items()}
