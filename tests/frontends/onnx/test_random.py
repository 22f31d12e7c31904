import numpy as np
from onnx import TensorProto
from onnx_cases import Case, Const, Open, run_cases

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


def test_dropout_drops_only_when_training():
    x, training = np.full(COUNT, 3, "float32"), Open([np.array(True), np.array(False)])
    (y, kept), (same, everything) = run_cases(
        Case("Dropout", x, Const(0.25, "float32"), training, outputs=2)
    )
    assert abs(kept.mean() - 0.75) < SLACK / 2
    np.testing.assert_array_equal(y, np.where(kept, 4, 0))
    np.testing.assert_array_equal(same, x)
    assert everything.all()
