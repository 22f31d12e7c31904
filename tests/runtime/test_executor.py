"""Weights apart from the code, and the graph executor."""

import gc
import json
import threading

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_array_equal
from runtime import samples
from runtime.samples import IMAGE, small_network
from support import normal

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.runtime import registry

create = ts.get_global_func("tvm.graph_runtime.create")


@pytest.fixture(scope="module")
def kernels(three_files):
    return ts.load_module(three_files / "graph.so")


@pytest.fixture
def executor(three_files, kernels):
    return create((three_files / "graph.json").read_text(), kernels, 1, 0)


@pytest.fixture
def ready(three_files, executor):
    executor.load_params(three_files / "graph.params")
    executor.set_input("data", IMAGE)
    return executor


def assert_runs_as(executor, network):
    executor.run()
    for position, (name, expected) in enumerate(network.run({"data": IMAGE}).items()):
        assert_array_equal(executor.get_output(position), expected)
        assert_array_equal(executor.get_output(name), expected)


def test_three_files_give_the_models_results(three_files, executor, network):
    executor["load_params"](bytearray((three_files / "graph.params").read_bytes()))
    executor["set_input"]("data", ts.tensor(IMAGE))
    assert_runs_as(executor, network)
    assert executor["get_num_outputs"]() == 2
    assert executor.get_num_inputs() == 3
    assert executor.get_input_info() == {
        "shape": {"data": (1, 3, 8, 8)},
        "dtype": {"data": "float32"},
    }
    assert executor.get_output_info()["shape"] == {p.name: p.shape for p in network["main"].outputs}
    kept, strided = executor.get_output(0), np.zeros((1, 10), "float32")[:, ::2]
    executor.get_output(0, strided)
    executor.set_input(0, IMAGE[..., ::-1])
    executor.run()
    assert_array_equal(executor.get_input("data"), IMAGE[..., ::-1])
    assert_array_equal(kept, strided)


def test_each_func_name_is_a_kernel(three_files, kernels, network):
    """Follows the JSON as TVM documents it, without our executor."""
    graph = json.loads((three_files / "graph.json").read_text())
    known = {"data": IMAGE, **ts.load_param_dict(three_files / "graph.params")}
    shapes, values = graph["attrs"]["shape"][1], []
    for node, row in zip(graph["nodes"], graph["node_row_ptr"], strict=False):
        inputs = [values[graph["node_row_ptr"][at] + output] for at, output, _ in node["inputs"]]
        if node["op"] == "null":
            values.append(np.asarray(known[node["name"]]))
        elif node["attrs"]["func_name"] == "__nop":
            values.append(inputs[0].reshape(shapes[row]))
        else:
            outputs = kernels[node["attrs"]["func_name"]](*inputs)
            values += outputs if isinstance(outputs, tuple) else [outputs]
    head = graph["node_row_ptr"][graph["heads"][0][0]]
    assert_array_equal(values[head], network(IMAGE)[0])


def test_a_graph_written_by_hand():
    n = te.var("n")
    x = te.placeholder((n,), name="x")
    y = te.compute((n,), lambda i: x[i] * 2, name="y")
    module = ts.build(te.create_schedule(y.op), [x, y], name="double")
    attrs = {"func_name": "double", "flatten_data": "1", "num_inputs": "1", "num_outputs": "1"}
    graph = {
        "nodes": [
            {"op": "null", "name": "é", "inputs": []},
            {"op": "tvm_op", "name": "once", "attr": attrs, "inputs": [[0, 0]]},
            {"op": "tvm_op", "name": "twice", "attrs": attrs, "inputs": [[1, 0, 1]]},
        ],
        "arg_nodes": [0],
        "heads": [[2, 0, 0]],
        "node_row_ptr": [0, 1, 2, 3],
        "attrs": {
            "dltype": ["list_str", ["float32"] * 3],
            "device_index": ["list_int", [1] * 3],
            "shape": ["list_shape", [[2, 3]] * 3],
            "storage_id": ["list_int", [0, 1, 2]],
        },
        "metadata": {"anything": [1.5e-3, True, None]},
    }
    executor = create(json.dumps(graph, indent=2), module, 1, 0)
    executor.load_params(ts.save_param_dict({"é": normal(2, 3)}))
    executor.run()
    assert_array_equal(executor.get_output("twice"), normal(2, 3) * 4)


