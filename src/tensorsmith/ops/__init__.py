"""The operators. Each takes a graph's values, `te` tensors or NumPy arrays, and gives the same."""

from tensorsmith.ops.activations import relu, sigmoid
from tensorsmith.ops.convolution import conv
from tensorsmith.ops.movement import concatenate, pad, reshape, transpose
from tensorsmith.ops.normalization import batch_norm, softmax
from tensorsmith.ops.pointwise import (
    add,
    cast,
    divide,
    exp,
    maximum,
    minimum,
    multiply,
    negative,
    sqrt,
    subtract,
    tanh,
)
from tensorsmith.ops.pooling import average_pool, max_pool
from tensorsmith.ops.products import matmul
from tensorsmith.ops.reductions import max, mean, min, sum  # noqa: A004

__all__ = [
    "add",
    "average_pool",
    "batch_norm",
    "cast",
    "concatenate",
    "conv",
    "divide",
    "exp",
    "matmul",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "negative",
    "pad",
    "relu",
    "reshape",
    "sigmoid",
    "softmax",
    "sqrt",
    "subtract",
    "sum",
    "tanh",
    "transpose",
]
