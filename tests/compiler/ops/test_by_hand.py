"""Each name of `ts.ops`, called as a user would."""

import numpy as np
import ops_table
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import ops, te

X, Y, IMAGE = normal(3, 4), normal(3, 4, seed=1), normal(1, 2, 4, 4)
FRACTIONS = np.linspace(0.1, 0.9, 12, dtype="float32").reshape(3, 4)
BITS, PLACES, SEED = np.int32([5, 12, 3]), np.int64([2, 0, 1]), np.array(7)
CHANNELS, FILTERS, STEPS = np.float32([1, 2]), normal(2, 2, 3, 3), normal(5, 2, 3)
POOLED = IMAGE.reshape(1, 2, 2, 2, 2, 2).max((3, 5))
SCALE, ZERO = np.array(0.1, "float32"), np.array(3, "int8")


def layer(gates):
    return STEPS, normal(2, gates * 4, 3), normal(2, gates * 4, 4), normal(2, gates * 8)


# NumPy's functions of these names take the same arguments.
AS_IN_NUMPY = {
    "abs asinh atan ceil cos cosh exp expm1 floor isinf isnan max mean min negative": (X,),
    "count_nonzero flip prod reciprocal round sign sin sinh sum tan tanh transpose trunc var": (X,),
    "acos asin atanh exp2 log log1p log2 log10 sqrt": (FRACTIONS,),
    "acosh": (1 + FRACTIONS,),
    "add atan2 divide floor_divide fmod maximum minimum multiply remainder subtract": (X, Y),
    "equal greater greater_equal hypot less less_equal not_equal": (X, Y),
    "bitwise_and bitwise_or bitwise_xor left_shift right_shift": (BITS, BITS // 3),
    "argmax argmin cumprod cumsum tril triu": (X, 1),
    "concatenate stack": ([X, Y], 1),
    "broadcast_to": (X, (2, 3, 4)),
    "clip": (X, -0.5, 0.5),
    "einsum": ("ij,kj->ik", X, Y),
    "invert": (BITS,),
    "matmul": (X, Y.T),
    "pad": (X, [(1, 0), (0, 2)]),
    "power": (FRACTIONS, X),
    "reshape": (X, (2, -1)),
    "squeeze": (IMAGE, (0,)),
    "tile": (X, (2, 1)),
    "where": (X > 0, X, Y),
}
OTHERS = {
    "elu erf gelu hard_sigmoid hard_swish leaky_relu mish relu shrink sigmoid silu": (X,),
    "hardmax layer_norm log_softmax logsumexp lp_normalize masked_softmax norm": (X,),
    "erfc rms_norm softmax softplus softsign": (X,),
    "adaptive_average_pool adaptive_max_pool average_pool lp_pool max_pool": (IMAGE, (2, 2)),
    "bitcast cast": (X, "int32"),
    "conv conv_transpose": (IMAGE, FILTERS, CHANNELS),
    "det group_norm": (IMAGE,),
    "logcumsumexp": (X, 1),
    "random_normal random_uniform": (SEED, (2, 3)),
    "adaptive_max_pool_indices": (IMAGE, POOLED),
    "affine_grid": (normal(1, 2, 3), (2, 2)),
    "attention": (IMAGE, IMAGE, IMAGE),
    "batch_norm": (IMAGE, CHANNELS, CHANNELS, CHANNELS, CHANNELS),
    "bernoulli": (SEED, FRACTIONS),
    "categorical": (SEED, X, 2),
    "causal_conv": (STEPS, normal(2, 1, 2), CHANNELS, None),
    "deform_conv": (IMAGE, FILTERS, normal(1, 18, 2, 2)),
    "dequantize": (BITS.astype("int8"), SCALE, ZERO),
    "dft": (normal(4, 2),),
    "dropout": (SEED, X, SCALE),
    "fold": (normal(1, 4, 4), (3, 3), (2, 2)),
    "gather": (X, PLACES),
    "gather_elements gather_nd": (X, PLACES[:, None]),
    "grid_sample": (IMAGE, normal(1, 3, 3, 2)),
    "grouped_matmul": (X, normal(3, 4, 2), PLACES[:, None]),
    "gru": layer(3),
    "local_response_norm": (IMAGE, 2),
    "lstm": layer(4),
    "max_pool_indices": (IMAGE, POOLED, 2),
    "max_roi_pool": (IMAGE, np.float32([[0, 0, 0, 3, 2]]), (2, 2)),
    "max_unpool": (FRACTIONS[0, :3], PLACES, (5,)),
    "narrow strided_slice": (X, 1, 1, 2),
    "nll_loss": (X, PLACES),
    "one_hot": (PLACES, CHANNELS, 4),
    "overwrite": (X, Y[:, :2], PLACES, 1),
    "quantize": (X, SCALE, ZERO, "int8"),
    "resize": (IMAGE, (3, 7), "linear"),
    "reverse_sequences": (X, PLACES, 1, 0),
    "rnn": layer(1),
    "roi_align": (IMAGE, np.float32([[0, 0, 3, 2]]), np.int64([0]), (2, 2)),
    "rotary_embedding": (IMAGE, normal(1, 4, 2), normal(1, 4, 2, seed=1)),
    "rsqrt": (FRACTIONS,),
    "scatter_elements": (X, PLACES[:, None], Y[:, :1], 1),
    "scatter_nd": (X, PLACES[:, None], Y),
    "stft": (normal(1, 8, 1), None, 4, 2),
    "threshold": (X, 0.5),
    "top_k": (X, 2),
}
WITHOUT_OPERANDS = {"arange": (5,), "eye": (3,), "full": ((2, 3), 1.5)}


def by_name(table):
    return {name: arguments for names, arguments in table.items() for name in names.split()}


CALLS = by_name(OTHERS | AS_IN_NUMPY | WITHOUT_OPERANDS)


def results(name, operand=lambda array: array):
    """What `name` gives, as a tuple, when `operand` stands for each array."""

    def given(item):
        if isinstance(item, list):
            return [*map(given, item)]
        return operand(item) if isinstance(item, np.ndarray) else item

    like = {"like": operand(X)} if name in WITHOUT_OPERANDS else {}
    found = getattr(ops, name)(*map(given, CALLS[name]), **like)
    return found if isinstance(found, tuple) else (found,)


def inputs_of(graph, feed):
    def operand(array):
        feed[name := f"x{len(feed)}"] = array
        return graph.input(name, array.shape, array.dtype)

    return operand


@pytest.mark.parametrize("name", ops.__all__)
def test_arrays_values_and_tensors_give_their_own_kind(name):
    arrays, graph = results(name), ts.Graph()
    assert all(isinstance(array, np.ndarray) and np.isfinite(array).all() for array in arrays)
    values = results(name, inputs_of(graph, {}))
    tensors = results(name, lambda array: te.placeholder(array.shape, array.dtype))
    for array, value, tensor in zip(arrays, values, tensors, strict=True):
        assert value.graph is graph and isinstance(tensor, te.Tensor)
        assert array.shape == value.shape == tensor.shape
        assert array.dtype == value.dtype.numpy == tensor.dtype.numpy


@pytest.mark.parametrize("name", by_name(AS_IN_NUMPY | WITHOUT_OPERANDS))
def test_numpys_names_have_its_meaning(name):
    assert_close(*results(name), getattr(np, name)(*CALLS[name]))


@pytest.mark.slow
def test_all_compile_to_what_arrays_give():
    graph, feed, expected = ts.Graph(), {}, {}
    for name in ops.__all__:
        for at, value in enumerate(results(name, inputs_of(graph, feed))):
            graph.output(f"{name}.{at}", value)
        expected |= {f"{name}.{at}": array for at, array in enumerate(results(name))}
    for name, array in ts.compile(graph).run(feed).items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-5, atol=1e-6, err_msg=name)


