import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith.runtime.abi import DTYPES, numpy_dtype

tf = pytest.importorskip("tensorflow")
tf_op = pytest.importorskip("tensorsmith.integrations.tensorflow")
keras, v1 = pytest.importorskip("keras"), tf.compat.v1

A, B = np.float32([1, 2, 3]), np.float32([10, 20, 30])


@pytest.fixture(scope="module")
def module(kernels_path):
    return tf_op.Module(kernels_path)


def traced(function, *shapes):
    specs = [tf.TensorSpec(shape) for shape in shapes]
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def test_eager_calls(module):
    assert_close(module["add"](tf.constant(A), tf.Variable(B)), A + B)
    assert_close(module["addone"].apply([1, 2, 3]), A + 1)
    assert module["addone"](np.float32([])).shape == (0,)
    total, pairs = module["both"](A, B)
    assert_close(total, A + B)
    assert_close(pairs, np.repeat(A, 2))
    assert_close(module["repeat"](A, 2, tf.constant(0.5)), [A / 2, A / 2])
    assert_close(module["repeat"](A, tf.constant(1), 2), [A * 2])


def test_every_dtype(module):
    inputs = [np.array([0, 1, 100]).astype(numpy_dtype(dtype)) for dtype in DTYPES]
    for given, found in zip(inputs, module["reverse"](*inputs), strict=True):
        assert found.numpy().dtype == given.dtype
        assert found.numpy().tobytes() == given[::-1].tobytes()


def test_two_libraries_with_one_function_name(module, addtwo):
    def both(x):
        return module["addone"](x), tf_op.Module(addtwo)["addone"](x)

    for run in (both, tf.function(both)):
        assert_close(run(A), [A + 1, A + 2])


def test_a_whole_model(dense, dense_reference):
    main, x = tf_op.Module(dense, threads=1)["main"], normal(5, 3)
    for run in (main, tf.function(main)):
        for inputs in ([x], [x, np.float32([-1, 0])]):
            for found, expected in zip(run(*inputs), dense_reference(*inputs), strict=True):
                assert_close(found, expected)
    assert [y.shape for y in traced(main, [5, 3]).outputs] == [[5, 2], [2, None]]


def test_the_graph_has_one_native_node(module):
    graph = traced(module["addone"], [3]).graph
    kinds = {op.type for op in graph.get_operations()}
    assert kinds == {"Placeholder", "TensorsmithCall", "Identity"}


def test_calls_of_the_host_are_not_merged_folded_or_dropped(module, host_calls):
    @tf.function(autograph=False)
    def run():
        module["hosted"](x := tf.constant(A))
        return module["hosted"](x), module["hosted"](x)

    assert [y.numpy()[0] for y in (*run(), *run())] == [2, 3, 5, 6]


def test_random_numbers_are_not_merged_or_folded(noise):
    main = tf_op.Module(noise)["main"]
    run = tf.function(lambda: (main(x := tf.constant(A)), main(x)), autograph=False)
    assert len({y.numpy().tobytes() for y in (*run(), *run())}) == 4


def test_tensors_are_not_copied(module):
    seen, before = [], ts.get_global_func("integrations.host")
    ts.register_global_func(
        "integrations.host",
        lambda *tensors: seen.extend(np.from_dlpack(x).ctypes.data for x in tensors),
        override=True,
    )
    try:
        x = tf.constant(A)
        y = module["hosted"](x)
    finally:
        ts.register_global_func("integrations.host", before, override=True)
    assert seen == [np.asarray(memoryview(tensor)).ctypes.data for tensor in (x, y)]


@pytest.mark.parametrize(
    ("name", "inputs", "outputs"),
    [
        ("addone", [None], [[None]]),
        ("add", [[None], [4]], [[4]]),
        ("both", [[4], None], [[4], [8]]),
        ("outer", [[4], [None]], [[4, None]]),
        ("outer", [[4], [5]], [[4, 5]]),
    ],
)
def test_static_shapes(module, name, inputs, outputs):
    assert [y.shape.as_list() for y in traced(module[name], *inputs).outputs] == outputs


