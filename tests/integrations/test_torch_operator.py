import copy
import io
import subprocess
import sys

import numpy as np
import pytest
from support import assert_close

import tensorsmith as ts
from tensorsmith.runtime.abi import DTYPES

torch = pytest.importorskip("torch")
integration = pytest.importorskip("tensorsmith.integrations.torch")
operator = integration.operator
backend = pytest.importorskip("tensorsmith.integrations.torch.backend").backend

A, B = torch.tensor([1.0, 2, 3]), torch.tensor([10.0, 20, 30])


@pytest.fixture(scope="module")
def scale(kernels):
    return operator(kernels["scale"], backward=kernels["scale_backward"])


def test_calls(kernels, addtwo):
    assert_close(operator(kernels["add"])(A, b=B), A + B)
    assert_close(operator(kernels["addone"])(A), A + 1)
    assert_close(operator(addtwo)(A), A + 2)
    total, pairs = operator(kernels["both"])(torch.arange(6.0)[::2], B[:1].expand(3))
    assert_close(total, [10, 12, 14])
    assert_close(pairs, [0, 0, 2, 2, 4, 4])
    assert_close(operator(kernels["repeat"])(A, 2, 0.5), torch.stack([A / 2, A / 2]))
    ramp = operator(kernels["ramp"], output_shape=lambda a: (len(a), 2))
    assert_close(ramp(A), A[:, None] + torch.arange(2))
    assert_close(operator(kernels["hosted"])(A), -A)
    assert_close(operator(addtwo)(torch.complex(A, B).conj().imag), 2 - B)
    assert operator(addtwo)(A[:0]).shape == (0,)


def test_tensors_stay_resizable(addtwo):
    given = torch.ones(2)
    assert [len(x.resize_(9)) for x in (operator(addtwo)(given), given)] == [9, 9]


def test_every_dtype(kernels):
    inputs = [torch.tensor([0, 1, 100]).to(getattr(torch, dtype)) for dtype in DTYPES]
    for given, found in zip(inputs, operator(kernels["reverse"])(*inputs), strict=True):
        assert (found.dtype, found.tolist()) == (given.dtype, given.tolist()[::-1])


def test_a_whole_model(dense, dense_reference):
    model, x = integration.Module(dense), torch.linspace(-2, 2, 12).reshape(4, 3)
    saved = io.BytesIO()
    torch.save(model, saved)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    for inputs in ([x], [x, torch.tensor([-1.0, 0])]):
        for run in (model, copy.deepcopy(model), loaded):
            for found, expected in zip(run(*inputs), dense_reference(*inputs), strict=True):
                assert_close(found, expected)


def test_names(kernels, kernels_path):
    assert operator(kernels["add"]) is operator(kernels["add"])
    assert operator(kernels_path) is operator(str(kernels_path))
    assert operator(kernels["add"], name="plus").name().startswith("tensorsmith::plus_")


def test_backward(kernels, scale):
    a, b = A.clone().requires_grad_(), B.clone().requires_grad_()
    scale(a, 2.0, b).sum().backward()
    assert_close(a.grad, 2 * B)
    assert_close(b.grad, 2 * A)
    with pytest.raises(RuntimeError, match="add has no backward function"):
        operator(kernels["add"])(a, b).sum().backward()
    with pytest.raises(TypeError, match="the backward function is add"):
        operator(kernels["scale"], backward=kernels["add"])


