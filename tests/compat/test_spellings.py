"""Where TVM's meaning differs from the native one, and must be translated."""

import os

import numpy as np
import onnx
import pytest
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import te


@pytest.mark.parametrize(
    ("given", "host", "native"),
    [
        ("llvm", "llvm", ts.Target()),
        ("llvm -mcpu=core-avx2 -libs=cblas", None, ts.Target(cpu="x86-64-v3")),
        ("llvm -mtriple=x86_64-macos -mcpu=generic", None, ts.Target("x86_64-macos", cpu="x86-64")),
        ("llvm -target=aarch64-linux-gnu -mattr=+neon", None, ts.Target("aarch64-linux-gnu")),
        ({"kind": "llvm", "mtriple": "arm64-apple-darwin"}, None, ts.Target("aarch64-macos")),
        (
            "cuda -arch=sm_86",
            "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a78",
            ts.Target("cuda", host="aarch64-linux-gnu", arch="sm_86"),
        ),
    ],
)
def test_targets(tvm, given, host, native):
    with tvm.target.Target(given, host=host):
        assert tvm.target.Target.current().native == native
    assert tvm.target.Target.current() is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("vulkan", "cannot compile for 'vulkan'"),
        ("llvm -mattr=+sse4.2,-avx2", "removes a feature"),
        ("llvm -system-lib", "no counterpart of the option -system-lib"),
        ("llvm -mcpu=pentium", "unknown x86_64 processor"),
        ({"mtriple": "arm64-apple-darwin"}, "a dict with a 'kind'"),
    ],
)
def test_a_target_is_never_changed_silently(tvm, given, message):
    with pytest.raises(ts.Error, match=message):
        tvm.target.Target(given)


def row_sums(tvm):
    x, k = te.placeholder((30, 5), name="x"), te.reduce_axis((0, 5))
    squares = te.compute(x.shape, lambda i, j: x[i, j] * x[i, j], name="squares")
    sums = te.compute((30,), lambda i: te.sum(squares[i, k], axis=k), name="sums")
    return tvm.s_tir.Schedule(tvm.te.create_prim_func([x, sums]))


def test_a_tensor_ir_schedule(tvm):
    schedule = row_sums(tvm)
    plain = schedule.mod
    rows, terms = schedule.get_loops(schedule.get_sblock("sums"))
    loops = schedule.split(rows, [2, None, 2, 4])
    assert [loop.axis.extent for loop in loops] == [2, 2, 2, 4]
    schedule.reorder(terms, loops[3])
    schedule.vectorize(loops[3])
    schedule.parallel(loops[0])
    schedule.unroll(schedule.split(schedule.fuse(*schedule.get_loops("squares")), [50, 3])[1])

    built, x, sums = tvm.compile(schedule.mod, "llvm"), normal(30, 5), tvm.nd.empty((30,))
    built["main"](tvm.nd.array(x), sums)
    assert_close(sums.numpy(), (x * x).sum(1))
    assert "parallel" in built.get_source("loops")
    assert "parallel" not in tvm.build(plain, target="llvm").get_source("loops")


def test_faulty_steps(tvm):
    schedule = row_sums(tvm)
    rows, terms = schedule.get_loops("sums")
    with pytest.raises(KeyError, match="its blocks are squares, sums"):
        schedule.get_sblock("x")
    with pytest.raises(ts.Error, match="do not cover 30 steps"):
        schedule.split(rows, [4, 4])
    with pytest.raises(ts.Error, match="loops of one block"):
        schedule.reorder(rows, schedule.get_loops("squares")[0])
    schedule.split(terms, [None, 2])
    with pytest.raises(ts.Error, match="cannot unroll k: it has been split"):
        schedule.unroll(terms)
    with pytest.raises(ts.Error, match=r"te\.create_schedule have the other primitives"):
        schedule.compute_at(schedule.get_sblock("squares"), rows)


def test_a_global_function_gets_tvms_arrays(tvm):
    @tvm.register_func("compat.test.negate", override=True)
    def negate(x, y):
        tvm.nd.array(-x.asnumpy()).copyto(y)

    x = te.placeholder((3,), name="x")
    y = te.extern(x.shape, [x], lambda i, o: te.call_packed("compat.test.negate", i[0], o[0]))
    built = tvm.build(te.create_schedule(y.op), [x, y])
    for function in (built, tvm.get_global_func("compat.test.negate")):
        result = tvm.nd.empty((3,))
        function(tvm.nd.array(np.float32([1, 2, 3])), result)
        assert result.asnumpy().tolist() == [-1, -2, -3]


def test_onnx_with_a_bound_input(tvm):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[n] x, float[1] w) => (float[n] y)'
        "{ y = Mul(x, w) }"
    )
    mod, params = tvm.relay.frontend.from_onnx(model, {"x": (2,)})
    built = tvm.relay.build(mod, "llvm", params={**params, "w": tvm.nd.array(np.float32([3]))})
    executor = tvm.contrib.graph_executor.GraphModule(built["default"](tvm.cpu()))
    with pytest.raises(ts.Error, match=r"call run\(\) first"):
        executor.get_output(0)
    with pytest.raises(KeyError, match="no input 'w'; the inputs are x"):
        executor.set_input("w", [1])
    executor.set_input(0, x := np.float32([1, 2]))
    x[:] = 0  # TVM copies an input when it is set.
    executor.run()
    assert executor.get_output(0).numpy().tolist() == [3, 6]


