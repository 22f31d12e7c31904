"""Our client and TVM's, each with the other's server, tracker and proxy."""

import json
import subprocess
import sys

import pytest
from rpc.farm import HOST, free_devices, wait_until
from rpc.samples import add_one_on, tensorsmith, write_model

import tensorsmith as ts
from tensorsmith import rpc

pytestmark = pytest.mark.slow

CLIENT = """
import sys
import numpy as np
import tvm
from tvm import rpc

library, host, (server, proxy, tracker) = sys.argv[1], sys.argv[2], map(int, sys.argv[3:])
x = np.float32([1, 2, 3])

def failure(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__} {error}"

def use(remote):
    remote.upload(library)
    assert remote.download("kernels.so") == open(library, "rb").read()
    module, device = remote.load_module("kernels.so"), remote.cpu(0)
    assert device.exist and not remote.metal(0).exist
    a, b = tvm.runtime.tensor(x, device), tvm.runtime.empty((3,), "float32", device)
    timings = module.time_evaluator(module.entry_name, device, number=10, repeat=3)(a, b)
    assert len(timings.results) == 3 and 0 < timings.mean < 0.1
    assert b.numpy().tolist() == [2, 3, 4]
    module["scale"](b, 2.0, a)
    a.copyto(b)
    assert b.numpy().tolist() == [4, 6, 8]
    options = dict(min_repeat_ms=1, cooldown_interval_ms=1, cache_flush_bytes=1000, repeat=2)
    assert module.time_evaluator("add_one", device, **options)(a, b).mean > 0
    assert "add_one takes 2 arguments" in failure(lambda: module["add_one"](a))
    assert "absent" in failure(lambda: module["absent"])
    assert '"add_one"' in module["tensorsmith_describe"]()
    large = np.arange(1 << 20, dtype="int32")
    assert (tvm.runtime.tensor(large, device).numpy() == large).all()
    remote.remove("kernels.so")
    return module, a

use(rpc.connect(host, server))
use(rpc.connect(host, proxy, key="phone"))
pool = rpc.connect_tracker(host, tracker)
for key in "pi", "pi", "hidden":
    use(pool.request(key, priority=2, session_timeout=60))
assert "server:pi" in pool.text_summary()

def hang(remote):
    remote.upload(library)
    a = tvm.runtime.tensor(x, remote.cpu(0))
    remote.load_module("kernels.so")["hang"](a, a)

assert "RPCSessionTimeoutError" in failure(lambda: hang(rpc.connect(host, server, "", 1)))
module, a = use(rpc.connect(host, server))
assert "the session crashed" in failure(lambda: module["crash"](a, a))
print("done")
"""


def test_tvms_client_with_our_server_tracker_and_proxy(farm, libraries):
    pytest.importorskip("tvm_ffi")
    server, proxy, tracker = farm.server(), farm.proxy(), farm.tracker()
    servers = [
        server,
        farm.server("--key", "phone", "--proxy", proxy.address),
        farm.server("--key", "pi", "--tracker", tracker.address),
        farm.server("--key", "hidden", "--proxy", farm.proxy(tracker).address),
    ]
    arguments = map(str, [libraries / "kernels.so", HOST, server.port, proxy.port, tracker.port])
    done = subprocess.run(
        [sys.executable, "-c", CLIENT, *arguments], capture_output=True, text=True, timeout=300
    )
    assert done.stdout == "done\n", done.stderr
    wait_until(lambda: all(one.is_clean() for one in servers))


@pytest.mark.parametrize("owner", ["TVM's", "ours"])
def test_both_kinds_of_server_at_either_tracker_and_proxy(farm, libraries, owner):
    if owner == "ours":
        tracker, proxy = farm.tracker(), farm.proxy()
        tracked_proxy = farm.proxy(tracker)
    else:
        tracker, proxy = farm.tvm_tracker(), farm.tvm_proxy()
        tracked_proxy = farm.tvm_proxy(tracker)
    farm.tvm_server("tvm", tracker=tracker)
    farm.tvm_server("tvm", proxy=proxy)
    farm.server("--key", "our", "--tracker", tracker.address)
    farm.server("--key", "our", "--proxy", proxy.address)
    farm.server("--key", "hidden", "--proxy", tracked_proxy.address)
    pool = rpc.connect_tracker(HOST, tracker.port)
    for key in ["tvm", "our", "hidden"] * 2:
        with pool.request(key, timeout=60) as session:
            assert add_one_on(session, libraries) == [2, 3, 4]
    for key in ["tvm", "our"] * 2:
        with rpc.connect(HOST, proxy.port, key=key, timeout=60) as session:
            assert add_one_on(session, libraries) == [2, 3, 4]
    wait_until(lambda: all(free_devices(tracker, key) == 1 for key in ("tvm", "our", "hidden")))
    rows = [
        line.split() for line in tensorsmith("rpc", "status", "--port", tracker.port).splitlines()
    ]
    assert ["tvm", "1", "1", "0"] in [row[:4] for row in rows]


def test_what_tvms_server_cannot_tell_is_asked_for(farm, libraries, tmp_path):
    server = farm.tvm_server()
    with rpc.connect(server.address, session_timeout=60) as session:
        session.upload(libraries / "kernels.so")
        with pytest.raises(ts.Error, match=r"\?target=TRIPLE"):
            _ = session.target
        with pytest.raises(ts.Error, match="TENSORSMITH_THREADS"):
            session.load_module("kernels.so", threads=1)
        with pytest.raises(ts.Error, match="OpenCL tensors are its own"):
            ts.empty(3, "float32", session.opencl())
    address = f"{server.address}?target={ts.Target().triple}&cpu={ts.Target().processor.name}"
    options = ["--remote", address, "--seconds", 0, "--json"]
    report = json.loads(tensorsmith("profile", write_model(tmp_path), *options))
    assert report["threads"] == 0 and report["kernels"][0]["seconds"] > 0
    with rpc.connect(server.address, session_timeout=1) as session, pytest.raises(TimeoutError):
        session.upload(libraries / "kernels.so")
        session.load_module("kernels.so")["hang"]([1])
