"""ONNX's random operators."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from tensorsmith.common.errors import ModelError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import FLOAT32, INT32
from tensorsmith.compiler.ops import logic, random
from tensorsmith.compiler.ops.creation import full
from tensorsmith.frontends.onnx.node import Node, converts


def _seed(node: Node) -> Value:
    """A given seed makes calls repeat, but not the trips of a loop."""
    if (given := node.attribute("seed", None)) is None:
        return node.region.fresh_seed()
    digest = hashlib.sha256(repr(float(given)).encode()).digest()
    seed = node.graph.constant(np.uint64(int.from_bytes(digest[:8], "little")), "seed")
    for counter in node.region.counters:
        seed = random.offspring(seed, counter)
    return seed


@converts("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def _random(node: Node) -> Any:
    if node.proto.op_type.endswith("Like"):
        shape, dtype = node.input(0).shape, node.dtype("dtype", node.input(0).dtype)
    else:
        shape, dtype = node.attribute("shape"), node.dtype("dtype", FLOAT32)
    if "Normal" in node.proto.op_type:
        mean, scale = node.attribute("mean", 0.0), node.attribute("scale", 1.0)
        return random.normal(_seed(node), shape, dtype, mean, scale)
    low, high = node.attribute("low", 0.0), node.attribute("high", 1.0)
    return random.uniform(_seed(node), shape, dtype, low, high)


@converts("Bernoulli")
def _bernoulli(node: Node) -> Any:
    x = node.input(0)
    return ops.cast(random.bernoulli(_seed(node), x), node.dtype("dtype", x.dtype))


@converts("Multinomial")
def _multinomial(node: Node) -> Any:
    classes = random.categorical(_seed(node), node.input(0), node.attribute("sample_size", 1))
    return ops.cast(classes, node.dtype("dtype", INT32))


@converts("Dropout")
def _dropout(node: Node) -> Any:
    x, ratio, training = node.input(0), node.optional(1), node.optional(2)
    if training is None or (training.data is not None and not training.data.any()):
        kept = node.graph.call(full, x.shape, True, "bool") if any(node.proto.output[1:]) else None
        return x if kept is None else (x, kept if node.opset >= 10 else ops.cast(kept, x.dtype))
    if ratio is not None and ratio.data is not None and not 0 <= ratio.data.flat[0] < 1:
        raise ModelError(f"the ratio must be at least 0 and below 1, got {ratio.data.flat[0]}")
    share = 0.5 if ratio is None else ops.reshape(ratio, ())
    return random.dropout(_seed(node), x, logic.where(ops.reshape(training, ()), share, 0.0))
