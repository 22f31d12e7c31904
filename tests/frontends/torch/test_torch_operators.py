"""Each test compiles many expressions into one library, and holds all of them to eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_cases import as_module, check, tensor


def test_elementwise():
    unary = (
        "abs acos asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac isfinite "
        "isinf isnan log log10 log1p log2 logit nan_to_num neg reciprocal relu round rsqrt sigmoid "
        "sign sin sinh sqrt square tan tanh trunc"
    )
    activations = (
        "celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish "
        "normalize relu6 selu silu softplus softshrink softsign tanhshrink"
    )
    binary = "atan2 floor_divide fmod hypot logaddexp maximum minimum pow remainder xlogy"

    def function(x, y):
        return {
            **{name: getattr(torch, name)(x) for name in unary.split()},
            **{name: getattr(F, name)(x * 4) for name in activations.split()},
            **{name: getattr(torch, name)(x, y) for name in binary.split()},
            "gelu_tanh": F.gelu(x, approximate="tanh"),
            "prelu": F.prelu(x, y),
            "threshold": F.threshold(x, 0.5, -2),
            "alpha": [torch.add(x, y, alpha=2), torch.sub(x, 3, alpha=2), 1 - x, 2 / x, 2**x],
            "clamp": [x.clamp(min=0), x.clamp(-0.5, 0.5), x.clamp(max=y)],
            "choice": [x.masked_fill(x > 0, -math.inf), torch.where(x > y, 1.0, y)],
            "others": [x.lerp(y, 0.3), x.addcmul(x, y), x.round(decimals=1)],
        }

    check(function, (tensor(5, 6), tensor(6)))


def test_type_promotion_and_integer_division():
    def function(a, b, small, flag, half):
        return {
            "floor": [a // b, a // -2, a % b, a.fmod(b), a / b, a.float() // b],
            "trunc": [a.div(b, rounding_mode="trunc"), (a * 1.5).div(b, rounding_mode="trunc")],
            "mixed": [a + 0.5, a * small, small + 200, small - 1, small + a[0], half + a, a**2],
            "bool": [flag + flag, flag * 2, flag & (a > 0), ~flag, flag.sum(), flag.cumsum(0)],
            "logical": [a.logical_and(flag), (a * 0.0).logical_not(), flag.any(), a.all()],
            "compare": [a > 7.5, a == b, small < a, half >= 0.1],
            "bits": [a & b, a | 1, a ^ b, ~a, a << 2, a >> 1],
            "half": [half * 1e-3 * 1e5, half + half.double()[0], half.bfloat16() + half],
            "real": [a.sqrt(), a.sigmoid(), a.round(), small.sum(), a.clamp(max=0.5)],
            "casts": [half.long(), a.bool(), a.to(torch.uint8), a.double() / 3],
        }

    a, b = torch.tensor([8, -8, 7, -7]), torch.tensor([-3, 3, -2, 2], dtype=torch.int32)
    small, half = torch.tensor([0, 1, 100, 255], dtype=torch.uint8), torch.tensor([0.1, -2, 3, 4])
    check(function, (a, b, small, a > 0, half.half()))


@pytest.mark.slow
def test_reductions_and_products():
    def function(x, w):
        scalar = x.sum()
        return {
            "sums": [scalar, x.sum((0, 2), keepdim=True), x.mean(1), x.mean(), x.prod(2)],
            "extremes": [x.max(), x.amin((1, 2)), *x.max(1), *x.min(-1, keepdim=True)],
            "positions": [x.argmax(), x.argmin(1), x.argmax(keepdim=True)],
            "spread": [x.var(1), x.std(), *torch.var_mean(x, 2, correction=0), x.logsumexp(1)],
            "norms": [x.norm(dim=1), x.norm(1), x.norm(math.inf, 2), x.norm(0), x.norm(3, -1)],
            "along": [x.cumsum(1), x.cumprod(2), x.softmax(1), x.log_softmax(-1)],
            "scalar": [scalar.sum(0), scalar.softmax(0), scalar.argmax(), scalar.cumsum(0)],
            "products": [x @ w, x @ w[:, 0], x.bmm(x.mT), w[0].outer(w[1]), F.linear(x, w.T, w[0])],
            "added": [torch.addmm(w[0], x[0], w, beta=2, alpha=3), x.baddbmm(x, x[:, :4], beta=0)],
            "einsum": [torch.einsum("bik,kj->bji", x, w), F.cosine_similarity(x, x.flip(0))],
        }

    check(function, (tensor(2, 5, 4), tensor(4, 3)), (tensor(3, 7, 4), tensor(4, 3)))


@pytest.mark.slow
def test_views_and_creation():
    def function(x):
        n, length, _ = x.shape
        return {
            "views": [x.flatten(1), x.reshape(-1, 2, 2), x.permute(2, 0, 1), x[None, ..., None]],
            "squeeze": [x[:, :1].squeeze(1), x.squeeze(2), x.unflatten(2, (2, 2))],
            "slices": [
                x[:, 1:],
                x[:, -2:, ::3],
                x[-1],
                x[:, length // 2],
                x[..., 3:1],
                x[..., :99],
            ],
            "parts": [*x.chunk(2, -1), *x.split([1, 3], 2), *x.unbind(2)],
            "joined": [torch.cat([x, x.long(), torch.empty(0)], 1), torch.stack([x, x], -1)],
            "repeated": [x[:, :1].expand(2, -1, length, -1), x.repeat(2, 1, 2, 1)],
            "moved": [x.flip(1, 2), x.roll(1, 2), x.repeat_interleave(2, 1), x.unfold(2, 2, 1)],
            "triangles": [x.tril(), x.triu(1), x[:, :2].diagonal(1, 1, 2), torch.eye(length)],
            "pads": [F.pad(x, (1, -1, 0, 2), value=3), F.pad(x, (2, 1), "circular")],
            "edges": [F.pad(x, (2, 1), "reflect"), F.pad(x, (1, 0, 2, 1), "replicate")],
            "made": [x.new_ones(n, 2), torch.full_like(x, 2), torch.full((n,), length)],
            "ranges": [torch.arange(length), torch.arange(length, 0, -2), torch.arange(0, 1, 0.3)],
            "spaced": [torch.linspace(0, 1, 5), torch.tensor([1.0, 2.0]) * n],
            "sizes": [x / length**0.5, x * (n / length), x + x.numel() % 7, length // 2],
        }

    check(function, (tensor(2, 6, 4),), (tensor(3, 9, 4),))


def test_indexing_and_assignment():
    def function(x, i, j):
        y, z, w = x.clone(), x.clone(), x.clone()
        y[:, 1:4:2] = 7
        y[0] += x[1]
        z[i[:2]] = x[:2] * 2
        z[:, j[:2], 0] = -1
        w[x > 0] = 0.5
        index = j.expand(2, 5, 3)
        return {
            "one": [x[i], x[:, j], x.index_select(2, j), F.embedding(j, x[0])],
            "several": [x[i, j], x[:, i, j], x[i, :, j], x[i[:, None], j], x[..., [0, -1]]],
            "gather": [x.gather(2, index), F.one_hot(j, 6), x.take_along_dim(index[:1], 2)],
            "scatter": [
                x.scatter(2, index, 1.5),
                x.scatter(2, index, x),
                x.scatter_add(1, index, x),
            ],
            "reduce": [x.scatter_reduce(1, index, -x, "amax"), x.index_add(0, j, x[:3])],
            "filled": x.index_fill(1, i, 2),
            "assigned": [y, z, w, x.index_put((i * 0,), x[0], accumulate=True)],
            "sorted": [*x.topk(2), *x.topk(3, 1, largest=False), *x.sort(0), x.argsort()],
            "masked": x.masked_scatter(x > 0, x.flip(0)),
        }

    check(function, (tensor(4, 5, 6), torch.tensor([-1, 0, 2]), torch.tensor([3, 0, 1])))


def test_sizes_that_depend_on_data():
    def function(x, count):
        kept, n = x[x > 0], count.item()
        torch._check(n >= 0)
        return [
            kept * 2,
            kept.sum(),
            x.nonzero(),
            x[x[:, 0] > 0],
            torch.arange(n),
            x * x.max().item(),
        ]

    check(function, (tensor(4, 3), torch.tensor(3)), (-tensor(6, 3).abs(), torch.tensor(0)))


@pytest.mark.slow
def test_convolutions_pools_and_norms():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(4, 6, 3, 2, 1, groups=2),
        nn.Conv2d(4, 4, 2, padding="same", dilation=3),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", bias=False),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5, 3), nn.MaxPool1d(2), nn.AvgPool1d(2)),
        nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 3, 2), nn.AdaptiveAvgPool3d(1)),
        nn.MaxPool2d(3, 2, 1, return_indices=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d((3, 2)),
        nn.AdaptiveMaxPool2d(3, return_indices=True),
        nn.BatchNorm2d(4),
        nn.BatchNorm2d(4, affine=False),
        nn.BatchNorm2d(4, track_running_stats=False),
        nn.InstanceNorm2d(4, affine=True),
        nn.GroupNorm(2, 4),
        nn.LocalResponseNorm(3),
        nn.PixelShuffle(2),
        nn.Dropout(),
    ]
    module = as_module(lambda x: [layer(x) for layer in layers], *layers)
    for weight in module.state_dict().values():
        if weight.ndim == 1:
            weight.uniform_(0.5, 2)
    check(module, (tensor(2, 4, 12, 10),))


@pytest.mark.slow
def test_resampling():
    def function(x, grid):
        results = {}
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
            results[mode] = [
                F.interpolate(x, size=(5, 13), mode=mode),
                F.interpolate(x, scale_factor=(2, 1.7), mode=mode),
            ]
        return results | {
            "corners": F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
            "smooth": F.interpolate(x, size=3, mode="bicubic", antialias=True),
            "line": F.interpolate(x[0], scale_factor=1.5, mode="linear"),
            "grid": F.grid_sample(x, grid, padding_mode="border", align_corners=False),
            "patches": F.fold(F.unfold(x[..., :6, :6], 3, padding=1), 6, 3, padding=1),
        }

    grid = tensor(1, 3, 4, 2)
    check(function, (tensor(1, 2, 8, 9), grid), (tensor(1, 2, 11, 10), grid))


@pytest.mark.slow
def test_attention_and_transformer_layers():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    heads, norms = nn.MultiheadAttention(8, 2), [nn.LayerNorm(8), nn.RMSNorm(8)]

    def function(x):
        q = x.unflatten(2, (4, 2)).transpose(1, 2)
        attend, padding = F.scaled_dot_product_attention, x[..., 0] > 1
        return [
            attend(q, q, q, is_causal=True),
            attend(q, q[:, :2], q[:, 2:], ~padding[:, None, None], scale=0.3, enable_gqa=True),
            encoder(x, src_key_padding_mask=padding),
            *heads(x, x, x),
            *(norm(x) for norm in norms),
        ]

    check(as_module(function, encoder, heads, *norms), (tensor(2, 5, 8),))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True),
        lambda: nn.GRU(4, 5, bias=False),
        lambda: nn.RNN(4, 5, 2, nonlinearity="relu"),
    ],
    ids=["lstm", "gru", "rnn"],
)
def test_recurrent_layers_take_any_length(make):
    torch.manual_seed(0)
    check(make(), (tensor(2, 6, 4),), (tensor(5, 3, 4),), (tensor(1, 1, 4),))


def test_branches_and_loops():
    def function(x):
        branch = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x[:1] * x, (x,))
        loop = torch.while_loop(
            lambda i, y: y.abs().sum() < 100, lambda i, y: (i + 1, y * 2), (torch.tensor(0), x)
        )
        return branch, *loop

    check(function, (tensor(3, 2).abs(),), (-tensor(5, 2).abs(),))


def test_complex_numbers_inside_a_model():
    turns = torch.polar(torch.ones(12), torch.arange(12.0))

    def function(x):
        spectrum = torch.stft(x, 8, 4, window=torch.hann_window(8), return_complex=True)
        rotated = torch.view_as_complex(x.unflatten(1, (12, 2))) * turns
        return [
            spectrum[..., :-1].abs(),
            torch.view_as_real(torch.fft.ifft(rotated + 1j, norm="ortho")),
            torch.fft.irfft(torch.fft.rfft(x).conj() * 2),
            rotated.angle() + rotated.imag,
        ]

    check(function, (tensor(2, 24),))