def test_onnx_s_weights_can_be_changed_unless_they_are_frozen(tvm):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y)'
        "<float[1] w = {3}> { y = Mul(x, w) }"
    )
    from_onnx, x = tvm.relay.frontend.from_onnx, np.float32([1, 2])
    frozen, _ = from_onnx(model, dtype={"x": "float32"})
    thawed, params = from_onnx(model, freeze_params=False)
    model.graph.node[0].op_type = "Add"
    negated = {name: -weight.numpy() for name, weight in params.items()}
    assert tvm.relay.build(thawed, "llvm", params=negated)(x).tolist() == [-3, -6]
    assert tvm.relay.build(frozen, "llvm")(x).tolist() == [3, 6]
    with pytest.raises(ts.Error, match="input 'x' is float32, and not float16"):
        tvm.relay.build(from_onnx(model, dtype={"x": "float16"})[0], "llvm")


def test_a_pass_of_the_script_s_is_not_dropped(tvm):
    with pytest.raises(ts.Error, match="passes of your own"):
        tvm.transform.PassContext(config={"tir.add_lower_pass": [(1, lambda function: function)]})


def test_relax(tvm):
    relax, builder = tvm.relax, tvm.relax.BlockBuilder()
    x, w = (relax.Var(name, tvm.script.relax.Tensor((2, 2), "float32")) for name in "xw")
    with builder.function("main", [x, w]):
        y = builder.emit(relax.op.add(relax.op.matmul(x, w), relax.const([1.0, 1.0])))
        builder.emit_func_output([relax.op.nn.relu(y), relax.op.reshape(y, [0, -1, 1])])
    a, b, module = normal(2, 2), normal(2, 2, seed=1), builder.get()
    bound = relax.transform.BindParams("main", {w: (given := b.copy())})(module)
    given[:] = 0  # TVM copies a parameter when it is bound.
    first, second = relax.VirtualMachine(tvm.compile(bound), tvm.cpu())["main"](tvm.nd.array(a))
    assert_close(first.numpy(), np.maximum(a @ b + 1, 0))
    assert_close(second.numpy(), (a @ b + 1)[..., None])
    with pytest.raises(ts.Error, match=r"cannot bind float32\[3\] to 'w'"):
        relax.build(module, params={"w": normal(3)})
    with pytest.raises(KeyError, match="no parameter 'v' to bind"):
        relax.build(module, params={"v": b})
    with pytest.raises(ts.Error, match="'NHWC' is not supported"):
        relax.op.nn.conv2d(x, w, data_layout="NHWC")


def test_what_cannot_be_saved_or_linked(tvm, tmp_path):
    built = tvm.build(row_sums(tvm).mod)
    with pytest.raises(ts.Error, match="cannot be saved as 'll'"):
        built.save(tmp_path / "a.ll")
    with pytest.raises(ts.Error, match="the SDK 'watchos'"):
        built.export_library(
            tmp_path / "a", tvm.support.xcode.create_dylib, arch="arm64", sdk="watchos"
        )
    with pytest.raises(ts.Error, match="cannot run absent-linker"):
        built.export_library(tmp_path / "a.so", cc="absent-linker")
    with pytest.raises(FileNotFoundError, match=r"absent\.o"):
        tvm.contrib.cc.create_shared(tmp_path / "a.so", tmp_path / "absent.o")
    assert not any(tmp_path.iterdir())
    built.save(tmp_path / "a.o")
    with pytest.raises(ts.Error, match="would replace"):
        tvm.contrib.cc.create_shared(tmp_path / "a.o", [tmp_path / "a.o"])


def test_a_library_that_is_linked_from_an_object_has_its_checksums(tvm, tmp_path):
    tvm.build(row_sums(tvm).mod).save(tmp_path / "a.o")
    tvm.contrib.cc.create_shared(path := tmp_path / "a.so", tmp_path / "a.o")
    assert tvm.runtime.load_module(path)(np.ones((30, 5), "float32")).tolist() == [5] * 30
    (tmp_path / "broken.so").write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(ts.Error, match="damaged"):
        tvm.runtime.load_module(tmp_path / "broken.so")


def test_folders(tvm, tmp_path, monkeypatch):
    with tvm.support.utils.tempdir() as folder:
        open(folder.relpath("a"), "w").close()
        assert folder.listdir() == ["a"]
    assert not os.path.exists(folder)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ts.Error, match="holds the current folder"):
        tvm.contrib.msc.core.utils.msc_dir(".").destory()


def test_the_manager_reports_a_failure_and_does_not_raise_it(tvm, tmp_path):
    relax, builder = tvm.relax, tvm.relax.BlockBuilder()
    x = relax.Var("x", relax.TensorStructInfo((2,), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.nn.relu(x))
    config = {"model_type": "tvm", "verbose": "critical", "use_cache": False}
    manager = tvm.contrib.msc.pipeline.MSCManager
    working = manager(
        builder.get(), config | {"compile": {"run_type": "tvm"}, "workspace": tmp_path}
    )
    (tmp_path / "notes.txt").write_text("the user's")
    assert working.run_pipe()["success"] and (tmp_path / "model.so").exists()
    working.destory()
    assert os.listdir(tmp_path) == ["notes.txt"]
    assert working.get_runtime().model_info["nodes"] == {"total": 2, "input": 1, "nn.relu": 1}
    failing = manager(builder.get(), config | {"dataset": {"prepare": {"loader": lambda: 1 / 0}}})
    report = failing.run_pipe()
    assert not report["success"]
    assert "division by zero" in report["err_msg"]
    with pytest.raises(ts.Error, match="there is no runtime"):
        failing.get_runtime()
    with pytest.raises(ts.Error, match="tools are not offered"):
        manager(builder.get(), config | {"tools": [{"tool_type": "pruner"}]})
