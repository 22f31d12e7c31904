"""Kernels as operators of a TensorFlow 1 session, with each way to give the output's shape."""

import numpy as np
import tensorflow.compat.v1 as tf
import tvm
from tvm.contrib import tf_op

tf.disable_eager_execution()

size = tvm.var("size")
x, y = (tvm.placeholder((size,), name=name) for name in "xy")
product = tvm.compute(x.shape, lambda at: x[at] * y[at], name="product")
schedule = tvm.create_schedule(product.op)
tvm.build(schedule, [x, y, product], "llvm", name="times").export_library("times.so")

module = tf_op.Module("times.so")
known, unknown = tf.placeholder("float32", shape=[3]), tf.placeholder("float32")
functions = [
    module["times"],
    module.func("times", output_shape=[3], output_dtype="float"),
    module.func("times", output_shape=tf.shape(known)),
    tf_op.OpModule("times.so").func("times", output_shape=[tf.shape(known)[0]]),
]
with tf.Session() as session, tf.device("/cpu:0"):
    for function in functions:
        result = session.run(function(known, unknown), {known: [1, 2, 3], unknown: [4, 5, 6]})
        np.testing.assert_array_equal(result, [4, 10, 18])
