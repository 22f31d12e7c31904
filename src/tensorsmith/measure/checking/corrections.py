"""The operators that onnx.reference gets wrong, as the standard defines them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from tensorsmith.measure.checking.surgery import attribute
from tensorsmith.measure.comparison import Array


def corrections(opset: int) -> list[type[OpRun]]:
    found: list[type[OpRun]] = [AveragePool, LpPool, MaxPool]
    if opset < 14:
        found.append(BatchNormalization)
    if opset < 13:
        found += [_on_rows(name, row) for name, row in _ROW_FUNCTIONS.items()]
    if opset < 7:
        found += [_from_axis(name, pairs) for name, pairs in _PAIR_FUNCTIONS.items()]
    return found


class BatchNormalization(OpRun):
    """onnx.reference mixes the batch's own statistics into the stored ones before opset 14."""

    def _run(self, x: Array, *vectors: Array, epsilon: float = 1e-5, **_: Any) -> tuple[Array]:
        padding = (1,) * (x.ndim - 1 - vectors[0].ndim)
        scale, bias, mean, variance = (v.reshape(*v.shape, *padding) for v in vectors)
        return (((x - mean) / np.sqrt(variance + epsilon) * scale + bias).astype(x.dtype),)


def _log_softmax(rows: Array) -> Array:
    shifted = rows - rows.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


_ROW_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "LogSoftmax": _log_softmax,
    "Softmax": lambda rows: np.exp(_log_softmax(rows)),
    "Hardmax": lambda rows: np.arange(rows.shape[1]) == rows.argmax(axis=1, keepdims=True),
}


def _on_rows(name: str, function: Callable[[Array], Array]) -> type[OpRun]:
    """Before opset 13 these flatten all axes from `axis` on, which onnx.reference does not."""

    def run(self: OpRun, x: Array, **_: Any) -> tuple[Array]:
        axis: Any = attribute(self.onnx_node, "axis", 1)
        rows = x.reshape(np.prod(x.shape[:axis], dtype=int), -1)
        return (function(rows).reshape(x.shape).astype(x.dtype),)

    return type(name, (OpRun,), {"_run": run})


_PAIR_FUNCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Div": lambda a, b: (a / b).astype(a.dtype),
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Pow": np.power,
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}


def _from_axis(name: str, function: Callable[[Array, Array], Array]) -> type[OpRun]:
    """Before opset 7 the second operand starts at `axis`, and slopes run along the channels."""

    def run(self: OpRun, a: Array, b: Array, **_: Any) -> tuple[Array]:
        usual = 1 if name == "PRelu" and b.ndim == 1 else a.ndim - b.ndim
        axis: Any = attribute(self.onnx_node, "axis", usual)
        return (np.asarray(function(a, b.reshape(b.shape + (1,) * (a.ndim - axis - b.ndim)))),)

    return type(name, (OpRun,), {"_run": run})


class _Windows:
    """The windows of a pool, indexed by image, channel, position and one last axis of taps.

    onnx.reference drops NaN from them, miscounts those that overhang, and pads the wrong side.
    """

    def __init__(self, x: Array, kernel_shape: Sequence[int], **given: Any) -> None:
        rank, mode = len(kernel_shape), given.get("auto_pad") or ""
        strides, dilations = (given.get(name) or [1] * rank for name in ("strides", "dilations"))
        pads, places, padded = given.get("pads") or [0] * 2 * rank, [], []
        for at, (size, taps) in enumerate(zip(x.shape[2:], kernel_shape, strict=True)):
            stride, reach = strides[at], (taps - 1) * dilations[at] + 1
            before, after = pads[at::rank]
            if mode.startswith("SAME"):
                total = max((size - 1) // stride * stride + reach - size, 0)
                before = (total + (mode == "SAME_LOWER")) // 2
                after = total - before
            last = size + after - reach
            if given.get("ceil_mode"):
                last = min(last + stride - 1, max(last, size - 1))
            firsts = np.arange(-before, last + 1, stride)
            place = np.add.outer(firsts, np.arange(0, reach, dilations[at]))
            places.append(np.expand_dims(place, [n for n in range(2 * rank) if n % rank != at]))
            padded.append(places[-1] < size + after)
        *places, counted = np.broadcast_arrays(*places, reduce(np.logical_and, padded))
        shape = (*counted.shape[:rank], np.prod(kernel_shape))
        wanted = [place.reshape(shape) for place in places]
        self.places = [p.clip(0, size - 1) for p, size in zip(wanted, x.shape[2:], strict=True)]
        self.inside = np.equal(self.places, wanted).all(0)
        self.inside_padding = counted.reshape(shape)
        self.values = x.reshape(*x.shape[:2], -1)[
            ..., np.ravel_multi_index(self.places, x.shape[2:])
        ].astype(float)


class AveragePool(OpRun):
    def _run(self, x: Array, count_include_pad: int = 0, **given: Any) -> tuple[Array]:
        windows = _Windows(x, **given)
        counted = windows.inside_padding if count_include_pad else windows.inside
        return ((windows.values.sum(-1, where=windows.inside) / counted.sum(-1)).astype(x.dtype),)


class LpPool(OpRun):
    def _run(self, x: Array, p: float = 2, **given: Any) -> tuple[Array]:
        windows = _Windows(x, **given)
        total = (np.abs(windows.values) ** p).sum(-1, where=windows.inside)
        return ((total ** (1 / p)).astype(x.dtype),)


class MaxPool(OpRun):
    def _run(self, x: Array, storage_order: int = 0, **given: Any) -> tuple[Array, ...]:
        windows = _Windows(x, **given)
        largest = windows.values.max(-1, where=windows.inside, initial=-np.inf, keepdims=True)
        best = windows.inside & ((windows.values == largest) | np.isnan(windows.values))
        flat = np.ravel_multi_index(
            windows.places, x.shape[2:], order="F" if storage_order else "C"
        )
        chosen = np.take_along_axis(flat[None, None], best.argmax(-1, keepdims=True), -1)[..., 0]
        images = np.arange(np.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
        results = largest[..., 0].astype(x.dtype), images * np.prod(x.shape[2:]) + chosen
        return results[: len(self.onnx_node.output)]
