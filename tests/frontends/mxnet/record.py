"""Writes the files in files/ with MXNet 1.9.1, which needs Python 3.9 and NumPy below 1.24.

Each model gets its symbol, its weights, and an .npz file with an input and MXNet's outputs.
Set MXNET_SUBGRAPH_BACKEND=NONE and MXNET_MKLDNN_ENABLED=0, to record its reference kernels.
"""

from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision
from mxnet.gluon.model_zoo.vision import densenet, inception, mobilenet, squeezenet

FILES = Path(__file__).with_name("files")
S = mx.sym


def zoo():
    """A block from each family of the vision zoo, in a row."""
    net = nn.HybridSequential(prefix="")
    with net.name_scope():
        net.add(
            nn.BatchNorm(scale=False, center=False),
            nn.Conv2D(8, 5, strides=2, padding=2, activation="relu"),
            nn.MaxPool2D(3, 2, ceil_mode=True),
            vision.BasicBlockV1(8, 1),
            vision.BottleneckV2(8, 2, downsample=True, in_channels=8),
            mobilenet.LinearBottleneck(8, 8, t=2, stride=1),
            squeezenet._make_fire(2, 4, 4),
            densenet._make_dense_block(1, 1, 4, 0.1, 1),
            inception._make_branch("avg", (4, (1, 3), None, (0, 1))),
            nn.GlobalAvgPool2D(),
            nn.Flatten(),
            nn.Dense(6, activation="relu"),
            nn.Dropout(0.5),
            nn.Dense(5),
        )
    net.initialize()
    return net(S.var("data"))


def operators():
    """The other operators and their defaults, one to an output, on a shape of (2, 4, 5, 6)."""
    x = S.var("data")
    y, size = S.tanh(x), S.abs(x) + 1
    window = {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)}
    row = S.slice_axis(y, axis=2, begin=-1, end=None)
    return S.Group(
        [
            S.Convolution(x, kernel=(2, 2), dilate=(2, 1), num_filter=2, num_group=2),
            S.Convolution(x.reshape((0, 0, -1)), kernel=(3,), num_filter=2, no_bias=True),
            S.Deconvolution(x, num_filter=2, adj=(1, 0), **window),
            S.FullyConnected(x, num_hidden=3),
            S.FullyConnected(x, num_hidden=3, flatten=False, no_bias=True),
            S.Pooling(x, kernel=(2, 2)),
            S.Pooling(x, pool_type="avg", count_include_pad=False, **window),
            S.Pooling(x, pool_type="avg", pooling_convention="full", **window),
            S.Pooling(x, pool_type="sum", global_pool=True),
            S.contrib.AdaptiveAvgPooling2D(x, output_size=(2, 4)),
            S.UpSampling(row, scale=2, sample_type="nearest"),
            S.BatchNorm(x),
            S.BatchNorm(x, axis=-1, fix_gamma=False, eps=0.1),
            S.InstanceNorm(x),
            S.LayerNorm(x, axis=1),
            S.LRN(x, nsize=3, alpha=0.5),
            S.L2Normalization(x),
            S.L2Normalization(x, mode="channel"),
            S.softmax(x, axis=1, temperature=2) + S.log_softmax(x),
            S.SoftmaxActivation(x, mode="channel"),
            S.SoftmaxOutput(x),
            S.add_n(*(S.Activation(x, act_type=a) for a in ("sigmoid", "softrelu", "softsign"))),
            S.add_n(
                *(S.LeakyReLU(x, act_type=a) for a in ("leaky", "prelu", "elu", "selu", "gelu"))
            ),
            S.hard_sigmoid(x * 3) + S.erf(x) * S.exp(y) - S.log(size) / S.sqrt(size),
            S.rsqrt(size) + S.square(-x) + (2 - x) / 3 + 2 / size + size**1.5 + size**y,
            S.maximum(x, y) + S.minimum(x, 0.5) + S.broadcast_mul(x, row) - 1,
            S.cast(x * 4, "int32"),
            S.mean(x, axis=1, exclude=True),
            S.max(x, axis=(1, -1), keepdims=True),
            S.sum(size),
            x.reshape((-3, -2)),
            x.reshape((0, -4, -1, 2, -2)),
            x.reshape((-1, 0), reverse=True),
            S.transpose(x) * S.swapaxes(S.transpose(y, (3, 1, 2, 0)), 1, 2),
            S.expand_dims(S.squeeze(row), -1),
            *S.split(x, 2, axis=-1),
            S.split(x, 4, squeeze_axis=True)[3],
            S.slice(x, begin=(None, 1, None), end=(None, -1, None), step=(1, 1, -2)),
            S.pad(x, "reflect", (0, 0, 0, 0, 1, 2, 0, 1)),
            S.pad(row, "constant", (0, 0, 0, 0, 1, 0, 0, 1), 7),
        ]
    )


def record(name, symbol, shape):
    random = np.random.RandomState(0)
    executor = symbol.simple_bind(mx.cpu(), grad_req="null", data=shape)
    for key, array in {**executor.arg_dict, **executor.aux_dict}.items():
        scale = np.prod(array.shape[1:]) ** -0.5 if key.endswith("weight") else 1
        values = random.standard_normal(array.shape) * scale
        array[:] = np.abs(values) + 0.5 if key.endswith(("var", "gamma")) else values
    outputs = [output.asnumpy() for output in executor.forward(is_train=False)]
    np.savez_compressed(FILES / name, *outputs, data=executor.arg_dict["data"].asnumpy())
    weights = {k: v for k, v in executor.arg_dict.items() if not k.endswith(("data", "label"))}
    mx.model.save_checkpoint(str(FILES / name), 0, symbol, weights, executor.aux_dict)


record("zoo", zoo(), (2, 3, 24, 24))
record("operators", operators(), (2, 4, 5, 6))