def one_call(function, inputs, outputs):
    """The JSON of a graph that calls `function` on float32 tensors of these shapes."""
    nodes = [{"op": "null", "name": f"x{at}", "inputs": []} for at in range(len(inputs))]
    count, shapes = len(nodes), [*inputs, *outputs]
    call = {"op": "tvm_op", "name": "call", "attrs": {"func_name": function}}
    attrs = {
        "dltype": ["list_str", ["float32"] * len(shapes)],
        "shape": ["list_shape", shapes],
        "storage_id": ["list_int", [*range(len(shapes))]],
    }
    graph = {
        "nodes": [*nodes, call | {"inputs": [[at, 0] for at in range(count)]}],
        "arg_nodes": [*range(count)],
        "heads": [[count, 0]],
        "node_row_ptr": [*range(count + 1), len(shapes)],
        "attrs": attrs,
    }
    return json.dumps(graph)


def test_a_library_that_was_asked_to_hold_the_executor(tmp_path, network, monkeypatch):
    network.export_library(tmp_path / "m.so", executor=True)
    monkeypatch.delattr("tensorsmith.runtime.executor._lender")
    text = one_call("main", [IMAGE.shape], [(1, 5), (1, 36)])
    executor = create(text, ts.load_module(tmp_path / "m.so"), 1, 0)
    executor.set_input(0, IMAGE)
    executor.run()
    assert_array_equal(executor.get_output(0), network(IMAGE)[0])


def test_a_library_without_the_executor_is_lent_one(three_files, network, monkeypatch):
    text = one_call("main", [IMAGE.shape], [(1, 5), (1, 36)])
    executor = create(text, ts.load_module(three_files / "model.so"), 1, 0)
    gc.collect()
    executor.set_input(0, IMAGE)
    executor.run()
    assert_array_equal(executor.get_output(0), network(IMAGE)[0])
    with pytest.raises(KeyError, match="node 'call': there is no function 'absent'"):
        create(text.replace("main", "absent"), network, 1, 0)

    monkeypatch.setitem(registry._functions, "sample.scale", lambda *_: 1 / 0)
    executor = create(one_call("through_host", [(2,)], [(2,)]), samples.kernels(), 1, 0)
    executor.set_input(0, normal(2))
    with pytest.raises(ZeroDivisionError):
        executor.run()


@pytest.mark.parametrize("suffix", [".so", pytest.param(".a", marks=pytest.mark.slow), ".c"])
def test_a_library_holds_only_the_readers_that_it_needs(tmp_path, network, suffix):
    def readers(name, **files):
        network.export_library(path := tmp_path / f"{name}{suffix}", **files)
        return [words in path.read_bytes() for words in (b"impossible rank", b"node_row_ptr")]

    params, graph = tmp_path / "m.params", tmp_path / "m.json"
    assert readers("whole") == [False, False]
    assert readers("apart", params=params) == [True, False]
    assert readers("graph", params=params, graph=graph) == [True, True]
    assert readers("asked", executor=True) == [True, True]


@pytest.mark.parametrize(
    ("attempt", "kind", "message"),
    [
        (lambda e: e.get_output(0, ts.empty((1, 9))), ValueError, r"\(1, 9\), expected \(1, 5\)"),
        (lambda e: e.get_output(2), IndexError, "expected a position below 2"),
        (lambda e: e.get_output(0.5), TypeError, "the name or the position"),
        (lambda e: e.set_input("image", IMAGE), KeyError, "the inputs are data$"),
        (lambda e: e.set_input("data", IMAGE[0]), ValueError, r"expected \(1, 3, 8, 8\)"),
        (lambda e: e.set_input("data", IMAGE.astype("int8")), TypeError, "expected float32"),
        (lambda e: e["launch"], KeyError, "the functions are load_params, set_input, run"),
        (lambda e: e.load_params(b"x" * 99), ValueError, "not a .params file"),
        (lambda e: e.load_params(ts.save_param_dict({})), ValueError, "layout none, expected"),
    ],
)
def test_mistakes_leave_the_executor_usable(ready, network, attempt, kind, message):
    ready.run()
    with pytest.raises(kind, match=message):
        attempt(ready)
    assert_runs_as(ready, network)


def test_steps_out_of_order(three_files, executor):
    with pytest.raises(RuntimeError, match="'logits' has no value yet; call run first"):
        executor.get_output(0)
    executor.set_input("data", IMAGE)
    with pytest.raises(RuntimeError, match="call set_input or load_params first"):
        executor.run()


def test_bad_params_change_nothing(three_files, ready, network):
    data = (three_files / "graph.params").read_bytes()
    zeros = {name: np.zeros(t.shape, t.dtype) for name, t in ts.load_param_dict(data).items()}
    zeros["tensorsmith.layout"] = ts.load_param_dict(data)["tensorsmith.layout"]
    for change, message in [({"p1": normal(2)}, "'p1' has shape"), ({"q": normal(2)}, "no input")]:
        with pytest.raises(ts.Error, match=message):
            ready.load_params(ts.save_param_dict(zeros | change))
    for length in range(len(data)):
        with pytest.raises(ValueError, match="cut short"):
            ready.load_params(data[:length])
    assert_runs_as(ready, network)


