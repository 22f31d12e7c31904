"""Models that were quantised with PT2E, or trained with fake quantisation."""

import pytest

import tensorsmith as ts

torch = pytest.importorskip("torch")
pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
cases = pytest.importorskip("torch_cases")
nn, eager = torch.nn, torch.ao.quantization

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = cases.tensor(2, 3, 8, 8)


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(72, 4))


def with_pt2e(**options):
    config = x86.get_default_x86_inductor_quantization_config(**options)
    traced = torch.export.export(network().eval(), (IMAGES,)).module()
    model = pt2e.prepare_pt2e(traced, x86.X86InductorQuantizer().set_global(config))
    model(IMAGES)
    return pt2e.convert_pt2e(model)


def with_fake_quantization(version):
    model = nn.Sequential(eager.QuantStub(), network(), eager.DeQuantStub())
    model.qconfig = eager.get_default_qat_qconfig("x86", version)
    model = eager.prepare_qat(model)
    model(IMAGES)
    return model.eval()


def test_pt2e_multiplies_integers(tmp_path):
    model = with_pt2e()
    torch.export.save(torch.export.export(model, (IMAGES,)), tmp_path / "model.pt2")
    module = ts.compile(tmp_path / "model.pt2")
    cases.assert_like_eager(module, model, IMAGES * 1.5)
    assert "int32" in module.get_source("graph")


@pytest.mark.slow
def test_pt2e_with_ranges_from_the_data():
    model = with_pt2e(is_dynamic=True)
    cases.assert_like_eager(ts.compile(model, example_inputs=IMAGES), model, IMAGES * 1.5)


@pytest.mark.slow
@pytest.mark.parametrize("version", [0, 1], ids=["branching", "fused"])
def test_fake_quantization_needs_its_observers_off(version):
    model = with_fake_quantization(version)
    with pytest.raises(ts.Error, match="disable_observer"):
        ts.compile(model, example_inputs=IMAGES)
    module = ts.compile(model.apply(eager.disable_observer), example_inputs=IMAGES)
    assert len(module["main"].inputs) == 1
    cases.assert_like_eager(module, model, IMAGES * 1.5)


@pytest.mark.slow
def test_levels_are_exact_between_two_steps():
    scales, zeros, ops = (
        torch.tensor([0.1, 0.3]),
        torch.tensor([3, -2]),
        torch.ops.quantized_decomposed,
    )

    def function(x):
        per_token = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        levels = ops.quantize_per_token(x, *per_token, -128, 127, torch.int8)
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
            torch.fake_quantize_per_tensor_affine(x, scales[1], zeros[1].int(), -999, 999),
            torch.fake_quantize_per_channel_affine(x, scales, zeros.int(), 0, -127, 127),
            torch.fake_quantize_per_channel_affine(x, scales, scales * 3, 0, 0, 255),
            torch._fake_quantize_learnable_per_tensor_affine(x, scales[:1], scales[1:] * 9, 0, 99),
            ops.quantize_per_tensor(x, 0.3, 5, 0, 127, torch.uint8),
            ops.quantize_per_channel(x, scales.double(), zeros, 0, -128, 127, torch.int8),
            *ops.choose_qparams_symmetric.tensor(x, -127, 127, 1e-9, torch.int8),
            ops.dequantize_per_token(levels, *per_token, -128, 127, torch.int8, torch.float32),
        )

    cases.check(function, [torch.arange(-400, 400).view(2, -1) * 0.05], tolerance=1e-6)