def test_output_shapes_in_eager_mode(module):
    width = tf.Variable(1)
    shapes = [[3, 2], tf.constant([3, 2]), [tf.constant(3), width]]
    functions = [module.func("ramp", output_shape=shape) for shape in shapes]
    width.assign(2)
    for function in functions:
        assert_close(function(A), A[:, None] + [0, 1])
        assert_close(tf.function(function)(A), A[:, None] + [0, 1])


def test_output_shapes_in_a_session(module):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x, width = v1.placeholder("float32"), v1.placeholder("int32", [])
        shapes = [
            [3, 2],
            tf.TensorShape([3, 2]),
            tf.stack([tf.size(x), width]),
            tf.constant([[3], [2]], tf.int64),
            [tf.shape(x)[0], 2],
        ]
        results = [module.func("ramp", "float", shape)(x) for shape in shapes]
        assert [results[at].shape.as_list() for at in (0, 2, 4)] == [
            [3, 2],
            [None, None],
            [None, 2],
        ]
        for found in session.run(results, {x: A, width: 2}):
            assert_close(found, A[:, None] + [0, 1])
        both = module.func("both", [tf.float32, "float"], [tf.shape(x), [6]])(x, x)
        assert_close(session.run(both, {x: A})[1], np.repeat(A, 2))
        assert sum("tensorsmith_library" in op.name for op in graph.get_operations()) == 1
        for fed, message in [(-1, "negative"), (2**31 - 1, "has 2 axes")]:
            with pytest.raises(tf.errors.InvalidArgumentError, match=message):
                session.run(results[2], {x: A if fed < 0 else [A], width: fed})


def test_a_dataset_maps_in_parallel(module):
    rows = normal(32, 3)
    dataset = tf.data.Dataset.from_tensor_slices(rows).map(module["addone"], num_parallel_calls=4)
    assert dataset.element_spec.shape == [3]
    assert_close(list(dataset.as_numpy_iterator()), rows + 1)


def test_keras(dense, dense_reference, tmp_path):
    main, x = tf_op.Module(dense)["main"], normal(4, 3)
    features = keras.Input((3,))
    hidden, _ = tf_op.Layer(main)(features)
    assert hidden.shape == (None, 2)
    model = keras.Model(features, keras.layers.Dense(1)(hidden))
    model.compile("sgd", "mse")
    model.fit(x, np.ones(4), verbose=0)
    weight, bias = model.get_weights()
    expected = dense_reference(x)[0] @ weight + bias
    assert_close(model.predict(x, verbose=0), expected)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Layer": tf_op.Layer})
    assert_close(loaded(x), expected)
    plain = keras.Sequential([keras.Input((3,)), keras.layers.Lambda(lambda x: main(x)[0])])
    assert_close(plain(x), dense_reference(x)[0])


def test_gradients_are_refused_or_custom(module):
    @tf.custom_gradient
    def scale(a, b):
        return module["scale"](a, 2, b), lambda slope: module["scale_backward"](a, 2, b, slope)

    a, b = tf.Variable(A), tf.constant(B)
    with tf.GradientTape(persistent=True) as tape:
        custom, bare = scale(a * 1, b), module["scale"](a, 2, b)
    assert_close(tape.gradient(custom, a), 2 * B)
    with pytest.raises(LookupError, match="TensorsmithCall"):
        tape.gradient(bare, a)