def test_positions_of_an_open_size():
    graph = ts.Graph()
    x = graph.input("x", ("n",), "int64")
    graph.output("y", x + ops.arange(x.shape[0], like=x))
    assert_array_equal(ts.compile(graph)(PLACES), [2, 1, 3])


@pytest.mark.slow
def test_layers_and_resizing_are_pytorchs():
    torch = pytest.importorskip("torch")
    for name in ("rnn", "gru", "lstm"):
        x, weight, recurrence, bias = map(torch.tensor, CALLS[name])
        module = getattr(torch.nn, name.upper())(3, 4, bidirectional=True).requires_grad_(False)
        for at, parameters in enumerate(module.all_weights):
            values = weight[at], recurrence[at], *bias[at].chunk(2)
            for parameter, value in zip(parameters, values, strict=True):
                parameter.copy_(value)
        assert_close(results(name)[0].transpose(0, 2, 1, 3).reshape(5, 2, 8), module(x)[0])
    for options in ({}, {"align_corners": True}, {"antialias": True}):
        expected = torch.nn.functional.interpolate(
            torch.tensor(IMAGE), (3, 7), mode="bilinear", **options
        )
        assert_close(ops.resize(IMAGE, (3, 7), "linear", **options), expected)


def test_an_argument_of_the_wrong_kind_is_named():
    for x in X, ts.Graph().input("x", X.shape):
        with pytest.raises(
            ts.Error, match=r"gather: indices must be a tensor or an array, got \[0"
        ):
            ops.gather(x, [0, 1])
        with pytest.raises(ts.Error, match="reshape: shape must be a list or a tuple, got 12"):
            ops.reshape(x, 12)


def test_the_reference_is_current():
    assert ops_table.PAGE.read_text() == ops_table.page(), "run tests/ops_table.py"
