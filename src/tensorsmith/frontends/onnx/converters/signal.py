"""ONNX's signal processing."""

from __future__ import annotations

from typing import Any

from tensorsmith.common.errors import ModelError
from tensorsmith.compiler import ops
from tensorsmith.compiler.ir.dtype import FLOAT32
from tensorsmith.compiler.ir.sizes import product
from tensorsmith.compiler.ops.fourier import cosine_window, dft, mel_filters, stft
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.onnx.node import Node, converts


@converts("DFT")
def _dft(node: Node) -> Any:
    if node.opset < 20:
        axis = node.attribute("axis", 1)
    else:
        axis, *others = node.integers("axis", 2, since=20) or [-2]
        if others:
            raise ModelError("it takes one axis")
    length = None if node.optional(1) is None else node.size(1)
    inverse, onesided = (node.flag(name) for name in ("inverse", "onesided"))
    return dft(node.input(0), axis, length, inverse, onesided)


@converts("STFT")
def _stft(node: Node) -> Any:
    x, window = node.input(0), node.optional(2)
    # PyTorch exports a real signal without the axis of its parts.
    x = ops.reshape(x, (*x.shape, 1)) if x.ndim == 2 else x
    require_rank(x, "the signal", 3)
    if node.optional(3) is not None:
        length = node.size(3)
    else:
        length = x.shape[1] if window is None else product(window.shape)
    return stft(x, window, length, node.size(1), node.flag("onesided", True))


@converts("HannWindow", "HammingWindow", "BlackmanWindow")
def _window(node: Node) -> Any:
    alpha, beta = (25 / 46, 21 / 46) if node.opset < 29 else (0.54, 0.46)
    terms = {
        "HannWindow": (0.5, -0.5),
        "HammingWindow": (node.attribute("alpha", alpha), -node.attribute("beta", beta)),
        "BlackmanWindow": (0.42, -0.5, 0.08),
    }[node.proto.op_type]
    periodic, dtype = node.flag("periodic", True), node.dtype("output_datatype", FLOAT32)
    return node.graph.call(cosine_window, node.size(0), terms, periodic, dtype)


@converts("MelWeightMatrix")
def _mel_weight_matrix(node: Node) -> Any:
    counts, dtype = map(node.size, range(3)), node.dtype("output_datatype", FLOAT32)
    return node.graph.call(mel_filters, *counts, node.scalar(3), node.scalar(4), dtype)
