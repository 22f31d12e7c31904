"""A command ends when it is told to, even inside a Loop that never does."""

import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import onnx.parser
import pytest

import tensorsmith as ts

ENDLESS = """
<ir_version: 8, opset_import: ["": 17]>
spin (float[1] x) => (float[1] y) {
    trips = Constant<value = int64 {4611686018427387904}>()
    go = Constant<value = bool {1}>()
    y = Loop(trips, go, x) <body = step (int64 i, bool a, float[1] v) => (bool b, float[1] w) {
        b = Identity(a)
        w = Cos(v)
    }>
}
"""
# Says when the call is about to start. A draft is open, as it is while a model is calibrated.
ANNOUNCING = """
import signal, tensorsmith as ts
from tensorsmith.cli.main import main
from tensorsmith.common.files import replacing

def run(module, feed, run=ts.Module.run):
    with replacing("draft"):
        print(flush=True)
        return run(module, feed)

ts.Module.run = run
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


@pytest.mark.parametrize(
    ("number", "command"),
    [
        (signal.SIGINT, "run spin.so -i x.npy -o y.npy"),
        pytest.param(signal.SIGTERM, "run spin.so -i x.npy", marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, "bench spin.so", marks=pytest.mark.slow),
    ],
)
def test_a_signal_ends_a_native_call(number, command, tmp_path):
    ts.compile(onnx.parser.parse_model(ENDLESS)).export_library(tmp_path / "spin.so")
    np.save(tmp_path / "x.npy", np.float32([1]))
    program = [sys.executable, "-c", ANNOUNCING, *command.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(program, cwd=tmp_path, **pipes) as process:
        try:
            process.stdout.readline()
            time.sleep(0.3)
            process.send_signal(number)
            assert process.communicate(timeout=60) == (b"", b"")
        finally:
            process.kill()
    assert process.returncode == 128 + number
    assert sorted(path.name for path in tmp_path.iterdir()) == ["spin.so", "x.npy"]
