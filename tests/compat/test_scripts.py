"""Whole workflows in TVM's spellings. Each script in scripts/ holds its own assertions."""

import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from emulation.backends import on
from rpc.farm import Farm, free_devices, wait_until
from support import tool

SCRIPTS = Path(__file__).with_name("scripts")
MXNET_FILES = Path(__file__).parents[1] / "frontends/mxnet/files"


def require(package):
    """Only the script's process pays for importing it."""
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")


@pytest.fixture
def run(tmp_path):
    def run(script, *arguments):
        command = [sys.executable, "-m", "tensorsmith.compat", SCRIPTS / script, *arguments]
        return subprocess.check_output(list(map(str, command)), cwd=tmp_path, text=True)

    return run


def test_kernels(run):
    tool("cc")
    run("vector_add.py", "llvm")


@pytest.mark.slow
@on("opencl", "cuda-forward", "cuda-gpu")
def test_kernels_for_a_gpu(run, gpu_backend):
    tool("cc")
    run("vector_add.py", gpu_backend.target)


@pytest.mark.slow
def test_a_model(run):
    run("three_files.py", "llvm", MXNET_FILES)


@pytest.mark.slow
@on("opencl")
def test_a_phone_and_remote_devices(run, gpu_backend, tmp_path):
    with Farm(tmp_path) as farm:
        tracker, proxy = farm.tracker(), farm.proxy()
        farm.server("--key", "phone", "--tracker", tracker.address)
        farm.server("--key", "phone", "--proxy", proxy.address)
        wait_until(lambda: free_devices(tracker, "phone"))
        run("on_a_device.py", "opencl", tracker.port, proxy.port, farm.server().port)
    # Mach-O's command of 32 bytes that names the system, which is 1 for macOS and 2 for iOS.
    for sdk, system in ("macosx", 1), ("iphoneos", 2):
        assert struct.pack("<3I", 0x32, 32, system) in (tmp_path / f"{sdk}.dylib").read_bytes()


@pytest.mark.slow
def test_tensorflow(run):
    require("tensorflow")
    run("in_tensorflow.py")


@pytest.mark.slow
def test_a_plugin(run):
    require("torch")
    assert "the test ran" in run("with_a_plugin.py", "-s", "-p", "no:cacheprovider")
