"""The operators. Each takes a graph's values, `te` tensors or NumPy arrays, and gives the same."""
# ruff: noqa: A004, I001
# fmt: off

from tensorsmith.compiler.ops.activations import (
    elu, gelu, hard_sigmoid, hard_swish, leaky_relu, mish, relu, shrink, sigmoid, softplus,
    softsign, swish as silu, threshold,
)
from tensorsmith.compiler.ops.attention import attention, rotary_embedding
from tensorsmith.compiler.ops.by_hand import (
    arange, einsum, eye, full, gru, lstm, resize, rnn, tril, triu,
)
from tensorsmith.compiler.ops.causal import causal_conv
from tensorsmith.compiler.ops.convolution import conv
from tensorsmith.compiler.ops.fourier import dft, stft
from tensorsmith.compiler.ops.indexing import (
    gather, gather_elements, gather_nd, one_hot, overwrite, reverse_sequences, scatter_elements,
    scatter_nd,
)
from tensorsmith.compiler.ops.linear_algebra import determinant as det, grouped_matmul
from tensorsmith.compiler.ops.logic import (
    bitwise_and, bitwise_or, bitwise_xor, equal, greater, greater_equal, invert, is_inf as isinf,
    is_nan as isnan, less, less_equal, not_equal, shift_left as left_shift,
    shift_right as right_shift, where,
)
from tensorsmith.compiler.ops.losses import negative_log_likelihood as nll_loss
from tensorsmith.compiler.ops.movement import (
    broadcast_to, concatenate, pad, reshape, squeeze, stack, tile, transpose,
)
from tensorsmith.compiler.ops.normalization import (
    batch_norm, group_norm, hardmax, layer_norm, local_response_norm, log_softmax, lp_normalize,
    masked_softmax, rms_norm, softmax,
)
from tensorsmith.compiler.ops.pointwise import (
    absolute as abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitcast, ceil, clip, cos,
    cosh, divide, erf, erfc, exp, exp2, expm1, floor, floor_divide, fmod, hypot, log, log1p, log2,
    log10, maximum, minimum, multiply, negative, power, reciprocal, remainder, round, rsqrt, sign,
    sin, sinh, sqrt, subtract, tan, tanh, trunc,
)
from tensorsmith.compiler.ops.pooling import (
    adaptive_average_pool, adaptive_max_pool, adaptive_max_pool_indices, average_pool, lp_pool,
    max_pool, max_pool_indices, max_unpool,
)
from tensorsmith.compiler.ops.precision import cast
from tensorsmith.compiler.ops.matrix_products import matmul
from tensorsmith.compiler.ops.quantization import dequantize, quantize
from tensorsmith.compiler.ops.random import (
    bernoulli, categorical, dropout, normal as random_normal, uniform as random_uniform,
)
from tensorsmith.compiler.ops.reductions import (
    argmax, argmin, log_sum_exp as logsumexp, max, mean, min, norm, prod, sum, variance as var,
)
from tensorsmith.compiler.ops.roi import max_roi_pool, roi_align
from tensorsmith.compiler.ops.sampling import affine_grid, deform_conv, grid_sample
from tensorsmith.compiler.ops.scans import cumprod, cumsum, log_cumsum_exp as logcumsumexp
from tensorsmith.compiler.ops.selection import count_nonzero
from tensorsmith.compiler.ops.slicing import flip, narrow, strided_slice
from tensorsmith.compiler.ops.sorting import top_k
from tensorsmith.compiler.ops.transposed import conv_transpose, fold_blocks as fold

__all__ = [
    "abs", "acos", "acosh", "adaptive_average_pool", "adaptive_max_pool",
    "adaptive_max_pool_indices", "add", "affine_grid", "arange", "argmax", "argmin", "asin",
    "asinh", "atan", "atan2", "atanh", "attention", "average_pool", "batch_norm", "bernoulli",
    "bitcast", "bitwise_and", "bitwise_or", "bitwise_xor", "broadcast_to", "cast", "categorical",
    "causal_conv", "ceil", "clip", "concatenate", "conv", "conv_transpose", "cos", "cosh",
    "count_nonzero", "cumprod", "cumsum", "deform_conv", "dequantize", "det", "dft", "divide",
    "dropout", "einsum", "elu", "equal", "erf", "erfc", "exp", "exp2", "expm1", "eye", "flip",
    "floor", "floor_divide", "fmod", "fold", "full", "gather", "gather_elements", "gather_nd",
    "gelu", "greater", "greater_equal", "grid_sample", "group_norm", "grouped_matmul", "gru",
    "hard_sigmoid", "hard_swish", "hardmax", "hypot", "invert", "isinf", "isnan", "layer_norm",
    "leaky_relu", "left_shift", "less", "less_equal", "local_response_norm", "log", "log1p", "log2",
    "log10", "log_softmax", "logcumsumexp", "logsumexp", "lp_normalize", "lp_pool", "lstm",
    "masked_softmax", "matmul", "max", "max_pool", "max_pool_indices", "max_roi_pool", "max_unpool",
    "maximum", "mean", "min", "minimum", "mish", "multiply", "narrow", "negative", "nll_loss",
    "norm", "not_equal", "one_hot", "overwrite", "pad", "power", "prod", "quantize",
    "random_normal", "random_uniform", "reciprocal", "relu", "remainder", "reshape", "resize",
    "reverse_sequences", "right_shift", "rms_norm", "rnn", "roi_align", "rotary_embedding", "round",
    "rsqrt", "scatter_elements", "scatter_nd", "shrink", "sigmoid", "sign", "silu", "sin", "sinh",
    "softmax", "softplus", "softsign", "sqrt", "squeeze", "stack", "stft", "strided_slice",
    "subtract", "sum", "tan", "tanh", "threshold", "tile", "top_k", "transpose", "tril", "triu",
    "trunc", "var", "where",
]
