"""Plugins that are tensor expressions."""

import copy
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from plugin_cases import onnx_model, shrink, shrunk
from support import assert_close, normal
from torch_cases import as_module

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.plugins import build_plugins, load_plugins

WEIGHT = normal(8, 16)
MODEL = """m (float[n, 8] x) => (float[n, 16] y) {
    product = MatMul(x, w)
    small = com.acme.Shrink <by = 0.5> (product)
    y = Neg(small)
}"""


def ends(x):
    rows, last = x.shape[:1], x.shape[1] - 1
    return te.compute(rows, lambda i: x[i, 0]), te.compute(rows, lambda i: x[i, last])


def unrolled_sum(x):
    return te.compute((), lambda: sum(x[i] for i in range(x.shape[0])))


@pytest.fixture(scope="module")
def managers():
    spec = {"Shrink": shrink, "Ends": ends, "UnrolledSum": unrolled_sum}
    return build_plugins(spec, ["tensorsmith", "torch"])


def test_it_supplies_a_missing_onnx_operator_and_fuses():
    model, x = onnx_model(MODEL, w=WEIGHT), normal(3, 8)
    with pytest.raises(NotImplementedError, match=r"com\.acme\.Shrink.*--plugin"):
        ts.compile(model)
    module = ts.compile(model, plugins={"Shrink": shrink})
    assert_close(module(x), -shrunk(x @ WEIGHT, 0.5))
    assert module.get_source("loops").count("def ") == 2  # one kernel, and the entry


def test_it_never_replaces_an_operator_that_exists():
    model = onnx_model("""m (float[4] x) => (float[4] y, float[4] z) {
        y = Relu(x)
        z = com.acme.Relu(x)
    }""")
    x = 3 * normal(4)
    found = ts.compile(model, plugins={"Relu": shrink}).run({"x": x})
    assert_close(found["y"], np.maximum(x, 0))
    assert_close(found["z"], shrunk(x))


@torch.library.custom_op("acme::shrink", mutates_args=())
def torch_shrink(x: torch.Tensor, by: float = 0.25) -> torch.Tensor:
    return x - x.clamp(-by, by)


torch_shrink.register_fake(lambda x, by=0.25: torch.empty_like(x))


class Custom(torch.nn.Module):
    def forward(self, x):
        return torch_shrink(x) + torch_shrink(x, 0.75)


def test_it_supplies_a_missing_torch_operator_with_that_ones_defaults():
    x = torch.from_numpy(normal(2, 5))
    program = torch.export.export(Custom(), (x,))
    assert_close(ts.compile(program, plugins={"acme.shrink": shrink})(x), Custom()(x))
    with pytest.raises(ValueError, match=r"gives float32\[2\], float32\[2\], but PyTorch has"):
        ts.compile(program, plugins={"shrink": lambda x, by: ends(x)})


@torch.library.custom_op("acme::affine", mutates_args=())
def torch_affine(
    x: torch.Tensor, gain: torch.Tensor | None, bias: torch.Tensor | None
) -> torch.Tensor:
    return x * (1 if gain is None else gain) + (0 if bias is None else bias)


torch_affine.register_fake(lambda x, gain, bias: torch.empty_like(x))


def test_no_tensor_takes_the_place_of_one_that_is_none():
    def affine(x, gain):
        return te.compute(x.shape, lambda i: x[i] * gain[i])

    def compiled(function):
        return ts.compile(as_module(function), example_inputs=x, plugins={"affine": affine})

    x = torch.tensor([1.0, 3])
    assert_close(compiled(lambda x: torch_affine(x, x, None))(x), [1, 9])
    with pytest.raises(TypeError, match="none may be left out"):
        compiled(lambda x: torch_affine(x, None, x))


def test_a_torch_model_with_the_managers_module_runs_and_compiles(managers):
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), managers["torch"].Shrink(by=0.1))
    x = torch.from_numpy(normal(3, 4))
    expected = shrunk(model[0](x).detach().numpy(), 0.1)
    assert_close(copy.deepcopy(model)(x).detach(), expected)
    module = ts.compile(model, example_inputs=(x,))
    assert_close(module(x), expected)
    assert module.get_source("loops").count("def ") == 2
    with pytest.raises(RuntimeError, match="Shrink has no gradient"):
        model(x).sum().backward()


def test_a_few_libraries_serve_every_shape(managers):
    operator = managers["tensorsmith"].Ends
    libraries = set()
    for rows in range(1, 9):
        x = normal(rows, 3)
        np.testing.assert_array_equal(operator(x), [x[:, 0], x[:, -1]])
        libraries.add(operator.library((("float32", x.shape),), "{}", "cpu"))
    assert len(libraries) == 2


def test_a_function_that_needs_fixed_sizes_gets_them(managers):
    for length in (2, 3):
        assert managers["tensorsmith"].UnrolledSum(np.arange(length) + 1) == [3, 6][length - 2]


def test_wrong_uses_are_named(managers):
    x = ts.Graph().input("x", (2,))
    with pytest.raises(TypeError, match="unexpected keyword argument 'bye'"):
        managers["torch"].Shrink(bye=1)
    with pytest.raises(TypeError, match=r"Ends\(x\): too many positional"):
        managers["tensorsmith"].Ends(x, x)
    with pytest.raises(TypeError, match="got float; give attributes by name"):
        managers["tensorsmith"].Shrink(x, 0.5)
    with pytest.raises(AttributeError, match="did you mean 'Shrink'"):
        managers["torch"].Shrnk()
    with pytest.raises(TypeError, match="must return tensors"):
        build_plugins({"One": lambda x: 1})["tensorsmith"].One(x)
    with pytest.raises(TypeError, match=r"plugins\['tensorsmith'\] is not an operator"):
        ts.compile(x.graph, plugins=managers)


def test_the_command_takes_a_python_file(tmp_path):
    onnx.save(onnx_model(MODEL, w=WEIGHT), tmp_path / "model.onnx")
    (tmp_path / "ops.py").write_text(
        "from tensorsmith import te\n"
        "PLUGINS = {'Shrink': lambda x, by: te.compute(x.shape, lambda *i: x[i] * by)}\n"
    )
    command = [sys.executable, "-m", "tensorsmith", "compile", "model.onnx", "--plugin", "ops.py"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    x = normal(2, 8)
    assert_close(ts.load_module(tmp_path / "model.so")(x), -0.5 * x @ WEIGHT)


def test_a_folder_says_that_it_cannot_hold_a_function(tmp_path):
    build_plugins({"Shrink": shrink}, install_dir=tmp_path)
    plugins = load_plugins(tmp_path)["tensorsmith"]
    with pytest.raises(ts.Error, match="Shrink is a Python function"):
        ts.compile(onnx_model(MODEL, w=WEIGHT), plugins=plugins)
