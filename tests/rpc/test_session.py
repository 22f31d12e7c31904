"""A remote module is used as a local one, on our server and as far as it can be on TVM's."""

import ast
import gc
import threading

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from rpc.farm import HOST, wait_until
from rpc.samples import X

import tensorsmith as ts
from tensorsmith import rpc
from tensorsmith.rpc.bundle import sources


@pytest.fixture(scope="module")
def ours(lasting_farm):
    return lasting_farm.one_file_server()


@pytest.fixture(scope="module", params=["ours", pytest.param("TVM's", marks=pytest.mark.slow)])
def server(request, lasting_farm):
    return request.getfixturevalue("ours") if request.param == "ours" else lasting_farm.tvm_server()


@pytest.fixture
def session(server):
    with rpc.connect(HOST, server.port, timeout=60) as session:
        yield session


@pytest.fixture
def load(session, libraries):
    def load(name):
        session.upload(libraries / name)
        return session.load_module(name)

    return load


def test_a_kernel_is_uploaded_called_and_timed(session, load):
    module, device = load("kernels.so"), session.cpu()
    a, b = ts.tensor(X, device), ts.empty(3, "float32", device)
    timings = module.time_evaluator(module.entry_name, device, number=10, repeat=3)(a, b)
    assert len(timings.results) == 3 and 0 < timings.min < 0.1
    assert_array_equal(b.numpy(), X + 1)
    assert module["add_one"](b, a) is None
    assert_array_equal(a.numpy(), X + 2)
    assert module.time_evaluator("scale", min_repeat_ms=0.5)(X, 2).mean > 0


def test_arguments_are_taken_as_by_a_local_module(session, load, libraries):
    module, out = load("kernels.so"), np.zeros(6, "float32")
    local = ts.load_module(libraries / "kernels.so")
    assert list(map(repr, module.functions.values())) == list(map(repr, local.functions.values()))
    module(X[::-1], out[::2])
    assert_array_equal(out, [4, 0, 3, 0, 2, 0])
    assert_array_equal(module["scale"]([1, 2], np.float32(3)), [3, 6])
    assert_array_equal(module(ts.tensor(X, session.cpu())), X + 1)
    assert_array_equal(module(X.astype(">f4")), X + 1)
    assert module(X[:0]).shape == (0,)
    module["count"](X, counted := ts.empty(2))
    assert_array_equal(counted.numpy(), [0, 1])


@pytest.mark.parametrize("x", [[0, 5, 0, 7], [0, 0], [4], []])
def test_run_gives_outputs_whose_sizes_depend_on_data(load, libraries, x):
    inputs = {"x": np.float32(x)}
    results, expected = (
        load("model.so").run(inputs),
        ts.load_module(libraries / "model.so").run(inputs),
    )
    assert list(results) == list(expected)
    for name, array in expected.items():
        assert_array_equal(results[name], array, strict=True)


def test_weights_that_are_apart_and_the_library_itself_travel(load, libraries, tmp_path):
    module = load("apart.so")
    module.load_params(libraries / "apart.params")
    assert_array_equal(module.run({"x": X})["twice"], [*X, *3 * X])
    module.export_library(tmp_path / "copy.so")
    assert (tmp_path / "copy.so").read_bytes() == (libraries / "apart.so").read_bytes()


def test_bad_calls_are_named_and_the_session_goes_on(load):
    module, frozen = load("kernels.so"), np.broadcast_to(X, 3)
    for call, message in [
        (lambda: module(X.astype("float64")), "input 'a' has dtype float64, expected float32"),
        (lambda: module(X, X[:2].copy()), r"output 'b' has shape \(2,\), expected \(3,\)"),
        (lambda: module(X, frozen), "output 'b' is read-only"),
        (lambda: module(X, X, X), "got 3 arguments"),
        (lambda: module["count"](X), "do not determine the sizes"),
        (lambda: module["scale"](X, "two"), "must be a scalar"),
        (lambda: module["absent"], "there is no function 'absent'"),
        (lambda: module.run({"z": X}), "there is no input 'z'"),
        (lambda: module.time_evaluator("add_one", ts.cpu()), "not a device of this module's"),
        (lambda: ts.GraphExecutor("{}", module, 1), "needs a local module"),
    ]:
        with pytest.raises(ts.Error, match=message):
            call()
    assert_array_equal(module(X), X + 1)


