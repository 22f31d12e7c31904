"""ONNX Runtime's own operators, in the forms that its tools write less often."""

import ml_dtypes
import numpy as np
import pytest
from onnx_cases import Case, Const, compare_cases, run_cases
from support import assert_close

import tensorsmith as ts

RANDOM = np.random.default_rng(0)


def ms(op_type, *inputs, **attributes):
    return Case(f"com.microsoft.{op_type}", *inputs, **attributes)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def levels(*shape, dtype="uint8", low=0, high=256):
    return RANDOM.integers(low, high, shape).astype(dtype)


def int32(*values):
    return np.array(values, np.int32)


def scale(value):
    return Const(value, "float32")


X, MASK = normal(2, 3, 16), int32([0, 1, 1], [1, 1, 0])
WEIGHT, BIAS = Const(normal(16, 48) / 4), Const(normal(48))
COS, SIN = (Const(f(normal(12, 8))) for f in (np.cos, np.sin))


def attention(*inputs, **attributes):
    return ms("Attention", X, WEIGHT, BIAS, *inputs, num_heads=2, **attributes)


def multi_head(*inputs, **attributes):
    return ms("MultiHeadAttention", X, *inputs, num_heads=2, **attributes)


def grouped(lengths, count, cached, *inputs, packed=False, **attributes):
    """Of `count` new tokens, after which the samples have `lengths`."""
    batch = len(lengths)
    new = [normal(batch, count, 16 * heads) for heads in (4, 2, 2)]
    new = [np.concatenate(new, 2), None, None] if packed else new
    past = [None if cached is None else normal(batch, 2, cached, 16) for _ in "kv"]
    sizes = int32(*lengths) - 1, np.int32(max(lengths))
    operands = *new, *past, *sizes, *inputs
    return ms(
        "GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3, **attributes
    )


ATTENTION = [
    attention(int32(3, 0), scale=0.5),
    attention(MASK, None, normal(1, 2, 3, 3), mask_filter_value=-2.0),
    attention(int32([1] * 5, [0, 1, 1, 1, 1]), normal(2, 2, 2, 2, 8), unidirectional=1, outputs=2),
    multi_head(normal(2, 5, 16), normal(2, 5, 16), BIAS, int32(5, 2)),
    multi_head(X, X, None, None, None, *normal(2, 2, 2, 4, 8), unidirectional=1, outputs=3),
    grouped([5, 3], 5, 0, COS, SIN, do_rotary=1),
    grouped([7, 4], 1, 9, COS, SIN, do_rotary=1, rotary_interleaved=1, local_window_size=3),
    ms("RotaryEmbedding", normal(2, 3, 32), np.array([4]), COS, SIN),
]
MORE_ATTENTION = [
    attention(int32(3, 2, 1, 0)),
    attention(levels(2, 3, 3, dtype="int32", high=2) | int32(1, 0, 0)),
    attention(qkv_hidden_sizes=[12, 12, 24]),
    multi_head(*normal(2, 2, 2, 5, 8), BIAS, None, normal(2, 1, 3, 5)),
    multi_head(X, X, None, MASK),
    multi_head(normal(2, 5, 16), normal(2, 5, 16), unidirectional=1),
    ms("MultiHeadAttention", normal(2, 1, 16), X, X, num_heads=2, unidirectional=1),
    grouped([7], 3, 4, COS, SIN, np.array([[2, 9, 1]]), do_rotary=1, packed=True, softcap=2.0),
    grouped([4, 4], 4, None, None, None, None, normal(2, 1, 4, 4), normal(4), scale=0.1),
    grouped([6, 2], 1, 5, smooth_softmax=1),
    grouped([4, 3], 4, 0, causal=0),
    ms(
        "LinearAttention",
        X / 4,
        X / 4,
        X,
        normal(2, 2, 8, 8),
        -abs(X[..., :2]),
        abs(X[..., :2]),
        q_num_heads=2,
        kv_num_heads=2,
        outputs=2,
    ),
    grouped([6], 6, 8, local_window_size=2),
    # The cache ends full, since ONNX Runtime leaves the rest of it undefined.
    grouped([12], 5, 6, COS, SIN, do_rotary=1, sliding_window_cache=1, local_window_size=4),
    ms("RotaryEmbedding", normal(2, 2, 3, 16), levels(2, 3, dtype=int, high=12), COS, SIN),
    ms(
        "RotaryEmbedding",
        normal(1, 2, 48),
        np.array([[3, 1]]),
        COS,
        SIN,
        interleaved=1,
        num_heads=2,
        rotary_embedding_dim=16,
    ),
]
IMAGE, FILTERS, VECTOR = normal(1, 4, 5, 5), Const(normal(4, 4, 1, 1)), Const(normal(16))
TABLES = [Const(normal(rows, 16)) for rows in (9, 5, 2)]
IDS = levels(2, 3, dtype="int32", high=9)
FUSIONS = [
    ms("FastGelu", X, VECTOR),
    ms("QuickGelu", X),
    ms("SkipLayerNormalization", X, X[:1], VECTOR, VECTOR, VECTOR, outputs=4),
    ms("SkipSimplifiedLayerNormalization", X, X, VECTOR, VECTOR, epsilon=0.5, outputs=4),
    Case("SimplifiedLayerNormalization", X, VECTOR),
    ms("EmbedLayerNormalization", IDS, IDS % 2, *TABLES, VECTOR, VECTOR, MASK, outputs=3),
    ms(
        "EmbedLayerNormalization",
        IDS,
        None,
        *TABLES[:2],
        None,
        VECTOR,
        VECTOR,
        None,
        IDS[:1] % 5,
        outputs=2,
    ),
    ms("FusedConv", IMAGE, FILTERS, None, IMAGE, activation="Clip", activation_params=[0.0, 1.0]),
    ms("FusedConv", IMAGE, FILTERS, activation="HardSigmoid", activation_params=[0.1, 0.3]),
    ms("FusedGemm", X[0], WEIGHT, BIAS, alpha=2.0, activation="LeakyRelu", activation_alpha=0.3),
    ms(
        "FusedGemm",
        X[0],
        WEIGHT,
        activation="ScaledTanh",
        activation_alpha=2.0,
        activation_beta=0.3,
    ),
    ms("FusedMatMul", X, normal(3, 2, 5), alpha=0.5, transA=1, transBatchB=1),
    ms("CDist", X[0], X[1], metric="euclidean"),
    ms("ExpandDims", X, Const(-1, "int32")),
    ms("GridSample", IMAGE, normal(1, 2, 2, 2)),
]


