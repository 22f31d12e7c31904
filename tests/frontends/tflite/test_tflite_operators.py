"""Operators as TensorFlow's converter writes them, against LiteRT. Many share one model."""

import numpy as np
import pytest
import tensorflow as tf
from support import normal
from tflite_models import assert_agree, convert, litert

import tensorsmith as ts
from tensorsmith.frontends.tflite.model_file import read_tflite

nn, image, raw = tf.nn, tf.compat.v1.image, tf.raw_ops


def agrees(tmp_path, function, inputs, operators, *others, **settings):
    """The converter must really have written the `operators`."""
    path = convert(tmp_path / "model.tflite", function, inputs, **settings)
    written = {one.name for graph in read_tflite(path).subgraphs for one in graph.operators}
    assert not set(operators.split()) - written
    module = ts.compile(path)
    for given in (inputs, *others):
        assert_agree(module.run(given), litert(path)(given))


def joined(*tensors):
    """One output, and so few kernels, for many small results."""
    return tf.concat([tf.reshape(tf.cast(x, tf.float32), [-1]) for x in tensors], 0)


@pytest.mark.slow
def test_windows(tmp_path):
    def layers(x):
        volume, w = tf.reshape(x, (1, 2, 7, 6, 4)), normal(3, 2, 4, 5)
        spread = normal(3, 4, 5, 4)
        return {
            "dilated": nn.conv2d(x, w, 1, "SAME", dilations=(2, 1)),
            "grouped": nn.conv2d(x, normal(1, 3, 2, 6), (2, 1), "VALID"),
            "multiplied": nn.depthwise_conv2d(x, normal(3, 2, 4, 2), (1, 2, 2, 1), "SAME"),
            "volume": nn.conv3d(volume, normal(2, 3, 2, 4, 3), (1, 1, 2, 3, 1), "SAME"),
            "up": nn.relu(
                nn.conv2d_transpose(x, spread, (2, 13, 18, 5), (2, 3), "SAME") + normal(5)
            ),
            "up_valid": nn.conv2d_transpose(x, spread, (2, 16, 14, 5), 2, "VALID"),
            "up_3d": nn.conv3d_transpose(
                volume, normal(2, 3, 2, 3, 4), (1, 4, 7, 11, 3), (2, 1, 2)
            ),
            "max": nn.max_pool2d(x, (3, 2), (2, 1), "SAME"),
            "average": nn.avg_pool2d(x, (2, 3), 2, "SAME"),
            "lrn": nn.local_response_normalization(x, 1, 2, 0.3, 0.6),
            "linear": image.resize_bilinear(x, (10, 4)),
            "linear_centres": image.resize_bilinear(x, (10, 4), half_pixel_centers=True),
            "linear_corners": image.resize_bilinear(x, (10, 4), align_corners=True),
            "nearest": image.resize_nearest_neighbor(x, (21, 74)),
            "nearest_centres": image.resize_nearest_neighbor(x, (3, 37), half_pixel_centers=True),
            "nearest_corners": image.resize_nearest_neighbor(x, (13, 23), align_corners=True),
        }

    operators = """CONV_2D DEPTHWISE_CONV_2D CONV_3D TRANSPOSE_CONV CONV_3D_TRANSPOSE MAX_POOL_2D
    AVERAGE_POOL_2D LOCAL_RESPONSE_NORMALIZATION RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"""
    agrees(tmp_path, layers, {"x": normal(2, 7, 6, 4)}, operators)


