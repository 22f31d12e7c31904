"""Compares compiled PyTorch code with the same code run eagerly."""

import math

import numpy as np
import torch
from support import assert_close, normal
from torch.utils import _pytree as pytree

import tensorsmith as ts

OPEN = torch.export.Dim.DYNAMIC
_TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def tensor(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed))


def extremes(dtype):
    """Exact points, tails, and the ends of the range of `dtype`."""
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        return torch.tensor([1, 2, 3, 7, 64, 100, -1, -2, -7, info.min + 1, info.max, 0]).to(dtype)
    info = torch.finfo(dtype)
    sizes = [0, info.tiny / 4, info.tiny, info.tiny**0.6, info.eps / 8, 1e-3, 0.1, 0.3, 0.5]
    sizes += [1 - info.eps, 1, 1 + info.eps, 1.5, 2, 2.5, 3, 5, 9, 15, 21, 50, 88.5, 89, 100, 709]
    sizes += [1000, 8192, 3 / info.eps, info.max**0.6, info.max, math.inf]
    return torch.tensor([*sizes, *(-float(x) for x in sizes), math.nan], dtype=torch.double).to(
        dtype
    )


def disagreement(actual, expected, exact, operands=None):
    """The first elements of `actual` that match neither `expected` nor `exact`, if there are any.

    `exact` is what eager gives in float64, which settles what it loses to rounding in a narrower
    type. An elementwise function of `operands` is judged by each element's own size. In other
    results terms may have cancelled, so their usual size counts too, and the order of
    the steps decides whether an infinity turns into NaN.
    """
    expected, exact = (torch.as_tensor(x).detach() for x in (expected, exact))
    kind = f"torch.{actual.dtype.name}", actual.shape
    if kind != (str(expected.dtype), expected.shape) and (actual.ndim or expected.ndim):
        return f"{kind} for {expected.dtype, expected.shape}"
    if expected.is_floating_point():
        ours, tolerance = torch.from_numpy(actual.astype("float64")), _TOLERANCES[expected.dtype]
        least = torch.finfo(expected.dtype).tiny
        if operands is None and (sizes := expected[expected.isfinite() & (expected != 0)]).numel():
            least = max(least, tolerance * sizes.abs().double().quantile(0.9).item())
        wrong = torch.ones_like(ours, dtype=torch.bool)
        for theirs in (expected, exact.to(expected.dtype))[: 1 + (exact.shape == expected.shape)]:
            wrong &= ~torch.isclose(ours, theirs.double(), tolerance, least, equal_nan=True)
        if operands is None:
            wrong &= ~(ours.isinf() & expected.isnan() | ours.isnan() & expected.isinf())
    else:
        ours = torch.from_numpy(actual.copy())
        wrong = ours != expected
    if not wrong.any():
        return None
    shown = [x.expand(wrong.shape)[wrong][:4].tolist() for x in (ours, expected, *(operands or ()))]
    return f"{int(wrong.sum())} of {wrong.numel()} differ: {shown[0]} for {shown[1]} at {shown[2:]}"


def as_module(function, *layers):
    """A module whose `forward` is `function`, with the parameters of `layers`."""

    class Wrapper(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    module = Wrapper()
    module.layers = torch.nn.ModuleList(layers)
    return module.eval()


def assert_like_eager(compiled, module, *inputs, tolerance=1e-5):
    with torch.no_grad():
        expected = [x for x in pytree.tree_leaves(module(*inputs)) if x is not None]
    names = [parameter.name for parameter in compiled["main"].inputs]
    actual = compiled.run(dict(zip(names, pytree.tree_leaves(inputs), strict=True)))
    wrong = []
    for (name, ours), theirs in zip(actual.items(), map(torch.as_tensor, expected), strict=True):
        try:
            assert ours.dtype.name == str(theirs.dtype).removeprefix("torch.")
            if theirs.is_floating_point():
                assert_close(ours.astype("float64"), theirs.detach().double().numpy(), tolerance)
            else:
                np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)
        except AssertionError as error:
            wrong.append(f"{name}: {error}")
    assert not wrong, "\n".join(wrong)


def check(module, *calls, tolerance=1e-5):
    """Compile for the first of `calls`, with the sizes that differ between them open. Run all."""
    module = module.eval() if isinstance(module, torch.nn.Module) else as_module(module)
    shapes = torch.export.ShapesCollection()
    for examples in zip(*calls, strict=True):
        sizes = zip(*(x.shape for x in examples), strict=True)
        shapes[examples[0]] = {at: OPEN for at, seen in enumerate(sizes) if len(set(seen)) > 1}
    dynamic_shapes = shapes.dynamic_shapes(module, tuple(calls[0]))
    compiled = ts.compile(module, example_inputs=calls[0], dynamic_shapes=dynamic_shapes)
    for inputs in calls:
        assert_like_eager(compiled, module, *inputs, tolerance=tolerance)
    return compiled
