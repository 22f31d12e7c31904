"""Compares compiled PyTorch code with the same code run eagerly."""

import numpy as np
import torch
from support import assert_close, normal
from torch.utils import _pytree as pytree

import tensorsmith as ts

OPEN = torch.export.Dim.DYNAMIC


def tensor(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed))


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