def n_bits(bits, block, zeros=None, *inputs, depth=80, columns=64):
    blocks = -(-depth // block)
    given = {"packed": levels(columns, -(-blocks * bits // 8)), "floats": normal(columns, blocks)}
    tables = levels(columns, blocks, block * bits // 8), normal(columns, blocks), given.get(zeros)
    constants = (None if x is None else Const(x) for x in (*tables, *inputs))
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    return ms("MatMulNBits", normal(2, 3, depth), *constants, **sizes)


def gathered(*tables, **attributes):
    data, *others = map(Const, tables)
    return ms(
        "GatherBlockQuantized", data, np.array([[1, -2]]), *others, block_size=16, **attributes
    )


def bnb(kind):
    tables = Const(levels(40)), Const(normal(5))
    return ms("MatMulBnb4", X, *tables, K=16, N=5, block_size=16, quant_type=kind)


INT4 = levels(70, 64, dtype=ml_dtypes.int4, low=-8, high=8)
BLOCKS = [
    n_bits(4, 32, "packed", None, normal(64)),
    n_bits(4, 16, "floats"),
    n_bits(4, 16, None, RANDOM.permutation(80).astype("int32") // 16),
    n_bits(8, 128, "packed"),
    n_bits(2, 32),
    gathered(INT4, normal(70, 4), INT4[:, :4]),
    gathered(INT4, normal(5, 64), gather_axis=1, quantize_axis=0),
    gathered(levels(5, 24), normal(5, 3), levels(5, 2)),
    gathered(levels(5, 32), normal(5, 2), bits=8),
    bnb(0),
    bnb(1),
]
BYTES, MATRIX, ZERO = levels(2, 3, 16), Const(levels(16, 48, high=128)), Const(60, "uint8")
QUANTIZED = [
    ms("DynamicQuantizeMatMul", X, MATRIX, Const(normal(48)), Const(levels(48)), BIAS),
    ms("MatMulIntegerToFloat", BYTES, MATRIX, scale(0.1), scale(0.2), ZERO, ZERO, BIAS),
    ms("QAttention", BYTES, MATRIX, BIAS, scale(0.01), scale(0.005), MASK, ZERO, ZERO, num_heads=2),
    ms("MatMulInteger16", levels(2, 3, dtype="int16"), levels(3, 4, dtype="int16", low=-99)),
    ms("QLinearWhere", X > 0, *[BYTES, scale(0.3), ZERO] * 2, scale(0.7), ZERO),
    ms("QuantizeLinear", X, scale(0.001), Const(9, "int16")),
    ms("DequantizeLinear", BYTES, Const(normal(3)), Const(levels(3)), axis=1),
    ms("NhwcMaxPool", levels(1, 4, 4, 3), kernel_shape=[2, 2]),
]


def experts(name, fusion=0, **attributes):
    shapes = (4, 64 << fusion, 16), (4, 64 << fusion), (4, 16, 64), (4, 16)
    tables = (Const(normal(*shape)) for shape in shapes)
    return ms(
        "MoE",
        X,
        normal(6, 4),
        *tables,
        activation_type=name,
        swiglu_fusion=fusion,
        k=2,
        **attributes,
    )


def quantized_experts(block, **attributes):
    def stack(columns, depth):
        scales = normal(4, columns, *[depth // block] if block else []) / 20
        return [Const(x) for x in (levels(4, columns, depth // 2), scales, normal(4, columns))]

    attributes |= {"activation_type": "swiglu", "swiglu_fusion": 1, "block_size": block, "k": 2}
    return ms("QMoE", normal(6, 32), normal(6, 4), *stack(128, 32), *stack(32, 64), **attributes)


EXPERTS = [
    quantized_experts(16),
    quantized_experts(None, normalize_routing_weights=1),
    experts("gelu"),
    experts("swiglu", 1, normalize_routing_weights=1, swiglu_limit=3.0, activation_beta=1.0),
]


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(ATTENTION, id="attention"),
        pytest.param(MORE_ATTENTION, id="more attention", marks=pytest.mark.slow),
        pytest.param(FUSIONS, id="fusions"),
        pytest.param(BLOCKS, id="blocks", marks=pytest.mark.slow),
        pytest.param(QUANTIZED + EXPERTS, id="quantized, experts", marks=pytest.mark.slow),
    ],
)
def test_they_agree_with_onnx_runtime(cases):
    compare_cases(cases)


def test_lengths_beyond_the_cache_are_an_error():
    case = grouped([9], 1, 4)
    with pytest.raises(IndexError, match="cached tokens must be from 0 to 4, got 8"):
        run_cases(case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (attention(past_present_share_buffer=1), "past_present_share_buffer=1 is not supported"),
        (attention(None, None, None, int32(0)), "input 6, 'x0_6', is not supported"),
        (attention(normal(1, 1, 1, 1)), "the mask"),
        (grouped([1], 1, 0, k_quant_type="PER_TENSOR"), "k_quant_type=PER_TENSOR"),
        (ms("FusedConv", IMAGE, FILTERS, activation="Clip"), "needs 2 parameters, got 0"),
        (ms("MatMulNBits", X, Const(levels(7)), VECTOR, K=16, N=16, block_size=16), "has 7 elem"),
        (ms("nchwc.Conv", IMAGE, FILTERS), "save it with ORT_ENABLE_EXTENDED"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(case, message):
    with pytest.raises(ts.Error, match=message):
        run_cases(case)


@pytest.mark.slow
def test_those_that_onnx_runtime_has_only_for_gpus():
    x, skip, gains = normal(2, 3, 3, 4), normal(2, 4), normal(4)
    (found,) = run_cases(
        ms("SkipGroupNorm", x, gains, gains, skip, groups=2, activation=1),
        ms("NhwcConv", x, Const(FILTERS.value.transpose(0, 2, 3, 1))),
        ms("BiasSplitGelu", X, VECTOR),
        ms("MultiHeadAttention", np.stack([X.reshape(2, 3, 2, 8)] * 3, 3), num_heads=2),
        multi_head(X, X),
    )
    groups = (x + skip[:, None, None]).reshape(2, 9, 2, 2)
    groups -= groups.mean((1, 3), keepdims=True)
    y = (groups / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)).reshape(
        x.shape
    ) * gains + gains
    assert_close(found[0], y / (1 + np.exp(-y)))
    assert_close(found[1], x @ FILTERS.value[..., 0, 0].T)
    left, right = np.split(X + VECTOR.value, 2, 2)
    assert_close(found[2], left * ts.ops.gelu(right))
    assert_close(found[3], found[4])
