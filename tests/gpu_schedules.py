"""Tensor expressions that between them take every path of the default GPU schedules."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from support import normal

import tensorsmith as ts
from tensorsmith import ops, te
from tensorsmith.compiler.lang.evaluate import evaluate
from tensorsmith.compiler.ops.normalization import layer_norm
from tensorsmith.compiler.ops.reductions import argmax


@dataclass
class Case:
    """`function` of tensors of `shapes`. A string is an open size, with the values in `sizes`."""

    function: object
    shapes: list
    sizes: tuple = ({},)
    dtype: str = "float32"

    def lowered(self, name, target):
        variables = {size: te.var(size) for size in self.sizes[0]}
        args = self._args(variables)
        return ts.lower(te.auto_schedule(args[-1].op, target), args, name)

    @cached_property
    def examples(self):
        """Pairs of inputs and the result of evaluating the definition with NumPy."""
        examples = []
        for sizes in self.sizes:
            *inputs, result = self._args(sizes)
            arrays = [
                np.asarray(normal(*x.shape, seed=at) * (1 if "float" in self.dtype else 9))
                for at, x in enumerate(inputs)
            ]
            arrays = [array.astype(self.dtype) for array in arrays]
            examples.append((arrays, *evaluate([result], dict(zip(inputs, arrays, strict=True)))))
        return examples

    def _args(self, sizes):
        shapes = [[sizes.get(size, size) for size in shape] for shape in self.shapes]
        inputs = [te.placeholder(shape, self.dtype) for shape in shapes]
        return [*inputs, self.function(*inputs)]


def attention(q, k, v):
    return ops.matmul(ops.softmax(ops.matmul(q, ops.transpose(k, (0, 2, 1)))), v)


def conv(**geometry):
    return lambda x, w, b: ops.relu(ops.conv(x, w, b, **geometry))


def running_sum(x):
    def element(i, j):
        k = te.reduce_axis((0, j + 1))
        return te.sum(x[i, k], axis=k)

    return te.compute(x.shape, element)


def mkn(*triples):
    return tuple(dict(zip("mkn", triple, strict=True)) for triple in triples)


def mn(*pairs):
    return tuple(dict(zip("mn", pair, strict=True)) for pair in pairs)


CASES = {
    "matmul": Case(ops.matmul, [(64, 32), (32, 64)]),
    "matmul_with_tails": Case(ops.matmul, [(37, 29), (29, 43)]),
    "matmul_in_parts": Case(ops.matmul, [(9, 1100), (1100, 12)]),
    "matmul_of_open_sizes": Case(
        ops.matmul, [("m", "k"), ("k", "n")], mkn((1, 1, 1), (0, 3, 4), (5, 0, 4), (70, 19, 67))
    ),
    "matmul_of_integers": Case(ops.matmul, [(40, 24), (24, 36)], dtype="int32"),
    "matmul_of_halves": Case(ops.matmul, [(40, 24), (24, 36)], dtype="float16"),
    "batched_matmul": Case(ops.matmul, [(2, 3, 14, 24), (3, 24, 17)]),
    "transposed_matmul": Case(
        lambda a, b: ops.transpose(ops.matmul(ops.transpose(a), ops.transpose(b))),
        [(24, 44), (36, 24)],
    ),
    "attention": Case(attention, [(2, 31, 16), (2, 45, 16), (2, 45, 20)]),
    "convolution": Case(conv(pads=1, strides=2), [(2, 3, 15, 13), (20, 3, 3, 3), (20,)]),
    "grouped_convolution": Case(
        conv(groups=2, dilations=2), [(1, 8, 12, 12), (16, 4, 3, 3), (16,)]
    ),
    "convolution_of_open_sizes": Case(
        conv(pads=1), [("m", 4, "n", 5), (8, 4, 3, 3), (8,)], mn((1, 1), (3, 9))
    ),
    "vector_times_matrix": Case(ops.matmul, [(70,), (70, 37)]),
    "matrix_times_vector": Case(ops.matmul, [(37, 70), (70,)]),
    "empty_sum": Case(ops.matmul, [(5, 0), (0, 7)]),
    "pool": Case(lambda x: ops.max_pool(x, 3, strides=2, pads=1), [(1, 5, 9, 11)]),
    "mean_of_rows": Case(lambda x: ops.mean(x, 1), [("m", "n")], mn((1, 1), (0, 5), (11, 131))),
    "largest_of_columns": Case(lambda x: ops.max(x, 0), [(131, 21)]),
    "sum_of_long_columns": Case(lambda x: ops.sum(x, 0), [(9001, 3)], dtype="int32"),
    "sum_of_all": Case(ops.sum, [(129, 257)], dtype="int32"),
    "mean_of_all": Case(ops.mean, [(9, 77)]),
    "argmax": Case(lambda x: argmax(x, 1), [(7, 90)]),
    "running_sum": Case(running_sum, [(5, 40)]),
    "softmax": Case(ops.softmax, [("m", "n")], mn((1, 1), (3, 0), (11, 131))),
    "softmax_of_columns": Case(lambda x: ops.softmax(x, 1), [(2, 50, 13)]),
    "softmax_of_short_rows": Case(ops.softmax, [(300, 3)]),
    "layer_norm": Case(layer_norm, [(2, 5, 96), (96,), (96,)]),
    "transpose": Case(lambda x: ops.transpose(x, (0, 2, 1)), [(2, 37, 19)]),
    "broadcast": Case(ops.add, [(7, 1, 21), (5, 1)]),
    "vectors": Case(ops.add, [("m", 12), (12,)], ({"m": 0}, {"m": 101})),
    "scalar": Case(ops.add, [(), ()]),
}
