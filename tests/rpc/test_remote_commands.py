"""`tensorsmith rpc` and `--remote`, run as a user runs them."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from rpc.farm import HOST, free_devices, wait_until
from rpc.samples import WEIGHT, X, tensorsmith, write_model
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith.compiler.driver.tuning_log import REMOTE, Gain, Origin, append, read_tuning
from tensorsmith.tuning import tune

RPC = [sys.executable, "-m", "tensorsmith", "rpc"]


@pytest.mark.slow
def test_a_farm_made_with_the_commands(farm, libraries, tmp_path):
    tracker = farm.start(*RPC, "tracker", "--port", 0)
    proxy = farm.start(*RPC, "proxy", "--port", 0, "--tracker", tracker.address)
    server = farm.start(*RPC, "server", "--port", 0, "--key", "pi", "--tracker", tracker.address)
    tensorsmith("rpc", "server", "-o", file := tmp_path / "one.py")
    farm.start(sys.executable, "-I", "-S", file, "--key", "phone", "--proxy", proxy.address)
    wait_until(lambda: free_devices(tracker, "pi") and free_devices(tracker, "phone"))
    lines = tensorsmith("rpc", "status", "--tracker", tracker.address).splitlines()
    assert [line.split() for line in lines[1:]] == [
        ["phone", "1", "1", "0", proxy.address],
        ["pi", "1", "1", "0", server.address],
    ]

    np.save(tmp_path / "x.npy", X)
    files = ["--params", libraries / "apart.params", "-i", tmp_path / "x.npy"]
    here = tensorsmith("run", libraries / "apart.so", *files)
    for key in "pi", "phone":
        remote = f"tracker://{tracker.address}/{key}"
        assert tensorsmith("run", libraries / "apart.so", *files, "--remote", remote) == here
    options = ["--remote", remote, "--threads", 1, "--seconds", 0, "--json"]
    report = json.loads(tensorsmith("profile", write_model(tmp_path), *options))
    assert report["threads"] == 1 and report["machine"].startswith(REMOTE)
    assert [kernel["operations"] for kernel in report["kernels"]] == [2 * 24 * 32 * 48]

    for service in server, proxy, tracker:
        service.process.terminate()
        assert service.process.wait(30) == 128 + signal.SIGTERM
        assert "Traceback" not in service.log.read_text()


@pytest.mark.slow
def test_bad_options_are_named(libraries, deaf_port):
    nowhere = f"{HOST}:{deaf_port}"
    for arguments, message in [
        (["rpc", "server", "--port", 0, "--allow", "everyone"], "cannot read --allow"),
        (["rpc", "server", "--port", 0, "--tracker", nowhere], "give --key"),
        (["rpc", "server", "--key", "k", "--proxy", nowhere, "--port", 0], "opens no port"),
        (["rpc", "status", "--tracker", nowhere], "cannot reach the tracker"),
        (["run", libraries / "model.so", "--remote", nowhere], "cannot reach the server"),
        (["run", libraries / "apart.params", "--remote", nowhere], "not a tensorsmith library"),
    ]:
        assert message in tensorsmith(*arguments, status=1)


def test_a_log_from_a_remote_device_serves_any_build_for_its_target(tmp_path):
    target, gain = ts.Target(), Gain({"kernel": {"tile rows": 3}}, 2, 1)
    append(log := tmp_path / "log", Origin.of(target, f"{REMOTE}board"), gain)
    assert read_tuning(log, target) == gain.tuning
    assert read_tuning(log, ts.Target("wasm32-wasi")) == {}


@pytest.mark.slow
def test_tuning_stops_when_its_only_device_is_gone_and_blames_no_candidate(farm, tmp_path):
    server, log = farm.server(), tmp_path / "log"

    def kill(stage, *_):
        if stage == "searching schedules":
            server.kill()

    with pytest.raises(ConnectionError, match="cannot reach the server"):
        tune(write_model(tmp_path), log, budget="1h", remote=server.address, progress=kill)
    assert '"error": "' not in log.read_text()


@pytest.mark.slow
def test_a_dask_worker_and_a_device_are_killed_midway_and_nothing_is_lost(farm, tmp_path):
    distributed = pytest.importorskip("distributed")
    tracker, log, model = farm.tracker(), tmp_path / "log", write_model(tmp_path)
    victim, survivor = (farm.server("--key", "pi", "--tracker", tracker.address) for _ in range(2))
    wait_until(lambda: free_devices(tracker, "pi") == 2)
    log.touch()

    def trials():
        lines = log.read_text().split("\n")[:-1]
        return [entry["trial"] for entry in map(json.loads, lines) if "trial" in entry]

    with distributed.LocalCluster(
        host=HOST,
        n_workers=2,
        threads_per_worker=1,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": f"{HOST}:0", "dashboard": False},
        env={"PYTHONPATH": os.path.dirname(ts.__path__[0])},
    ) as cluster:
        command = [*RPC[:-1], "tune", model, "-o", log, "--threads", "1", "--quiet"]
        command += ["--cluster", cluster.scheduler_address]
        command += ["--remote", f"tracker://{tracker.address}/pi"]
        with subprocess.Popen([*command, "--budget", "1h"], stderr=subprocess.PIPE) as tuner:
            try:
                wait_until(lambda: len(trials()) >= 2 or tuner.poll() is not None, 300)
                # Both devices are in the middle of a measurement.
                wait_until(lambda: all(any(x.scratch.glob("*")) for x in (victim, survivor)), 120)
                victim.kill()
                os.kill(cluster.workers[0].pid, signal.SIGKILL)
                before = trials()
                wait_until(
                    lambda: len(trials()) >= len(before) + 4 or tuner.poll() is not None, 300
                )
            finally:
                tuner.terminate()
            assert b"Traceback" not in (errors := tuner.communicate(timeout=60)[1]), errors
        subprocess.run([*command, "--budget", "0"], check=True, timeout=300)
    after = trials()
    assert after[: len(before)] == before and len(after) >= len(before) + 4
    assert len({frozenset(trial["choices"].items()) for trial in after}) == len(after)
    assert all(trial["ratio"] for trial in after)
    wait_until(lambda: victim.is_clean() and survivor.is_clean())
    wait_until(lambda: free_devices(tracker, "pi") == 1)
    data = normal(24, 32)
    assert_close(ts.compile(model, tuning=log)(data), data @ WEIGHT)
