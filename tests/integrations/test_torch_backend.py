import copy
import ctypes
import logging
import tomllib
import warnings
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest
from support import assert_close

torch = pytest.importorskip("torch")
integration = pytest.importorskip("tensorsmith.integrations.torch")
nn, F, forward_ad = torch.nn, torch.nn.functional, torch.autograd.forward_ad
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint

pytestmark = pytest.mark.filterwarnings("error::tensorsmith.integrations.torch.FallbackWarning")


@pytest.fixture(autouse=True)
def builds(caplog):
    """Gives the messages about the libraries that were compiled so far."""
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "tensorsmith")
    return lambda: [text for text in caplog.messages if text.startswith("compiling")]


def compiled(model, **options):
    """The entry point is read from the source, so the package need not be installed."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["tensorsmith"]
    return torch.compile(model, backend=EntryPoint("", value, "").load(), **options)


def assert_like_eager(run, model, *inputs):
    with torch.no_grad():
        found, expected = run(*copy.deepcopy(inputs)), model(*copy.deepcopy(inputs))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_stride=True)


def convolutional():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    model[1].running_mean.normal_()
    return model.eval()


@pytest.mark.slow
def test_a_model_is_one_library(builds):
    model = convolutional()
    run = compiled(model)
    for _ in range(2):
        assert_like_eager(run, model, torch.randn(2, 3, 8, 8))
    assert [text.endswith("with 6 weights") for text in builds()] == [True]


@pytest.mark.slow
def test_what_cannot_be_compiled_stays_and_is_reported(builds):
    weight = nn.Parameter(torch.randn(3, 3))

    def model(x):
        side = x.sin()
        return torch.linalg.matrix_exp(x @ weight).tanh() @ weight.exp().T + side

    with pytest.warns(integration.FallbackWarning, match=r"1 of \d+ op.*\n.*linalg_matrix_exp"):
        assert_like_eager(compiled(model), model, torch.randn(3, 3) / 2)
    assert len(builds()) == 2


def reloaded(layer):
    layer.load_state_dict(nn.Linear(3, 2).state_dict())


def reassigned(layer):
    layer.weight = nn.Parameter(torch.randn(2, 3))


def swapped(layer):
    layer.weight.data = torch.randn(2, 3)


def through_data(layer):
    layer.weight.data[1, 2] += 1


def through_numpy(layer):
    layer.weight.detach().numpy()[0, 1] += 1


def through_dlpack(layer):
    np.from_dlpack(layer.weight.detach())[0, 1] += 1


@pytest.mark.parametrize(
    "change",
    [
        through_data,
        *(
            pytest.param(change, marks=pytest.mark.slow)
            for change in (reloaded, reassigned, swapped, through_numpy, through_dlpack)
        ),
    ],
)
def test_changed_weights_are_noticed(builds, change):
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    run = compiled(layer)
    for _ in range(5):
        with torch.no_grad():
            found = run(x)
        # PyTorch's own kernels could disturb what is watched, so NumPy is the reference.
        weight, bias = (np.float32(p.tolist()) for p in layer.parameters())
        assert_close(found, x.numpy() @ weight.T + bias)
        change(layer)
    assert len(builds()) == 3  # The third takes the restless weights as inputs.


def pointer_to(weight):
    return np.ctypeslib.as_array((ctypes.c_float * weight.numel()).from_address(weight.data_ptr()))


@pytest.mark.parametrize(
    "export",
    [
        pointer_to,
        pytest.param(lambda w: np.from_dlpack(w.detach()).ravel(), marks=pytest.mark.slow),
    ],
)
def test_writes_through_memory_that_was_lent_before(builds, export):
    layer, x = nn.Linear(48, 40), torch.randn(4, 48)
    memory, run = export(layer.weight), compiled(layer)
    for change in (0, 0, 1):
        memory[777] += change
        with torch.no_grad():
            found = run(x)
        assert_close(found, x.numpy() @ memory.reshape(40, 48).T + layer.bias.tolist(), 1e-4)
    assert len(builds()) == 2


def test_no_change_to_a_weight_keeps_its_fingerprint():
    from tensorsmith.integrations.torch.fingerprints import Fingerprints

    whole, read = torch.randn(33, 131), Fingerprints(threads=2)
    weights = [whole[1:, 1::2].T, torch.empty(0, 3)]
    seen = [read(weights)[0]]
    assert read(weights)[0] == seen[0]
    for at in range(0, weights[0].numel(), 7):
        weights[0].view(torch.int32)[divmod(at, 32)] ^= 1 << at % 31
        seen.append(read(weights)[0])
    for change in (torch.neg, lambda w: w.flip(0), lambda w: w.flip(1), torch.zeros_like):
        weights[0].copy_(change(weights[0]))
        seen.append(read(weights)[0])
    assert len(set(seen)) == len(seen)


@pytest.mark.slow
def test_weights_that_a_call_reads_once_are_not_packed(builds):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 2, bias=False))
    assert_like_eager(compiled(model), model, torch.tensor([4]))
    assert builds()[0].endswith("with 0 weights")


@pytest.mark.slow
def test_weights_in_memory_that_others_write(builds):
    array = np.ones((2, 3), "float32")
    with torch.inference_mode():
        layer = nn.Linear(3, 2)
        layer.weight = nn.Parameter(torch.from_numpy(array))
        run, x = compiled(layer), torch.randn(4, 3)
        for change in (lambda: None, lambda: None, lambda: array.fill(2), layer.bias.zero_):
            change()
            assert_like_eager(run, layer, x)
    assert len(builds()) == 3


@pytest.mark.slow
def test_each_reader_of_a_weight_notices(builds):
    weight, x = nn.Parameter(torch.ones(3)), torch.randn(3)
    models = [lambda x: x * weight, lambda x: x + weight]
    runs = [compiled(model) for model in models]
    for _ in range(2):
        for run, model in zip(runs, models, strict=True):
            assert_like_eager(run, model, x)
        weight.data.mul_(3)
    assert len(builds()) == 4


@pytest.mark.slow
def test_modules_of_one_class_keep_their_own_weights(builds):
    layers, x = [nn.Linear(3, 2) for _ in range(3)], torch.randn(4, 3)
    runs = [compiled(layer) for layer in layers]
    for run, layer in [*zip(runs, layers, strict=True)] * 2:
        assert_like_eager(run, layer, x)
    assert [text.endswith("with 2 weights") for text in builds()] == [True] * 3


@pytest.mark.slow
def test_open_sizes_need_one_library(builds):
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    features = convolutional()

    def model(image):
        x = features(image).flatten(2).transpose(1, 2).repeat(1, 1, 2)
        x = F.layer_norm(x + torch.arange(x.shape[1])[:, None], (8,))
        return attention(x, x, x, need_weights=False)[0], x.shape[1] + 1

    run = compiled(model, dynamic=True)
    for shape in [(2, 3, 10, 12), (5, 3, 14, 9)]:
        with torch.no_grad():
            x = torch.randn(shape)
            torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-5)
    assert len(builds()) == 1


@pytest.mark.slow
def test_layouts_aliases_and_mutation(builds):
    features, count = convolutional(), nn.Module()
    count.register_buffer("calls", torch.zeros(()))

    def model(x):
        count.calls += 1
        y = features(x.mul_(2))
        y[:, 0] = 7
        return y, y.permute(0, 2, 3, 1).view(-1, 4), x[0]

    def image():
        torch.manual_seed(1)
        return torch.randn(1, 3, 8, 8).to(memory_format=torch.channels_last)

    run = compiled(model)
    for _ in range(3):
        with torch.no_grad():
            found = run(x := image())
    with torch.no_grad():
        torch.testing.assert_close(found, model(doubled := image()), rtol=1e-4, atol=1e-5)
    assert found[0].is_contiguous(memory_format=torch.channels_last)
    assert [y.data_ptr() for y in found[1:]] == [found[0].data_ptr(), x.data_ptr()]
    assert torch.equal(x, doubled)
    assert (count.calls.item(), len(builds())) == (4, 1)


@pytest.mark.slow
def test_graph_breaks_random_numbers_and_sizes_from_data(builds):
    def model(x):
        noise = torch.rand(3)
        x = x.exp() + torch.rand(3)
        if x.sum() > 0:
            x = x[x > 1].square().sum() * noise
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x + torch.tensor([1.0, 2, 3]),))

    x, results = torch.randn(3), []
    with pytest.warns(integration.FallbackWarning, match="rand"):
        for run in (model, compiled(model)):
            torch.manual_seed(1)
            results.append(run(x))
    torch.testing.assert_close(*results)
    assert builds()


@pytest.mark.slow
def test_gradients_are_right_without_no_grad(builds):
    model, x = convolutional(), torch.randn(2, 3, 8, 8, requires_grad=True)
    sources = [x, *model.parameters()]
    found, expected = (run(x).relu_().square().sum() for run in (compiled(model), model))
    assert len(builds()) == 1
    for _ in range(2):
        found, expected = (
            torch.autograd.grad(y, sources, create_graph=True) for y in (found, expected)
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        found, expected = (sum(g.square().sum() for g in y) / 1e4 for y in (found, expected))


@pytest.mark.slow
def test_training_stays_in_torch(builds):
    model, x = convolutional().train(), torch.randn(2, 3, 8, 8)
    twin = copy.deepcopy(model)
    with pytest.warns(integration.FallbackWarning, match="a whole graph"):
        compiled(model)(x).sum().backward()
    twin(x).sum().backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)
    assert not builds()


def in_a_residual(run, h):
    h += run(h)
    return h


def with_noise(x):
    return checkpoint(lambda x: F.dropout(x.sin()), x, use_reentrant=False)


def with_a_hook(x):
    y = x.sin()
    y.register_hook(lambda slope: 2 * slope)
    return y.cos()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "use"),
    [
        (lambda h: h.relu().square(), in_a_residual),
        (lambda x: (x.sin(), (x * 0).sqrt()), lambda run, x: run(x)[0]),
        (with_noise, lambda run, x: run(x)),
        (with_a_hook, lambda run, x: run(x)),
        (F.dropout, lambda run, x: checkpoint(run, x, use_reentrant=False)),
    ],
)
def test_backward_passes_that_work_in_eager_mode(model, use):
    def result(run):
        torch.manual_seed(0)
        x = torch.randn(4, 8, requires_grad=True)
        y = use(run, x * 2)
        return y, torch.autograd.grad(y.sum(), x)

    warnings.simplefilter("ignore", integration.FallbackWarning)
    torch.testing.assert_close(result(compiled(model)), result(model))


def dual(run, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(run(forward_ad.make_dual(x, x.cos()))))


@pytest.mark.slow
@pytest.mark.parametrize("records_gradients", [False, True])
@pytest.mark.parametrize(
    "transform",
    [
        dual,
        lambda run, x: torch.func.jvp(run, (x,), (x.cos(),)),
        lambda run, x: torch.func.hessian(lambda x: run(x).sum())(x),
        lambda run, x: torch.vmap(run)(x),
    ],
)
def test_transforms_see_through_it(transform, records_gradients):
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    run = compiled(model := lambda x: layer(x).sin())
    with torch.set_grad_enabled(records_gradients):
        run(x)
        warnings.simplefilter("ignore", integration.FallbackWarning)
        torch.testing.assert_close(transform(run, x), transform(model, x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "reduce-overhead"},
        {"mode": "max-autotune"},
        {"options": {"triton.cudagraphs": True, "threads": 1}},
    ],
)
def test_inductors_modes_and_options_are_accepted(builds, options):
    layer = nn.Linear(3, 2)
    assert_like_eager(compiled(layer, **options), layer, torch.randn(4, 3))
    assert len(builds()) == 1


@pytest.mark.slow
def test_options(builds):
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    assert_like_eager(compiled(layer, options={"freeze": False, "threads": 1}), layer, x)
    assert builds()[0].endswith("with 0 weights")
    for options, message in [
        ({"fast": True}, "no option 'fast'; the options are threads"),
        ({"threads": 0}, "threads must be a positive integer"),
        ({"tuning": "absent.json"}, r"cannot read absent\.json"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            compiled(layer, options=options)(x)
    with pytest.raises(RuntimeError, match="Unrecognized mode=quick"):
        compiled(layer, mode="quick")(x)


@pytest.mark.slow
def test_a_number_that_changes_becomes_an_input(builds):
    def model(x, gain):
        return x * gain + 1

    run = compiled(model)
    for gain in (2.0, 3.0, -1.5):
        assert_like_eager(run, model, torch.randn(3), gain)
    assert len(builds()) == 2


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_the_fast_path_of_an_encoder_layer_is_compiled(builds, options):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **options).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    masks = (torch.ones(5, 5).triu(1).bool(), padding) if options else (None, padding)
    assert_like_eager(compiled(layer), layer, torch.randn(2, 5, 16), *masks)
    assert len(builds()) == 1