def test_bad_graphs(three_files, kernels, network):
    text = (three_files / "graph.json").read_text()
    function = next(iter(kernels.functions))
    edits = [
        (f'"func_name": "{function}"', '"func_name": "absent"', "there is no function 'absent'"),
        ("[1, 3, 8, 8]", "[1, 3, 8, 9]", r"node '\w+': .* has shape \(1, 3, 8, 9\), expected"),
        ("[1, 3, 8, 8]", f"[{2**40}, {2**40}]", "too large"),
        ("[1, 3, 8, 8]", f"[{2**58}]", "cannot allocate"),
        ('"float32"', '"float7"', "'float7' is not a dtype"),
        ('"version": 1', '"version": 2', "the version is 2, expected 1 at most"),
        ('"heads": [[', '"heads": [[9', "a reference should be"),
        ('"arg_nodes": [0, ', '"arg_nodes": [', "should list 'data'"),
        ('"nodes"', '"knots"', "the list 'nodes' is missing"),
        ('"nodes": ', '"nodes": ' + "[" * 10_000, "less nesting"),
    ]
    for old, new, message in edits:
        with pytest.raises(ts.Error, match=message):
            create(text.replace(old, new, 1), kernels, 1, 0)
    for length in range(len(text)):
        with pytest.raises(ValueError, match="the graph JSON is"):
            create(text[:length], kernels, 1, 0)
    with pytest.raises(ValueError, match="export the graph with this library"):
        create(text, network, 1, 0)
    with pytest.raises(ValueError, match="device type is 2, expected 1"):
        create(text, kernels, 2, 0)


def test_weights_apart_from_the_code(tmp_path, three_files, network):
    first, second = (ts.compile(small_network(batch="n", seed=seed)) for seed in (0, 1))
    first.export_library(tmp_path / "first.so", params=tmp_path / "first.params")
    second.export_library(tmp_path / "second.so", params=tmp_path / "second.params")
    module, images = ts.load_module(tmp_path / "first.so"), normal(3, 3, 8, 8)
    with pytest.raises(RuntimeError, match=r"load its \.params file first"):
        module(images)
    module.load_params(tmp_path / "first.params")
    with pytest.raises(ValueError, match=r"has layout \w+, expected \w+; export it"):
        module.load_params(three_files / "graph.params")
    with pytest.raises(ValueError, match="it holds its weights"):
        network.load_params(tmp_path / "first.params")
    assert_array_equal(module(images)[0], first(images)[0])

    # A call sees the old weights or the new ones, never a mixture.
    answers, results = [model(images)[0].tobytes() for model in (first, second)], set()
    caller = threading.Thread(
        target=lambda: results.update(module(images)[0].tobytes() for _ in range(500))
    )
    caller.start()
    for name in ["first", "second"] * 100:
        module.load_params(tmp_path / f"{name}.params")
    caller.join()
    assert results <= set(answers)
    assert module(images)[0].tobytes() == answers[1]

    files = {"params": tmp_path / "open.params", "graph": tmp_path / "open.json"}
    with pytest.raises(NotImplementedError, match="a size of 'data' is open"):
        first.export_library(tmp_path / "open.so", **files)
    assert not list(tmp_path.glob("*open*"))


def test_a_failed_export_replaces_no_file(tmp_path, network):
    (tmp_path / "m.params").write_bytes(b"old")
    with pytest.raises(FileNotFoundError):
        network.export_library(tmp_path / "absent" / "m.so", params=tmp_path / "m.params")
    with pytest.raises(ValueError, match="their own file"):
        network.export_library(tmp_path / "m.params", params=tmp_path / "m.params")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_an_input_with_a_default(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        shift (float[2] x, float[2] bias) => (float[2] y) <float[2] bias = {10, 20}> {
            y = Add(x, bias)
        }
    """)
    module, x, y = ts.compile(model), np.float32([1, 2]), np.empty(2, "float32")
    assert [parameter.optional for parameter in module["main"].inputs] == [False, True]
    module(x, None, y)
    assert_array_equal([y, module(x), module([1, 2]), module.run({"x": x})["y"]], [[11, 22]] * 4)
    assert_array_equal(module(x, x), [2, 4])

    module.export_library(
        tmp_path / "m.so", params=tmp_path / "m.params", graph=tmp_path / "m.json"
    )
    executor = create((tmp_path / "m.json").read_text(), ts.load_module(tmp_path / "m.so"), 1, 0)
    executor.load_params(tmp_path / "m.params")
    executor.set_input("x", x)
    executor.run()
    assert_array_equal(executor.get_output("y"), [11, 22])