def test_no_tangent_is_taken_for_zero(scale):
    with pytest.raises(RuntimeError, match="scale has no forward-mode derivative"):
        torch.func.jvp(lambda a: scale(a, 2.0, B), (A,), (A,))
    with torch.no_grad(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jacfwd(lambda a: torch.vmap(lambda a: scale(a, 2.0, B))(a))(A[None])
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(
            lambda a: torch.func.jvp(lambda b: scale(a, 2.0, B) * b, (B,), (B,)), (A,), (A,)
        )
    assert_close(torch.func.jvp(lambda a: a * scale(A, 2.0, B), (A,), (B,))[1], 2 * A * B * B)


@pytest.mark.slow
def test_opcheck(kernels, dense, scale):
    ramp = operator(kernels["ramp"], output_shape=lambda a: (a.shape[0], 2))
    for op, inputs in [
        (scale, (A.clone().requires_grad_(), 2.0, B)),
        (operator(kernels["both"]), (A, B)),
        (operator(kernels["outer"]), (A, B[:2])),
        (operator(kernels["repeat"]), (A, 2, 0.5)),
        (operator(dense), (torch.ones(4, 3),)),
        (ramp, (A,)),
    ]:
        assert set(torch.library.opcheck(op, inputs).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_compile_once_for_all_sizes(kernels, scale):
    both = operator(kernels["both"])

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def run(a):
        return scale(a, 2.0, a).sum() + both(a.detach(), a.detach())[1].sum()

    run(torch.ones(2, requires_grad=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        result = run(a := A.clone().requires_grad_())
    result.backward()
    assert result.item() == 2 * 14 + 2 * 6
    assert_close(a.grad, 4 * A)


@pytest.mark.slow
def test_inductor_calls_it(kernels):
    addone = integration.Module(kernels["addone"])
    assert_close(torch.compile(lambda a: addone(a * 2) * 3, fullgraph=True)(A), (A * 2 + 1) * 3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tensorsmith.integrations.torch.FallbackWarning")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor", backend])
def test_effects_are_not_merged_folded_or_dropped(kernels, noise, host_calls, backend):
    hosted, draw, weight = operator(kernels["hosted"]), operator(noise), A.clone().requires_grad_()

    @torch.compile(backend=backend, fullgraph=True)
    def run(x):
        hosted(x)
        return hosted(x) * weight, hosted(x), draw(torch.ones(3)), draw(x), draw(x)

    torch.compiler.reset()
    with torch.no_grad():
        first = run(A)
    second = run(A)
    second[0].sum().backward()
    assert [y[0].item() for y in (*first[:2], *second[:2], weight.grad)] == [2, 3, 5, 6, 5]
    assert len({y[0].item() for y in (*first[2:], *second[2:])}) == 6


LOADER = """
import sys, torch, tensorsmith as ts
from tensorsmith.integrations.torch import operator
operator(ts.load_module(sys.argv[1])["outer"], name="exported")
print(torch.export.load(sys.argv[2]).module()(torch.ones(2), torch.ones(5)).shape)
"""


@pytest.mark.slow
def test_export_keeps_sizes_open_and_loads_elsewhere(kernels, kernels_path, tmp_path):
    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.outer = integration.Module(kernels["outer"], name="exported")

        def forward(self, a, b):
            return self.outer(a, b).flatten()

    sizes = ({0: torch.export.Dim("rows")}, {0: torch.export.Dim("columns")})
    program = torch.export.export(Outer(), (A, B), dynamic_shapes=sizes)
    assert_close(program.module()(A[:2], B), np.outer(A[:2], B).ravel())
    torch.export.save(program, tmp_path / "outer.pt2")
    command = [sys.executable, "-c", LOADER, kernels_path, tmp_path / "outer.pt2"]
    assert subprocess.check_output(command, text=True) == "torch.Size([10])\n"


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("add", [A, B[:2]], "add: input 'b' has size 2 along axis 0"),
        ("add", [A, B[None]], r"input 'b' has shape \(1, 3\), expected \(n,\)"),
        ("add", [A, B.double()], "input 'b' has dtype float64, expected float32"),
        ("ramp", [A], "do not determine the sizes of its outputs"),
    ],
)
def test_bad_calls(kernels, device, name, inputs, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        operator(kernels[name])(*(x.to(device) for x in inputs))
    assert isinstance(caught.value, ts.Error)


def test_bad_definitions(kernels, tmp_path):
    with pytest.raises(OSError, match=r"absent\.so"):
        integration.Module(tmp_path / "absent.so")
    with pytest.raises(ts.Error, match="cannot name an operator"):
        operator(kernels["add"], name="a b")
    with pytest.raises(RuntimeError, match="output_shape gave"):
        operator(kernels["ramp"], output_shape=lambda a: [3])(A)


@pytest.mark.parametrize("framework", ["tensorflow", "torch"])
def test_a_missing_framework_names_its_extra(framework):
    program = f"import sys; sys.modules[{framework!r}] = None\n"
    program += f"import tensorsmith.integrations.{framework}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f"the `{framework}` extra" in done.stderr
