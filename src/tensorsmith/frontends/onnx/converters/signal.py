"""ONNX's signal processing."""

from __future__ import annotations

from typing import Any

import onnx

from tensorsmith import ops
from tensorsmith.errors import ModelError
from tensorsmith.frontends.onnx.node import Node, converts
from tensorsmith.frontends.onnx.reader import element_type
from tensorsmith.ir.dtype import DType
from tensorsmith.ir.sizes import product
from tensorsmith.ops.fourier import cosine_window, dft, mel_filters, stft
from tensorsmith.ops.validate import require_rank


def _output_type(node: Node) -> DType:
    return element_type(node.attribute("output_datatype", onnx.TensorProto.FLOAT))


@converts("DFT")
def _dft(node: Node) -> Any:
    if node.opset < 20:
        axis = node.attribute("axis", 1)
    else:
        axis, *others = node.integers("axis", 2, since=20) or [-2]
        if others:
            raise ModelError("it takes one axis")
    length = None if node.optional(1) is None else node.size(1)
    inverse, onesided = (bool(node.attribute(name, 0)) for name in ("inverse", "onesided"))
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
    return stft(x, window, length, node.size(1), bool(node.attribute("onesided", 1)))


@converts("HannWindow", "HammingWindow", "BlackmanWindow")
def _window(node: Node) -> Any:
    alpha, beta = (25 / 46, 21 / 46) if node.opset < 29 else (0.54, 0.46)
    terms = {
        "HannWindow": (0.5, -0.5),
        "HammingWindow": (node.attribute("alpha", alpha), -node.attribute("beta", beta)),
        "BlackmanWindow": (0.42, -0.5, 0.08),
    }[node.proto.op_type]
    periodic = bool(node.attribute("periodic", 1))
    return node.graph.call(cosine_window, node.size(0), terms, periodic, _output_type(node))


@converts("MelWeightMatrix")
def _mel_weight_matrix(node: Node) -> Any:
    counts = (node.size(at) for at in range(3))
    return node.graph.call(mel_filters, *counts, node.scalar(3), node.scalar(4), _output_type(node))
