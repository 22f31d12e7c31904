"""Random small ONNX graphs with two open sizes."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

# The open sizes in the two runs. A size of a tensor is the pair of its values in those.
OPEN = {"n": (2, 3), "m": (5, 9)}
_LARGEST = 3000


class Tensor:
    def __init__(self, name, shape):
        self.name = name
        self.shape = [size if isinstance(size, tuple) else (size, size) for size in shape]
        self.rank = len(self.shape)

    def fixed(self, axis):
        first, second = self.shape[axis]
        return first if first == second else None

    @property
    def count(self):
        return tuple(int(np.prod([size[run] for size in self.shape])) for run in (0, 1))


class RandomGraph:
    """`model`, and `feeds` for two runs. Its values stay small and away from discontinuities."""

    def __init__(self, seed, steps):
        self._random = np.random.default_rng(seed)
        self._nodes, self._constants = [], []
        declared = {"image": ["n", self._pick([3, 8, 20]), "m", 4], "rows": ["n", "m", 6]}
        self._pool = [
            Tensor(name, [OPEN.get(size, size) for size in shape])
            for name, shape in declared.items()
        ]
        self.feeds = [
            {x.name: self._normal([size[run] for size in x.shape]) for x in self._pool}
            for run in (0, 1)
        ]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("_add_")]
        while len(self._pool) < steps + 2:
            x = self._pick(self._pool[-3:] if self._random.random() < 0.8 else self._pool)
            result = self._pick(moves)(x)
            if result and max(result.count) <= _LARGEST and 1 <= result.rank <= 5:
                self._pool.append(result)
        read = {name for node in self._nodes for name in node.input}
        outputs = [x for x in self._pool[2:] if x.name not in read or self._random.random() < 0.1]
        graph = helper.make_graph(
            self._nodes,
            f"seed{seed}",
            [helper.make_tensor_value_info(name, 1, shape) for name, shape in declared.items()],
            [onnx.ValueInfoProto(name=x.name) for x in outputs or self._pool[-1:]],
            self._constants,
        )
        imports = [helper.make_opsetid("", 19)]
        self.model = helper.make_model(graph, opset_imports=imports, ir_version=9)

    def _pick(self, options):
        return options[self._random.integers(len(options))]

    def _normal(self, shape):
        return np.asarray(self._random.standard_normal(shape), np.float32)

    def _constant(self, array):
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def _node(self, op, inputs, shape=(), **attributes):
        names = [x.name if isinstance(x, Tensor) else self._constant(x) for x in inputs]
        result = Tensor(f"t{len(self._nodes)}", shape)
        self._nodes.append(helper.make_node(op, names, [result.name], **attributes))
        return result

    def _resized(self, x, axis, change):
        return [*x.shape[:axis], tuple(map(change, x.shape[axis])), *x.shape[axis + 1 :]]

    def _add_unary(self, x):
        return self._node(self._pick(["Relu", "Tanh", "Neg", "Sigmoid", "Abs"]), [x], x.shape)

    def _add_binary(self, x):
        def fits(y):
            pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
            return y.rank <= x.rank and all(b in (a, (1, 1)) for a, b in pairs)

        operands = [x, self._pick([y for y in self._pool if fits(y)])][:: self._pick([1, -1])]
        return self._node(self._pick(["Add", "Sub", "Mul", "Max"]), operands, x.shape)

    def _add_constant(self, x):
        shape = [self._pick([x.fixed(axis) or 1, 1]) for axis in range(x.rank)]
        return self._node(self._pick(["Add", "Mul"]), [x, self._normal(shape)], x.shape)

    def _add_transpose(self, x):
        order = self._random.permutation(x.rank).tolist()
        return self._node("Transpose", [x], [x.shape[axis] for axis in order], perm=order)

    def _add_reshape(self, x):
        cut = int(self._random.integers(x.rank))
        target = self._node("Concat", [self._node("Shape", [x], end=cut), [-1]], axis=0)
        return self._node("Reshape", [x, target], [*x.shape[:cut], Tensor("", x.shape[cut:]).count])

    def _add_unsqueeze(self, x):
        axis = int(self._random.integers(x.rank + 1))
        return self._node("Unsqueeze", [x, [axis]], [*x.shape[:axis], 1, *x.shape[axis:]])

    def _add_slice(self, x):
        axis = self._pick(range(x.rank))
        start, stop, step = self._pick([(1, 99, 1), (0, -1, 2), (-1, -99, -1), (-2, 99, 1)])
        shape = self._resized(x, axis, lambda n: len(range(n)[start:stop:step]))
        arguments = [x, [start], [stop], [axis], [step]]
        return min(shape[axis]) and self._node("Slice", arguments, shape)

    def _add_concat(self, x):
        axis = self._pick(range(x.rank))
        other = self._pick([y for y in self._pool if y.shape == x.shape])
        return self._node("Concat", [x, other], self._resized(x, axis, lambda n: 2 * n), axis=axis)

    def _add_pad(self, x):
        axis, mode = self._pick(range(x.rank)), self._pick(["constant", "edge"])
        shape = self._resized(x, axis, lambda n: n + 3)
        return self._node("Pad", [x, [1, 2], np.float32(0.5), [axis]], shape, mode=mode)

    def _add_gather(self, x):
        axis = self._pick(range(x.rank))
        least = min(x.shape[axis])
        indices = self._random.integers(-least, least, 3)
        return self._node("Gather", [x, indices], self._resized(x, axis, lambda _: 3), axis=axis)

    def _add_reduction(self, x):
        axis, op = self._pick(range(x.rank)), self._pick(["ReduceMean", "ReduceMax"])
        return self._node(op, [x, [axis]], self._resized(x, axis, lambda _: 1))

    def _add_softmax(self, x):
        return self._node("Softmax", [x], x.shape, axis=self._pick([-1, *range(x.rank)]))

    def _add_projection(self, x):
        depth, width = x.fixed(-1), self._pick([1, 7, 24])
        weight = depth and self._normal([depth, width]) / np.float32(depth**0.5)
        return depth and self._node("MatMul", [x, weight], [*x.shape[:-1], width])

    def _add_scores(self, x):
        if x.rank < 2:
            return None
        keys = self._node("Transpose", [x], perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        scores = self._node("MatMul", [self._node("Tanh", [x]), keys])
        return self._node("MatMul", [self._node("Softmax", [scores]), x], x.shape)

    def _add_convolution(self, x):
        if x.rank not in (3, 4) or not (channels := x.fixed(1)):
            return None
        size, stride, groups = map(self._pick, ([1, 3], [1, 1, 2], [1, 1, channels]))
        filters, spatial = self._pick([4, 18]) if groups == 1 else channels, x.rank - 2
        weight = self._normal([filters, channels // groups, *[size] * spatial])
        weight /= np.float32(weight[0].size ** 0.5)
        sizes = [tuple(-(-n // stride) for n in pair) for pair in x.shape[2:]]
        geometry = {"strides": [stride] * spatial, "pads": [size // 2] * 2 * spatial}
        operands = [x, weight, self._normal([filters])]
        return self._node("Conv", operands, [x.shape[0], filters, *sizes], group=groups, **geometry)

    def _add_branch(self, x):
        def side(op):
            name = f"{op}{len(self._nodes)}"
            nodes = [helper.make_node(op, [x.name], [name])]
            return helper.make_graph(nodes, op, [], [onnx.ValueInfoProto(name=name)])

        condition = self._node("Less", [self._node("Size", [x]), max(x.count)])
        sides = {"then_branch": side("Neg"), "else_branch": side("Tanh")}
        return self._node("If", [condition], x.shape, **sides)
