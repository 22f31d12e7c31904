import numpy as np
from emulation.backends import EMULATED, HARDWARE, on
from onnx import TensorProto
from onnx_cases import Case, Const, Open, run_cases
from onnx_text import parse

import tensorsmith as ts
from tensorsmith.compiler.graph.control_flow import with_fixed_seeds
from tensorsmith.frontends import import_model

COUNT = 40_000
# Four standard errors, for numbers whose deviation is at most 1.
SLACK = 4 / COUNT**0.5


def test_distributions():
    like, logits = np.zeros((200, 200), "float32"), np.float32([[0, -np.inf, np.log(3)]])
    [[uniform, half, gaussian, coins, classes]] = run_cases(
        Case("RandomUniformLike", like, low=2.0, high=4.0),
        Case("RandomUniform", shape=[COUNT], dtype=TensorProto.FLOAT16),
        Case("RandomNormal", shape=[COUNT], mean=5.0, scale=2.0, dtype=TensorProto.DOUBLE),
        Case("Bernoulli", np.float32([[0, 0.3, 1]] * COUNT), dtype=TensorProto.BOOL),
        Case("Multinomial", logits, sample_size=COUNT),
    )
    assert (gaussian.dtype, coins.dtype, classes.dtype) == (np.float64, np.bool_, np.int32)
    assert uniform.min() >= 2 and uniform.max() <= 4
    assert half.dtype == np.float16 and half.min() >= 0 and half.max() < 1
    np.testing.assert_allclose(np.histogram(uniform, 4, (2, 4))[0] / COUNT, 0.25, atol=SLACK / 2)
    z = (gaussian - 5) / 2
    moments = [z.mean(), z.std(), (abs(z) < 1).mean(), (z[1:] * z[:-1]).mean()]
    np.testing.assert_allclose(moments, [0, 1, 0.6827, 0], atol=SLACK)
    np.testing.assert_allclose(coins.mean(0), [0, 0.3, 1], atol=SLACK / 2)
    np.testing.assert_allclose(np.bincount(classes[0]) / COUNT, [0.25, 0, 0.75], atol=SLACK / 2)
    assert not coins[:, 0].any() and coins[:, 2].all() and not (classes == 1).any()


def test_the_seed_alone_decides_the_numbers():
    x = Open([np.zeros(100, "float32"), np.zeros(37, "float32")])
    seeds = [1.0, 1.0, 2.0, None, None]
    cases = [Case("RandomUniformLike", x, seed=seed) for seed in seeds]
    long, short = run_cases(*cases, Case("RandomUniform", shape=[100], seed=1.0))
    np.testing.assert_array_equal(long[0], long[1])
    np.testing.assert_array_equal(long[0], long[5])
    np.testing.assert_array_equal(long[0][:37], short[0])
    assert len({draw.tobytes() for draw in long[1:5]}) == 4


def test_without_a_seed_each_call_and_each_trip_draws_anew():
    text = """g (int64 n) => (float[4] once, float[n, 4] fresh, float[n, 4] seeded) {
        once = RandomUniform<shape = [4]>()
        fresh, seeded = Loop(n, "") <body = b (int64 i, bool go) => (bool on, a, b) {
            on = Identity(go)
            a = RandomNormal<shape = [4]>()
            b = RandomNormal<shape = [4], seed = 1.0>()
        }>
    }"""
    module = ts.compile(parse(text))
    first, second = (module(np.array(3)) for _ in range(2))
    rows = np.vstack([*first, *second[:2]])
    assert len(np.unique(rows, axis=0)) == len(rows) == 11
    np.testing.assert_array_equal(first[2], second[2])
    steady = ts.compile(with_fixed_seeds(import_model(parse(text))))
    np.testing.assert_equal(*(steady(np.array(3)) for _ in range(2)))


@on("opencl", *EMULATED, *HARDWARE)
def test_a_gpu_draws_anew(gpu_backend):
    model = parse("g (float[64] x) => (float[64] y) { y = RandomUniformLike(x) }")
    module, x = ts.compile(model, gpu_backend.target), np.zeros(64, "float32")
    assert len({module(x).tobytes() for _ in range(3)}) == 3


def test_dropout_drops_only_when_training():
    x, training = np.full(COUNT, 3, "float32"), Open([np.array(True), np.array(False)])
    (y, kept), (same, everything) = run_cases(
        Case("Dropout", x, Const(0.25, "float32"), training, outputs=2)
    )
    assert abs(kept.mean() - 0.75) < SLACK / 2
    np.testing.assert_array_equal(y, np.where(kept, 4, 0))
    np.testing.assert_array_equal(same, x)
    assert everything.all()