LOADER = """
import sys, tensorflow as tf
{registration}
model = tf.saved_model.load("moved")
print(model.run(tf.constant([1.0, 2.0])).numpy(), "tensorsmith" in sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("registration", "imported"),
    [
        ("import tensorsmith.integrations.tensorflow", True),
        ("tf.load_op_library('./op.so')", False),
    ],
)
def test_a_saved_model_carries_its_libraries(
    kernels_path, addtwo, tmp_path, registration, imported
):
    path = shutil.copy(kernels_path, tmp_path / "kernels.so")
    first, second = tf_op.Module(path)["addone"], tf_op.Module(addtwo)["addone"]
    model = tf.Module()
    model.run = tf.function(lambda x: second(first(x)), input_signature=[tf.TensorSpec([None])])
    tf.saved_model.save(model, tmp_path / "saved")
    path.unlink()
    (tmp_path / "saved").rename(tmp_path / "moved")
    tf_op.export_operator(tmp_path / "op.so")
    command = [sys.executable, "-c", LOADER.format(registration=registration)]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == f"[4. 5.] {imported}\n"


def test_graph_replace(module, addtwo):
    with tf.Graph().as_default(), v1.Session() as session:
        x, gain = v1.placeholder("float32", [3]), v1.get_variable("gain", initializer=100.0)
        old = x + 1
        doubled = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y * 2), (0, old))[1]
        targets = {"scaled": doubled * gain + old, "others": [old, x * 2]}
        new = tf_op.graph_replace(targets, {old: tf_op.Module(addtwo)["addone"](x)})
        assert new["others"][1] is targets["others"][1]
        session.run(gain.initializer)
        before, after = session.run([targets, new], {x: A})
        assert_close(before["scaled"], (A + 1) * 401)
        assert_close(after["scaled"], (A + 2) * 401)
        assert_close(after["others"], [A + 2, A * 2])
        for replacement, message in [
            ({x * 3: x}, "do not depend on"),
            ({old: tf.cast(x, tf.int32)}, "has dtype float32"),
            ({old: module["both"](x, x)[1]}, r"its replacement \(6,\)"),
            ({old: module["addone"]}, "expected a tensor"),
        ]:
            with pytest.raises(ts.Error, match=message):
                tf_op.graph_replace(targets, replacement)


def test_what_is_missing(module, tmp_path):
    with pytest.raises(tf.errors.NotFoundError, match=r"absent\.so") as caught:
        tf_op.Module(tmp_path / "absent.so")
    assert isinstance(caught.value, ts.Error)
    assert "absent.so" in caught.value.message
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(
        tf.errors.NotFoundError, match="no function 'absent'; the functions are add"
    ):
        module["absent"]
    (tmp_path / "text.so").write_text("text")
    with pytest.raises(tf.errors.OpError, match="not a tensorsmith library"):
        tf_op.Module(tmp_path / "text.so")


@pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "function"])
@pytest.mark.parametrize(
    ("name", "options", "inputs", "message"),
    [
        ("add", {}, [A], r"takes 2 inputs \(a, b\), got 1"),
        ("add", {}, [A, B[:2]], "input 'b' has size 2 along axis 0"),
        ("add", {}, [A, B[None]], "input 'b' has (2 axes|shape)"),
        ("add", {}, [A, tf.constant([1, 2, 3])], "input 'b' has dtype int32, expected float32"),
        ("add", {}, [A, tf.constant(["a"])], "input 'b' (is not of real|has dtype string)"),
        ("add", {"output_shape": [4]}, [A, B], r"output 'c' has shape \(4,\), expected \(3,\)"),
        ("add", {"output_shape": [-1]}, [A, B], "impossible size -1"),
        ("add", {"output_shape": [3, 1]}, [A, B], "output_shape has 2 axes"),
        ("add", {"output_shape": "3"}, [A, B], "a list of integers"),
        ("add", {"output_dtype": "int32"}, [A, B], "output 'c' is float32"),
        ("both", {"output_shape": [[3]]}, [A, B], "an item for each output"),
        ("ramp", {}, [A], "do not determine the sizes of its outputs"),
        ("ramp", {"output_shape": [2**62, 2**62]}, [A], "too large"),
        ("repeat", {}, [A, 1.5, 1], "input 'm' must be a scalar of type int"),
        ("hosted", {}, [A[:0]], "nothing to negate"),
    ],
)
def test_bad_calls(module, mode, name, options, inputs, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        mode(module.func(name, **options))(*inputs)


def test_errors_keep_their_type_through_autograph_and_keras(module):
    with pytest.raises(tf.errors.InvalidArgumentError, match="input 'a' has shape"):
        tf.function(lambda x: module["addone"](x[None]))(A)
    with pytest.raises(tf.errors.NotFoundError, match="no function 'absent'"):
        tf.function(lambda x: module["absent"](x))(A)
    with pytest.raises(tf.errors.InvalidArgumentError, match="input 'a' has shape"):
        tf_op.Layer(module["addone"])(keras.Input((2,)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="takes 2 inputs"):
        tf_op.Layer(module["add"])(A)
