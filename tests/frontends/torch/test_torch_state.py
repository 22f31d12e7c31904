"""A module's buffers become state if it changes them."""

import copy

import torch
from support import assert_close
from torch import nn

import tensorsmith as ts


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("place", torch.tensor([2]))
        for name in ("put", "copied", "sliced"):
            self.register_buffer(name, torch.zeros(2, 6, 3))
        self.register_buffer("mean", torch.ones(2, 1, 3), persistent=False)

    def forward(self, x):
        self.put[:, self.place] = x
        self.copied.index_copy_(1, self.place, 2 * x)
        self.sliced[:, 4:5] = x
        self.mean.mul_(0.5).add_(x)
        self.place.add_(1).remainder_(6)
        return (self.put + self.copied + self.sliced).cumsum(1) + self.mean


def test_a_session_follows_the_module():
    model, inputs = Remembering(), torch.randn(8, 2, 1, 3)
    module = ts.compile(model, example_inputs=inputs[0])
    assert {*module["main"]._in_place} == {"put", "copied", "sliced"}
    session = module.session()
    for _ in range(2):
        eager = copy.deepcopy(model)
        for x in inputs:
            assert_close(session.run({"x": x})["output"], eager(x).numpy())
        session.reset()
