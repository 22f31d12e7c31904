"""Makes TensorFlow Lite files with TensorFlow's converter, and runs them in LiteRT."""

import flatbuffers
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from support import assert_close


def convert(path, function, inputs, *, module=None, open_axes=(), **settings):
    """`function` takes arrays like `inputs` by name, and gives a dict."""
    specs = [
        tf.TensorSpec(
            [None if at in open_axes else n for at, n in enumerate(x.shape)], x.dtype, name
        )
        for name, x in inputs.items()
    ]
    traced = tf.function(
        lambda *xs: function(**dict(zip(inputs, xs, strict=True))), autograph=False
    )
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [traced.get_concrete_function(*specs)], module or tf.Module()
    )
    vars(converter).update(settings)
    path.write_bytes(converter.convert())
    return path


def int8(inputs, **more):
    """The converter's settings for quantising weights and activations."""
    data = {"representative_dataset": lambda: iter([inputs])}
    return {"optimizations": [tf.lite.Optimize.DEFAULT], **data, **more}


def litert(path, xnnpack=False):
    """A function that runs the model, which keeps its state."""
    resolver = OpResolverType["BUILTIN" if xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"]
    runner = Interpreter(str(path), experimental_op_resolver_type=resolver).get_signature_runner()
    return lambda inputs: runner(**inputs)


def assert_agree(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    wrong = {}
    for name, x in expected.items():
        try:
            assert actual[name].dtype == x.dtype
            assert_close(actual[name], x, tolerance if x.dtype.kind == "f" else 0)
        except AssertionError as error:
            wrong[name] = str(error)
    assert not wrong, wrong


class Written:
    """For what published files have and today's converter no longer writes. Tensors are indices."""

    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.signature = schema.SignatureDefT([], [], "serving_default")
        self.model = schema.ModelT(3, [], [self.graph], buffers=[schema.BufferT()])
        self.model.signatureDefs, self.inputs = [self.signature], {}

    def tensor(self, shape, dtype="float32", scale=None, zero=0, **fields):
        name, kind = f"t{len(self.graph.tensors)}", getattr(schema.TensorType, str(dtype).upper())
        if scale is not None:
            scale = np.atleast_1d(scale).tolist()
            levels = {"scale": scale, "zeroPoint": [zero] * len(scale)}
            fields["quantization"] = schema.QuantizationParametersT(**levels)
        self.graph.tensors.append(schema.TensorT(list(shape), kind, name=name, **fields))
        return len(self.graph.tensors) - 1

    def constant(self, array, shape=None, dtype=None, **fields):
        self.model.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        at = len(self.model.buffers) - 1
        return self.tensor(shape or array.shape, dtype or array.dtype, buffer=at, **fields)

    def input(self, name, array, **fields):
        self.inputs[name], at = array, self.tensor(array.shape, array.dtype, **fields)
        self.graph.inputs.append(at)
        self.signature.inputs.append(schema.TensorMapT(name, at))
        return at

    def output(self, name, *args, **fields):
        self.graph.outputs.append(at := self.tensor(*args, **fields))
        self.signature.outputs.append(schema.TensorMapT(name, at))
        return at

    def add(self, name, inputs, outputs, options=None):
        """`options` are a table of the schema, or the bytes of a custom operator."""
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, outputs)
        number = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        custom = name if number == schema.BuiltinOperator.CUSTOM else None
        self.model.operatorCodes.append(schema.OperatorCodeT(min(number, 127), custom, 1, number))
        if isinstance(options, bytes):
            operator.customOptions = list(options)
        elif options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(
                schema.BuiltinOptions, type(options).__name__[:-1]
            )
        self.graph.operators.append(operator)

    def save(self, path):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path