@pytest.mark.slow
def test_arithmetic(tmp_path):
    def formulas(x, y, n):
        unary = [tf.abs, tf.math.ceil, tf.cos, nn.elu, tf.exp, tf.floor, tf.sigmoid, tf.negative]
        unary += [nn.relu, nn.relu6, tf.round, tf.sign, tf.sin, tf.square, tf.tanh, nn.leaky_relu]
        unary += [lambda v: v * nn.relu6(v + 3) * (1 / 6)]
        unary += [lambda v: tf.clip_by_value(v, -1, 1), lambda v: tf.clip_by_value(v, 0, 1)]
        unary += [lambda v: tf.atan2(v, x - y)]
        binary = [tf.divide, tf.math.floordiv, tf.math.floormod, tf.maximum, tf.minimum]
        binary += [tf.math.squared_difference, tf.subtract]
        tests = [tf.equal, tf.not_equal, tf.less, tf.less_equal, tf.greater, tf.greater_equal]
        return {
            "unary": tf.stack([f(x * 3) for f in unary]),
            "positive": tf.stack([f(x * x) for f in (tf.math.log, tf.math.rsqrt, tf.sqrt)]),
            "binary": tf.stack(
                [*(f(x, y) for f in binary), tf.abs(x) ** y, tf.add_n([x, x * y, x])]
            ),
            "logic": tf.stack([*(f(n, 2) for f in tests), (x > 0) & (y > 0), ~(x > y) | (y > 1)]),
            "integers": tf.stack(
                [n // 3, n % -3, n ^ 5, tf.bitwise.right_shift(n, 1), tf.cast(x * 4, "int32")]
            ),
            "gelu": nn.gelu(x) + nn.gelu(y, True),
            "bits": tf.bitcast(x, tf.int32),
            "select": tf.where(x > 0, x, y) + tf.compat.v1.where(y[:3] > 0, x, -x),
            "softmax": nn.softmax(x) + nn.log_softmax(x) + nn.l2_normalize(x, -1),
            "sums": tf.cumsum(x, 1, exclusive=True, reverse=True),
            "reduced": joined(
                *(f(x, 0) for f in (tf.reduce_sum, tf.reduce_prod, tf.reduce_max, tf.reduce_min)),
                *(f(x > -0.5, -1) for f in (tf.reduce_any, tf.reduce_all)),
                tf.reduce_mean(n, 1),
                tf.argmax(x, 1),
                tf.argmin(x, 0, tf.int32),
            ),
            "product": tf.matmul(x[None], tf.stack([x, -x]), adjoint_a=True),
        }

    inputs = {"x": normal(3, 5), "y": normal(5), "n": np.arange(-9, 6, dtype="int32").reshape(3, 5)}
    operators = "GELU HARD_SWISH RELU_N1_TO_1 ADD_N L2_NORMALIZATION BATCH_MATMUL REDUCE_ALL"
    agrees(tmp_path, formulas, inputs, operators)


@pytest.mark.slow
def test_movement_and_lookups(tmp_path):
    def moves(x, n):
        margins, row, ids = [[0, 0], [2, 1], [0, 3], [1, 0]], x[0, 0], n[0]
        boxes, scores = tf.reshape(x, (-1, 4))[:20], tf.reshape(x, [-1])[100:120]
        return {
            "sliced": x[1, ..., None, ::-2],
            "shrunk": x[:, -1, 1:-1, tf.newaxis, n[0, 0] :],
            "blocks": nn.depth_to_space(nn.space_to_depth(x, 2)[..., ::-1], 2),
            "batches": tf.batch_to_space(
                tf.space_to_batch(x, [2, 3], [[1, 1], [0, 3]])[::-1], [3, 2], [[1, 0], [0, 2]]
            ),
            "padded": tf.stack(
                [tf.pad(x, margins, mode, 2) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")]
            ),
            "parts": tf.concat([*tf.split(x, [1, -1, 2], 2)[::-1], *tf.split(x, 2, 2)[::-1]], 2),
            "unpacked": tf.stack(tf.unstack(x, axis=1)[::-1], -1),
            "tiled": tf.tile(tf.reverse(row, [0]), [2, 3]),
            "from_data": tf.slice(row, [ids[0], 1], [2, -1])
            + tf.cast(tf.range(ids[0], 7, 2), "float32"),
            "gathered": joined(
                tf.gather(x, n, axis=2),
                tf.gather(x, n, axis=2, batch_dims=1),
                tf.gather_nd(row, n[:, :2]),
            ),
            "scattered": tf.scatter_nd(ids[:, None], row[:3], (5, 4)),
            "dense": raw.SparseToDense(
                sparse_indices=ids[:2],
                output_shape=[5],
                sparse_values=row[0, :2],
                default_value=7.0,
            ),
            "segments": tf.math.unsorted_segment_max(row[:3], ids - 2, 3),
            "one_hot": tf.one_hot(n - 1, 2, 5.0, -1.0, axis=1),
            "diagonal": tf.linalg.set_diag(row, x[1, 1, 1]),
            "reversed": tf.reverse_sequence(x, n[:, 1], 2, 0),
            "best": joined(*tf.math.top_k(row, 2)),
            "where": tf.where(row > 0),
            "buckets": raw.Bucketize(input=row, boundaries=[-1, 0, 0.5]),
            "kept": joined(
                *raw.NonMaxSuppressionV4(
                    boxes=boxes,
                    scores=scores,
                    max_output_size=12,
                    iou_threshold=0.1,
                    score_threshold=0.0,
                    pad_to_max_output_size=True,
                )
            ),
        }

    inputs = {"x": normal(2, 4, 6, 4), "n": np.int32([[1, 3, 3], [0, 2, 1]])}
    operators = "SPACE_TO_BATCH_ND MIRROR_PAD PADV2 SPLIT_V SLICE RANGE NON_MAX_SUPPRESSION_V4"
    agrees(tmp_path, moves, inputs, operators)


def test_a_spectrogram_of_any_length(tmp_path):
    def features(x):
        spectrum = tf.signal.stft(x, 24, 10, 32)
        mel = tf.abs(spectrum) @ tf.signal.linear_to_mel_weight_matrix(5, 17)
        return {
            "mel": tf.math.log(mel + 1),
            "phase": tf.math.real(spectrum) * tf.math.imag(spectrum),
        }

    inputs, other = {"x": normal(2, 100)}, {"x": normal(1, 57)}
    agrees(tmp_path, features, inputs, "RFFT2D COMPLEX_ABS", other, open_axes=(0, 1))


def test_branches_and_loops(tmp_path):
    def flow(x):
        weight = tf.constant(normal(3, 3))
        _, grown = tf.while_loop(
            lambda at, v: (at < 9) & (tf.reduce_max(v) < 50),
            lambda at, v: (at + 1, v @ weight + x),
            (0, x),
        )
        return {"y": tf.cond(tf.reduce_sum(x) > 0, lambda: grown, lambda: -x)}

    inputs = [{"x": x} for x in (abs(normal(2, 3)), 20 * abs(normal(1, 3)), -abs(normal(4, 3)))]
    agrees(tmp_path, flow, inputs[0], "WHILE IF", *inputs[1:], open_axes=(0,))