def test_tensors_of_every_kind_come_back_as_they_went(session):
    device = session.cpu()
    assert device.exist
    for array in [
        np.arange(1 << 20, dtype="int64").reshape(1024, 1024).T,
        np.array([True, False]),
        np.array(2.5, "float16"),
        np.array([1.5, -2], ml_dtypes.bfloat16),
        np.empty((0, 3), "uint8"),
    ]:
        remote = ts.tensor(array, device)
        assert (remote.shape, remote.dtype, remote.device) == (array.shape, array.dtype, device)
        assert_array_equal(np.asarray(remote), array, strict=True)
    with pytest.raises(ts.Error, match="cannot copy shape"):
        remote.copyfrom(X)


def test_files_go_up_and_come_down(session):
    for size in 0, 3, 3 << 20:
        data = np.random.default_rng(size).bytes(size)
        session.upload(data, "data.bin")
        assert session.download("data.bin") == data
    session.remove("data.bin")
    with pytest.raises(ts.Error, match=r"data\.bin"):
        session.download("data.bin")


def test_threads_share_a_session(load):
    module, results = load("kernels.so"), {}

    def work(number):
        results[number] = [module(X + number)[0] for _ in range(20)]

    threads = [threading.Thread(target=work, args=[number]) for number in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert results == {number: [2 + number] * 20 for number in range(3)}


def test_our_server_keeps_the_types_of_errors_and_tells_of_itself(ours, libraries):
    with rpc.connect(ours.address) as session, rpc.connect(ours.address) as other:
        assert session.target == ts.Target()
        session.upload(libraries / "kernels.so")
        module = session.load_module("kernels.so", threads=3)
        assert module.threads == 3
        with pytest.raises(TypeError, match=r"^input 'a' has dtype int64"):
            module(np.int64([1]))
        with pytest.raises(FileNotFoundError, match=r"kernels\.so"):
            other.load_module("kernels.so")
        with pytest.raises(ValueError, match="belongs to another session"):
            module(ts.tensor(X, other.cpu()))
        with pytest.raises(ts.Error, match="copies it here"):
            ts.load_module(libraries / "kernels.so")(X, ts.tensor(X, other.cpu()))
        with pytest.raises(MemoryError):
            ts.empty(1 << 50, "uint8", session.cpu())
        session.upload((libraries / "kernels.so").read_bytes()[:5000], "kernels.so")
        with pytest.raises(OSError, match="is cut short"):
            session.load_module("kernels.so")
        assert_array_equal(module(X), X + 1)
    assert ours.is_clean()
    with pytest.raises(ConnectionError, match="it was closed"):
        module(X)


def test_a_session_ends_with_its_last_reference(ours, libraries):
    gc.disable()
    try:
        session = rpc.connect(ours.address)
        session.upload(libraries / "kernels.so")
        function = session.load_module("kernels.so")["add_one"]
        del session
        assert_array_equal(function(X), X + 1)
        del function
        wait_until(ours.is_clean)
    finally:
        gc.enable()


def test_bad_addresses_are_named(ours, monkeypatch):
    monkeypatch.setenv("TENSORSMITH_SSH", "false")
    for arguments, message in [
        ([f"ftp://{ours.address}"], "cannot read the address"),
        (["ssh://-oProxyCommand=x"], "cannot read the address"),
        (["ssh://me:secret@board"], r"'ssh://me:\.\.\.@board'"),
        (["ssh://board?colour=red"], "no option 'colour'"),
        ([f"{HOST}:port"], "cannot read the address"),
        ([f"tracker://{ours.address}"], "names no device"),
        ([f"tracker://{ours.address}/pi"], "may be no tracker"),
        ([HOST, ours.port + 65536], "there is no host"),
        ([HOST, str(ours.port)], "a host's name and a port"),
        ([HOST, ours.port, "two words"], "a key is one word"),
        ([HOST, ours.port, "other"], "has nothing for the key 'other'"),
        ([HOST, ours.port, "", -1], "session_timeout must be"),
    ]:
        with pytest.raises(ts.Error, match=message):
            rpc.connect(*arguments)


def test_the_one_file_has_nothing_that_python_3_10_lacks():
    for source in sources().values():
        for node in ast.parse(source, feature_version=(3, 10)).body:
            if isinstance(node, ast.ImportFrom):
                assert not {alias.name for alias in node.names} & {"Self", "StrEnum", "Never"}
