"""Plugins in C++. All are slow, since a fresh cache must first build the C++ runtime."""

import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from emulation.backends import on
from plugin_cases import EXTERNS, cxx_spec, onnx_model, peaks
from support import assert_close, normal, tool

import tensorsmith as ts
from tensorsmith.plugins import build_plugins

pytestmark = pytest.mark.slow

WEIGHT = normal(4, 3, 3, 3)
MODEL = """m (float[n, 3, 8, 8] x) => (float[n, 4, 6, 6] y) {
    features = Conv(x, w)
    limited = com.acme.Saturate <top = 0.5> (features)
    y = Relu(limited)
}"""
GLIBC = {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0"}


def expected_of_model(x):
    features = torch.nn.functional.conv2d(torch.from_numpy(x), torch.from_numpy(WEIGHT))
    return features.clamp(0, 0.5).numpy()


@pytest.fixture(scope="module")
def install_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("install")


@pytest.fixture(scope="module")
def managers(install_dir):
    frameworks = ["tensorsmith", "torch", "tensorflow"]
    return build_plugins(cxx_spec(), frameworks, install_dir, externs_dir=EXTERNS)


@pytest.fixture(scope="module")
def ours(managers):
    return managers["tensorsmith"]


@pytest.fixture(scope="module")
def compiled(ours):
    return ts.compile(onnx_model(MODEL, w=WEIGHT), plugins=ours)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_each_supported_type(ours, dtype):
    x = normal(2, 5, dtype=dtype)
    top = np.float32(0.7).astype(dtype)
    expected = np.maximum(np.minimum(x, top), -top)
    np.testing.assert_array_equal(ours.Saturate(x, top=0.7), expected, strict=True)


def test_attributes_of_every_kind_layouts_and_buffers(ours):
    a, b = normal(2, 2, 3, 4), np.arange(48, dtype="int32").reshape(2, 2, 3, 4)
    scaled = a * np.float32([2, -3]).reshape(2, 1, 1)
    assert_close(ours.Blend(a, b, weights=[2, -3]), scaled + b)
    found = ours.Blend(a, b, weights=np.array([2.0, -3.0]), mode='sub"tract', rounded=True)
    assert_close(found, np.round(scaled - b))


def test_a_model_is_one_library_that_needs_only_glibc(compiled, tmp_path):
    compiled.export_library(path := tmp_path / "model.so")
    assert compiled["main"].outputs[0].shape == ("n", 4, 6, 6)
    for x in normal(1, 3, 8, 8), normal(3, 3, 8, 8), normal(0, 3, 8, 8):
        assert_close(compiled(x), expected_of_model(x))
    tables = subprocess.check_output([tool("readelf"), "-dW", "--dyn-syms", path], text=True)
    needed = set(re.findall(r"NEEDED.*\[(.*)\]", tables))
    assert {name for name in needed if not name.startswith("ld-linux")} <= GLIBC
    assert not re.search(r" (_Z|__cxa_throw|_Unwind)", tables)


def test_a_library_unloads_cleanly_after_exceptions_on_other_threads(compiled, tmp_path):
    compiled.export_library(tmp_path / "model.so")
    program = """
import gc, threading, numpy as np, tensorsmith as ts
def fail(module):
    try:
        module(np.full((1, 3, 8, 8), np.nan, "float32"))
    except RuntimeError as error:
        print(error)
for _ in range(2):
    thread = threading.Thread(target=fail, args=(ts.load_module("model.so"),))
    thread.start(), thread.join(), gc.collect()
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output.count("plugin Saturate: found a NaN, which has no size, at 0") == 2


def test_two_static_libraries_link_beside_another_cxx_runtime(compiled, tmp_path):
    compiled.export_library(tmp_path / "first.o")
    compiled.export_library(tmp_path / "second.a")
    (tmp_path / "main.cc").write_text("""
        #include <cmath>
        #include <iostream>
        #include "first.h"
        #include "second.h"
        int main() {
          for (const TSLibrary* library : {first_library(), second_library()}) {
            static float x[192] = {NAN}, y[144];
            int64_t in[] = {1, 3, 8, 8}, out[] = {1, 4, 6, 6};
            TSTensor a{x, {TS_CPU, 0}, 4, {TS_FLOAT, 32, 1}, in}, b{y, a.device, 4, a.dtype, out};
            TSValue values[2] = {{TS_TAG_TENSOR}, {TS_TAG_TENSOR}};
            values[0].as.pointer = &a, values[1].as.pointer = &b;
            TSInstance* instance;
            library->create(nullptr, &instance);
            try {
              if (library->call(instance, 0, values, 2, nullptr)) throw *library->last_error();
            } catch (const TSError& error) {
              std::cout << error.message << std::endl;
            }
          }
        }""")
    subprocess.run([tool("g++"), "main.cc", "first.o", "second.a"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True).count("found a NaN") == 2


def test_sizes_that_only_infer_output_knows_are_found_at_run_time(ours):
    graph = ts.Graph()
    values, places = ours.Peaks(graph.input("x", ("rows", 2, "length")), width=3)
    graph.output("values", ts.ops.relu(values))
    graph.output("places", places)
    module = ts.compile(graph)
    assert module["main"].outputs[0].shape[:2] == ("rows", 2)
    for x in normal(1, 2, 3), normal(5, 2, 100):
        found, expected = module(x), peaks(x, 3)
        np.testing.assert_array_equal(found[0], np.maximum(expected[0], 0))
        np.testing.assert_array_equal(found[1], expected[1])
    with pytest.raises(ValueError, match="plugin Peaks: the rows are too short"):
        module(normal(1, 2, 2))
    with pytest.raises(RuntimeError, match=r"gives the shape \(1, 2, 1\).*fixed sizes"):
        module(normal(77, 2, 3))


def test_it_can_change_a_size_inside_a_loop(ours):
    model = onnx_model("""m (float[n] x, int64 trips) => (float[k] y) {
        y = Loop(trips, "", x) <body = b (int64 i, bool go, float[p] v) => (bool go, float[q] w) {
            w, places = com.acme.Peaks(v)
        }>
    }""")
    x = normal(21)
    np.testing.assert_array_equal(ts.compile(model, plugins=ours)(x, np.int64(2)), peaks(x, 4)[0])


def test_a_plugin_on_constants_is_left_to_run_time(ours):
    graph = ts.Graph()
    limited = ours.Saturate(graph.constant(np.float32([-2, 2])), top=1)
    graph.output("y", graph.input("x", (2,)) + limited)
    np.testing.assert_array_equal(ts.compile(graph)(np.float32([5, 5])), [4, 6])


def test_wrong_calls_raise_and_never_abort(ours):
    x = normal(2, 5)
    with pytest.raises(RuntimeError, match=r"ops\.h:\d+: assertion failed: attrs.top >= 0"):
        ours.Saturate(x, top=-1)
    with pytest.raises(TypeError, match=r"\(x: int32\), only \(float32\) or \(float64\)"):
        ours.Saturate(x.astype("int32"), top=1)
    with pytest.raises(TypeError, match="Saturate: the attribute 'top' is missing"):
        ours.Saturate(x)
    with pytest.raises(TypeError, match=r"takes 1 input\(s\) \(x\), got 2"):
        ours.Saturate(x, x, top=1)
    with pytest.raises(ValueError, match="'a' has 2 axes, expected 4"):
        ours.Blend(x, x.astype("int32"), weights=[])
    with pytest.raises(IndexError, match="there is no axis -1 among 0"):
        ours.Peaks(np.float32(1))


@on("opencl", "cuda-forward")
def test_a_gpu_library_calls_cpu_compute_on_copies(ours, gpu_backend):
    module = ts.compile(onnx_model(MODEL, w=WEIGHT), gpu_backend.target, plugins=ours)
    assert_close(module(x := normal(2, 3, 8, 8)), expected_of_model(x))


def test_targets_and_forms_that_cannot_hold_it(ours, compiled, tmp_path):
    with pytest.raises(NotImplementedError, match="only for Linux"):
        ts.compile(onnx_model(MODEL, w=WEIGHT), "wasm32-wasi", plugins=ours)
    with pytest.raises(NotImplementedError, match=r"as C source; write a static library, m\.a"):
        compiled.export_library(tmp_path / "m.c")


def test_two_builds_with_the_same_names_share_a_model(ours, tmp_path):
    folder = shutil.copytree(EXTERNS, tmp_path / "externs")
    spec = cxx_spec()
    # The other's lower limit comes from a C file and a prebuilt object.
    text = (folder / "ops.cc").read_text().replace("? -top :", "? T(one() - two()) :")
    (folder / "ops.cc").write_text(f'extern "C" float one(), two();\n{text}')
    (folder / "one.c").write_text("float one(void) { return 1; }")
    (folder / "two.c").write_text("float two(void) { return 2; }")
    subprocess.run([tool("gcc"), "-fPIC", "-c", "two.c"], cwd=folder, check=True)
    spec["Saturate"]["externs"]["infer_output"] |= {"source": "one.c", "lib": "two.o"}
    other = build_plugins(spec, externs_dir=folder)["tensorsmith"]
    graph = ts.Graph()
    x = graph.input("x", (2,))
    graph.output("ours", ours.Saturate(x, top=2))
    graph.output("other", other.Saturate(x, top=2))
    np.testing.assert_array_equal(ts.compile(graph)(np.float32([-3, 3])), [[-2, 2], [-1, 2]])
    del spec["Saturate"]["externs"]["cpu_compute"]["source"]
    with pytest.raises(ts.Error, match=r"(?s)undefined.*saturate_all<float>.*instantiate it"):
        build_plugins(spec, externs_dir=folder)


class Net(torch.nn.Module):
    def __init__(self, manager):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 3)
        self.saturate, self.peaks = manager.Saturate(top=0.5), manager.Peaks()

    def forward(self, x):
        return self.peaks(self.saturate(self.conv(x)))[0] + 1

    def expected(self, x):
        return peaks(self.conv(x).detach().clamp(-0.5, 0.5).numpy())[0] + 1


def test_torch_runs_traces_and_compiles_it(managers):
    model, x = Net(managers["torch"]), torch.from_numpy(normal(2, 3, 8, 8))
    y = torch.from_numpy(normal(3, 3, 8, 11))
    sizes = {"x": {0: torch.export.Dim("n"), 3: torch.export.Dim.AUTO}}
    library = ts.compile(model, example_inputs=(x,), dynamic_shapes=sizes)
    with torch.no_grad():
        traced = torch.compile(model, backend="aot_eager", fullgraph=True)
        for run in model, traced, library:
            assert_close(run(x), model.expected(x))
            assert_close(run(y), model.expected(y))
    op = getattr(torch.ops.tensorsmith_plugins, model.peaks.operator).default
    torch.library.opcheck(op, ([x], model.peaks.attributes))
    with pytest.raises(RuntimeError, match="found a NaN"):
        model(x * torch.nan)
    with pytest.raises(RuntimeError, match=r"does not support \(x: int64\)"):
        model.saturate(x.long())


def test_the_command_compiles_with_a_folder_that_was_moved(managers, install_dir, tmp_path):
    shutil.copytree(install_dir, tmp_path / "moved")
    model, x = Net(managers["torch"]), torch.from_numpy(normal(2, 3, 8, 8))
    onnx.save(onnx_model(MODEL, w=WEIGHT), tmp_path / "first.onnx")
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "second.pt2")
    for name in "first.onnx", "second.pt2":
        command = [sys.executable, "-m", "tensorsmith", "compile", name, "--plugin", "moved"]
        subprocess.run(command, cwd=tmp_path, check=True)
    assert_close(ts.load_module(tmp_path / "first.so")(x), expected_of_model(x.numpy()))
    assert_close(ts.load_module(tmp_path / "second.so")(x), model.expected(x))


def test_tensorflow_runs_and_saves_it(managers, tmp_path):
    import tensorflow as tf

    manager, x = managers["tensorflow"], normal(3, 7)
    np.testing.assert_array_equal(manager.Saturate(x, top=0.5), np.clip(x, -0.5, 0.5))

    holder = tf.Module()
    holder.run = tf.function(
        lambda x: manager.Peaks(manager.Saturate(x, top=0.5)),
        input_signature=[tf.TensorSpec([None, 7])],
    )
    assert holder.run.get_concrete_function().output_shapes[0].as_list() == [None, 3]
    tf.saved_model.save(holder, tmp_path)
    found = tf.saved_model.load(tmp_path).run(x)
    np.testing.assert_array_equal(found, peaks(np.clip(x, -0.5, 0.5)))
    with pytest.raises(tf.errors.OpError, match="found a NaN"):
        holder.run(x * np.nan)
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not support"):
        manager.Saturate(tf.ones(2, tf.int32), top=1)
