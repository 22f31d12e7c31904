"""Tracing assumes that no open size is 0 or 1."""

import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch_cases import as_module, assert_like_eager, tensor

import tensorsmith as ts

ROWS = (({0: Dim("rows")},),)
slow = pytest.mark.slow


def has_branch(module):
    return "branch" in module.get_source("graph")


def written_through_a_reshape(x):
    y = x * 2
    y.T.reshape(x.numel()).add_(1)
    return y


def in_a_cond(x):
    return torch.cond(x.sum() > -99, lambda x: x * (2 if len(x) == 1 else 3), torch.sin, (x,))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if len(x) == 1 else x * 3,
        pytest.param(lambda x: x.new_ones(1, 4) if not x.numel() else x + 1, marks=slow),
        pytest.param(lambda x: x + (x.shape == (1, 4)), marks=slow),
        pytest.param(lambda x: x * (3 if x.shape[0] / 2 < 1 else 5), marks=slow),
        pytest.param(lambda x: x * int(min(x.shape[0], 2)), marks=slow),
        pytest.param(lambda x: x[:2] * x[:2].shape[0], marks=slow),
        pytest.param(lambda x: x[2:].sum(0) + x[2:].shape[0], marks=slow),
        pytest.param(lambda x: x * torch.tensor([2.0 if x.size(0) > 1 else 7.0]), marks=slow),
        pytest.param(lambda x: (x + 1, x.shape[0], x.shape[0] > 1), marks=slow),
        pytest.param(written_through_a_reshape, marks=slow),
        pytest.param(in_a_cond, marks=slow),
    ],
)
def test_code_that_treats_small_sizes_apart(function):
    model = as_module(function)
    module = ts.compile(model, example_inputs=tensor(5, 4), dynamic_shapes=(({0: Dim.AUTO},),))
    for rows in (0, 1, 4, 7):
        assert_like_eager(module, model, tensor(rows, 4))
    assert "len" not in globals()


@slow
def test_conditions_on_several_sizes():
    def function(x):
        rows, columns = x.shape
        return x * (2 if x.numel() == 1 else 3 if rows == 1 and columns > 5 else 5)

    model, shapes = as_module(function), (({0: Dim("rows"), 1: Dim("columns")},),)
    module = ts.compile(model, example_inputs=tensor(3, 4), dynamic_shapes=shapes)
    for shape in [*itertools.product(range(3), repeat=2), (2, 9)]:
        assert_like_eager(module, model, tensor(*shape))
    with pytest.raises(ts.Error, match="at most 5"):
        module(tensor(1, 6))


@slow
def test_a_decision_that_changes_nothing_costs_no_branch():
    layer = nn.Linear(4, 3)

    def function(x):
        bias = layer.bias[None]
        return layer(x) + (bias if x.shape[0] == 1 else bias.expand(x.shape[0], -1))

    model = as_module(function, layer)
    module = ts.compile(model, example_inputs=tensor(3, 4), dynamic_shapes=ROWS)
    assert not has_branch(module)
    assert_like_eager(module, model, tensor(1, 4))
    model = as_module(lambda x: layer(x * 2 if len(x) == 1 else x), layer)
    assert has_branch(ts.compile(model, example_inputs=tensor(3, 4), dynamic_shapes=ROWS))


@slow
def test_an_ordinary_model_runs_on_one_example_or_none():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 2)).eval()
    module = ts.compile(model, example_inputs=tensor(3, 2, 4, 4), dynamic_shapes=ROWS[0])
    assert not has_branch(module)
    for batch in (0, 1):
        assert_like_eager(module, model, tensor(batch, 2, 4, 4))


@slow
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.squeeze(), "other ranks"),
        (lambda x: x[0] if x.shape[0] == 1 else x, "other ranks"),
        (lambda x: x[1], "index 1 is out of bounds"),
        (lambda x: nn.functional.instance_norm(x.T[None]), "more than 1 spatial element"),
    ],
)
def test_a_size_with_no_answer_is_refused(function, message):
    model = as_module(function)
    module = ts.compile(model, example_inputs=tensor(3, 4), dynamic_shapes=ROWS)
    assert_like_eager(module, model, tensor(2, 4))
    with pytest.raises(ts.Error, match=rf"when inputs_0.shape\[0\] is 1: .*{message}"):
        module(tensor(1, 4))


@slow
def test_a_size_that_is_pinned_takes_its_own_path():
    model = as_module(lambda x: x.squeeze() * (2 if len(x) == 1 else 3))
    pinned = {"inputs_0": (1, 4)}
    module = ts.compile(model, example_inputs=tensor(3, 4), dynamic_shapes=ROWS, shapes=pinned)
    assert_like_eager(module, model, tensor(1, 4))


@slow
def test_sizes_that_tracing_took_for_equal_are_not_broadcast():
    model, shapes = as_module(torch.add), (({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),)
    module = ts.compile(model, example_inputs=(tensor(3), tensor(3)), dynamic_shapes=shapes)
    assert_like_eager(module, model, tensor(1), tensor(1))
    with pytest.raises(ts.Error, match="size"):
        module(tensor(1), tensor(3))


@slow
def test_a_program_refuses_sizes_at_which_its_shapes_are_wrong(tmp_path):
    model = as_module(lambda x: x[:2].sum(0) / x[:2].shape[0])
    program = torch.export.export(model, (tensor(3, 4),), dynamic_shapes=(({0: Dim.DYNAMIC},),))
    torch.export.save(program, tmp_path / "model.pt2")
    module = ts.compile(tmp_path / "model.pt2")
    assert_like_eager(module, model, tensor(5, 4))
    with pytest.raises(ts.Error, match="compile the module itself"):
        module(tensor(1, 4))
