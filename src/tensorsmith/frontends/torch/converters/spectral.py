"""Complex tensors, as spectrograms and rotary embeddings have them inside a model.

No graph holds a complex type, so each is a pair of real values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.build import call as intrinsic
from tensorsmith.compiler.ir.build import cast
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import product
from tensorsmith.compiler.ops import logic, pointwise
from tensorsmith.compiler.ops.broadcasting import broadcast_shape
from tensorsmith.compiler.ops.fourier import dft
from tensorsmith.compiler.ops.movement import broadcast_to, reshape, stack
from tensorsmith.compiler.ops.slicing import take_one
from tensorsmith.frontends.torch.call import COMPLEX_CONVERTERS, CONVERTERS, Call, Complex, converts

takes_complex = partial(converts, table=COMPLEX_CONVERTERS)


@converts("view_as_complex")
def _from_pairs(call: Call, x: Value) -> Complex:
    return Complex(take_one(x, 0, -1), take_one(x, 1, -1))


@takes_complex("view_as_real")
def _to_pairs(call: Call, z: Complex) -> Any:
    return stack([z.real, z.imag], -1)


@converts("complex")
def _complex(call: Call, real: Value, imag: Value) -> Complex:
    shape = broadcast_shape(real.shape, imag.shape)
    return Complex(broadcast_to(real, shape), broadcast_to(imag, shape))


@converts("polar")
def _polar(call: Call, length: Value, angle: Value) -> Complex:
    return Complex(length * pointwise.cos(angle), length * pointwise.sin(angle))


@takes_complex("abs")
def _magnitude(call: Call, z: Complex) -> Any:
    return pointwise.hypot(z.real, z.imag)


@takes_complex("angle")
def _angle(call: Call, z: Complex) -> Any:
    return pointwise.atan2(z.imag, z.real)


@converts("angle")
def _angle_of_real(call: Call, x: Value) -> Any:
    x = call.tensor(x)
    return logic.where(logic.is_nan(x), x, call.tensor(logic.less(x, 0)) * math.pi)


@takes_complex("_conj", "conj_physical", "_conj_physical")
def _conjugate(call: Call, z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


def _parts(call: Call, z: Any) -> tuple[Value, Value]:
    real, imag = (z.real, z.imag) if isinstance(z, Complex | complex) else (z, 0)
    return call.tensor(real), call.tensor(imag)


@takes_complex("_to_copy")
def _converted(call: Call, z: Any, **_: Any) -> Any:
    return _complex(call, *_parts(call, z)) if call.node.meta["val"].is_complex() else z.real


@takes_complex("constant_pad_nd")
def _padded(call: Call, z: Complex, widths: Sequence[Dim], value: complex = 0) -> Complex:
    pad = CONVERTERS[call.node.target]
    return Complex(pad(call, z.real, widths, value.real), pad(call, z.imag, widths, value.imag))


@takes_complex("mul")
def _multiply(call: Call, left: Any, right: Any) -> Complex:
    (a, b), (c, d) = _parts(call, left), _parts(call, right)
    return Complex(a * c - b * d, a * d + b * c)


def _add(sign: int, call: Call, left: Any, right: Any, alpha: float = 1) -> Any:
    (a, b), (c, d) = _parts(call, left), _parts(call, right)
    return _complex(call, a + c * (sign * alpha), b + d * (sign * alpha))


takes_complex("add")(partial(_add, 1))
takes_complex("sub")(partial(_add, -1))


def _on_each_part(call: Call, z: Complex, *args: Any, **kwargs: Any) -> Complex:
    convert = CONVERTERS[call.node.target]
    return Complex(*(convert(call, part, *args, **kwargs) for part in (z.real, z.imag)))


_MOVES = "alias clone expand flip index permute select.int slice squeeze.dim squeeze.dims"
_MOVES += " unsqueeze view"
takes_complex(*_MOVES.split())(_on_each_part)
takes_complex("sym_size.int")(lambda call, z, axis: z.real.shape[axis])
takes_complex("_assert_tensor_metadata")(lambda *_, **__: None)


def _scaled(call: Call, x: Value, sizes: Sequence[Dim], normalization: int, inverse: bool) -> Any:
    """PyTorch divides by the count to the power 0, 1/2 or 1. Our inverse has divided once."""
    power = inverse - normalization / 2
    if not power:
        return x
    return x * call.tensor(intrinsic("pow", cast("float64", product(sizes)), power), x.dtype)


@converts("_fft_r2c")
def _real_to_complex(call: Call, x: Value, axes: list[int], normalization: int, half: bool) -> Any:
    pairs = dft(reshape(x, (*x.shape, 1)), axes[-1], onesided=half)
    for axis in axes[:-1]:
        pairs = dft(pairs, axis)
    sizes = [x.shape[axis] for axis in axes]
    return _from_pairs(call, _scaled(call, pairs, sizes, normalization, False))


@takes_complex("_fft_c2c")
def _transform(call: Call, z: Complex, axes: list[int], normalization: int, forward: bool) -> Any:
    pairs = _to_pairs(call, z)
    for axis in axes:
        pairs = dft(pairs, axis, inverse=not forward)
    sizes = [pairs.shape[axis] for axis in axes]
    return _from_pairs(call, _scaled(call, pairs, sizes, normalization, not forward))


@takes_complex("_fft_c2r")
def _complex_to_real(call: Call, z: Complex, axes: list[int], normalization: int, last: Dim) -> Any:
    pairs = _to_pairs(call, z)
    for axis in axes[:-1]:
        pairs = dft(pairs, axis, inverse=True)
    x = take_one(dft(pairs, axes[-1], call.sizing.size(last), inverse=True, onesided=True), 0, -1)
    return _scaled(call, x, [x.shape[axis] for axis in axes], normalization, True)
