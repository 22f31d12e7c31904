import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch_cases import as_module, assert_like_eager, check, tensor

import tensorsmith as ts


class Halves(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Nested(nn.Module):
    def forward(self, X, extra, factor=1):
        return {
            "total": X + extra["bias"] * factor,
            "nothing": None,
            "part": Halves(*X.chunk(2, 1)),
        }


def signature(module):
    return [str(parameter) for parameter in (*module["main"].inputs, *module["main"].outputs)]


def test_inputs_outputs_and_sizes_keep_their_names():
    examples = {"X": tensor(3, 4), "extra": {"bias": np.ones(4, "float32")}, "factor": 2}
    shapes = {"X": {0: Dim("batch")}, "extra": {"bias": None}, "factor": None}
    module = ts.compile(Nested(), example_inputs=examples, dynamic_shapes=shapes)
    assert signature(module) == [
        "X: float32[batch, 4]",
        "extra_bias: float32[4]",
        "total: float32[batch, 4]",
        "part_low: float32[batch, 2]",
        "part_high: float32[batch, 2]",
    ]
    outputs = module.run({"X": tensor(1, 4), "extra_bias": tensor(4)})
    np.testing.assert_allclose(outputs["total"], tensor(1, 4) + tensor(4) * 2)


def test_programs_and_files_compile_like_modules(tmp_path):
    model, path = nn.LSTM(4, 3).eval(), tmp_path / "model.pt2"
    program = torch.export.export(model, (tensor(5, 2, 4),), dynamic_shapes=({1: Dim.DYNAMIC},))
    torch.export.save(program, path)
    for source in (program, path):
        assert_like_eager(ts.compile(source), model, tensor(5, 3, 4))
    assert signature(ts.compile(path, shapes={"input": (5, 7, 4)}))[0] == "input: float32[5, 7, 4]"
    with pytest.raises(ts.Error, match=r"does not fit the exported \(5, \?, 4\)"):
        ts.compile(program, shapes={"input": (6, 7, 4)})


def test_memory_layout_does_not_change_meaning():
    x = torch.arange(12.0).reshape(1, 3, 2, 2)
    strided = x.contiguous(memory_format=torch.channels_last)
    for example in (x, strided):
        module = ts.compile(as_module(lambda x: x * 2), example_inputs=example)
        np.testing.assert_array_equal(module(strided).ravel(), np.arange(0, 24, 2))


def test_one_example_passed_twice_is_two_inputs():
    x, y = tensor(3), tensor(3, seed=1)
    module = ts.compile(as_module(lambda a, b: a.clone().mul_(2) - b), example_inputs=(x, x))
    np.testing.assert_allclose(module(x, y), tensor(3) * 2 - y)


@pytest.mark.parametrize("is_saved", [False, True])
def test_sizes_that_tracing_did_not_cover_are_refused(tmp_path, is_saved):
    def function(x):
        return x + 1 if x.shape[0] % 2 == 0 and x.shape[0] > 4 else x - 1

    shapes = (({0: Dim.DYNAMIC(max=20)},),)
    if is_saved:
        program = torch.export.export(as_module(function), (tensor(6),), dynamic_shapes=shapes)
        torch.export.save(program, tmp_path / "model.pt2")
        module = ts.compile(tmp_path / "model.pt2")
    else:
        module = ts.compile(as_module(function), example_inputs=tensor(6), dynamic_shapes=shapes)
    np.testing.assert_allclose(module(tensor(8)), tensor(8) + 1)
    for size, message in ((7, "exported for sizes with"), (4, "at least 5"), (22, "at most 20")):
        with pytest.raises(ts.Error, match=message):
            module(tensor(size))


def test_derived_sizes_are_held_to_their_root():
    model, n = as_module(lambda a, b: a[1:].view(-1, 2) + b[:, None]), Dim("n")
    shapes = (({0: 2 * n + 1}, {0: n}),)
    module = ts.compile(model, example_inputs=(tensor(7), tensor(3)), dynamic_shapes=shapes)
    assert_like_eager(module, model, tensor(11), tensor(5))
    with pytest.raises(ts.Error, match="is 3, but the program was exported for 11"):
        module(tensor(3), tensor(5))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            as_module(lambda x: x[:, :2].inverse() + torch.rand(1)),
            "operators: aten.linalg_inv_ex .*, aten.rand",
        ),
        (nn.Dropout(), "training mode; call .eval"),
        (nn.BatchNorm1d(3), "training mode; call .eval"),
        (as_module(lambda x: x if x.sum() > 0 else -x), "torch.export failed.*data-dependent"),
        (nn.ReLU(inplace=True), "changes its input 'input' in place.*clone"),
        (as_module(lambda x: x + x[0].zero_()), "changes its input"),
        (as_module(lambda x: setattr(x, "data", x * 2) or x + 1), "assigns to a tensor's `.data`"),
        (nn.Linear(5, 2), "torch.export failed"),
    ],
)
def test_refusals_name_the_cause(model, message):
    with pytest.raises(ts.Error, match=message):
        ts.compile(model, example_inputs=(tensor(2, 3),))


def test_bad_arguments_and_files(tmp_path):
    with pytest.raises(ts.Error, match="needs example inputs"):
        ts.compile(nn.ReLU())
    with pytest.raises(ts.Error, match="only for a PyTorch module"):
        ts.compile(ts.Graph(), example_inputs=(tensor(2),))
    torch.save({"weight": tensor(2)}, path := tmp_path / "model.pt2")
    with pytest.raises(ts.Error, match="checkpoint or TorchScript"):
        ts.compile(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ts.Error, match="cut short"):
        ts.compile(path)


def test_torch_is_needed_only_for_torch(tmp_path):
    (tmp_path / "model.pt2").touch()
    code = (
        "import sys; sys.modules['torch'] = None; import tensorsmith as t; t.compile(sys.argv[1])"
    )
    command = [sys.executable, "-c", code, tmp_path / "model.pt2"]
    assert "`torch` extra" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_slice_starts_where_data_says():
    calls = ([tensor(6, 4), torch.tensor(n)] for n in (2, 0, -1, 9))
    check(lambda x, n: (x[n.item() :] * 2, x[:, n.item() :].sum(1)), *calls)


@pytest.mark.slow
def test_scan_and_map_take_open_lengths():
    loops = torch._higher_order_ops

    def function(x, gain):
        last, steps = loops.scan(lambda c, r: (c * gain + r, c - r), gain.clone(), x, reverse=True)
        return last, steps, loops.map(lambda row: row * gain, x)

    check(function, [tensor(5, 3), tensor(3)], [tensor(2, 3), tensor(3)])


@pytest.mark.slow
def test_bags_and_polynomials_agree_with_eager():
    """OpInfo's samples of these change their weights, or take minutes."""
    bags = [torch.nn.EmbeddingBag(9, 2, mode=mode, padding_idx=1) for mode in ("mean", "max")]

    def function(x, ids):
        found = (bag(ids, ids.new_tensor([0, 2, 2])) for bag in bags)
        families = "hermite_polynomial_h", "legendre_polynomial_p", "shifted_chebyshev_polynomial_w"
        return *found, *(getattr(torch.special, name)(x, ids - 1) for name in families)

    check(as_module(function, *bags), [tensor(7), torch.tensor([4, 1, 4, 0, 8, 4, 0])])
