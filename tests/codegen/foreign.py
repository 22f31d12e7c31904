"""Runs libraries outside this process: under QEMU, Node or Wine, or linked into a program."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import normal, tool

import tensorsmith as ts
from tensorsmith import ops
from tensorsmith.codegen.cache import cache_folder
from tensorsmith.codegen.linkers import import_libraries
from tensorsmith.codegen.toolchain import RUNTIME, Toolchain
from tensorsmith.ir.dtype import as_dtype

RUNNER = Path(__file__).with_name("runner.c")
NODE_RUNNER = Path(__file__).parents[2] / "examples/wasm/run.mjs"
_WINDOWS_IMPORTS = {
    "kernel32.dll": "GetProcAddress LoadLibraryA Sleep",
    "ucrtbase.dll": "exit fclose fopen fread fwrite malloc memcpy memset puts",
}


def small_cnn(seed=0):
    def weight(*shape):
        return normal(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)

    graph = ts.Graph()
    x = graph.input("image", (1, 3, 32, 32), "float32")
    x = ops.relu(ops.conv(x, weight(32, 3, 3, 3), weight(32), pads=1))
    x = ops.tanh(ops.conv(ops.max_pool(x, 2, strides=2), weight(32, 32, 3, 3), pads=1))
    x = ops.reshape(ops.average_pool(x, 8, strides=8), (1, 128))
    graph.output("scores", ops.softmax(ops.matmul(x, weight(128, 10))))
    return graph


def execute(command, folder):
    """What `command` prints. Failing raises a RuntimeError with that."""
    quiet = {"WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml="}
    environment = {**os.environ, **quiet, "WINEPREFIX": str(cache_folder() / "wine")}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )
    if done.returncode:
        raise RuntimeError(f"status {done.returncode}: {done.stdout}{done.stderr}")
    return done.stdout


def exchange(command, folder, calls):
    """Run `command` on the files of the `calls`, each a module and its inputs; give the outputs."""
    files, outputs = 0, []
    for module, inputs in calls:
        for array in inputs:
            (folder / str(files)).write_bytes(array.tobytes())
            files += 1
        for output in module[module.entry_name].outputs:
            outputs.append((folder / str(files), output))
            files += 1
    execute([*command, *map(str, range(files))], folder)
    return [np.fromfile(path, as_dtype(p.dtype).numpy).reshape(p.shape) for path, p in outputs]


def run_elsewhere(module, target, inputs, folder, emulated_cpu=None):
    module.export_library(folder / "library.bin")
    return exchange(_command(target, folder, emulated_cpu), folder, [(module, inputs)])


def _command(target, folder, emulated_cpu):
    architecture, _, system = target.triple.partition("-")
    if system == "wasi":
        return [tool("node"), "--no-warnings", NODE_RUNNER, "library.bin"]
    toolchain = Toolchain(target, folder)
    if system == "windows-gnu":
        wine = tool("wine")
        toolchain.system = replace(toolchain.system, imports=_WINDOWS_IMPORTS)
        inputs = [toolchain.baseline_object(RUNNER.read_text()).name, *import_libraries(toolchain)]
        options = ["-entry:start", "-subsystem:console", "-nodefaultlib", "-lldmingw"]
        toolchain.run("lld-link", *options, *inputs, "-out:runner.exe")
        return [wine, "runner.exe"]

    def link(result):
        options = ["-target", target.triple, "-O1", "-dynamic", f"-I{RUNTIME / 'include'}"]
        toolchain.run("cc", *options, str(RUNNER), "-ldl", "-lpthread", "-o", result.name)

    if system == "linux-musl":
        launcher = [_existing(f"/lib/ld-musl-{architecture}.so.1")]
    else:
        launcher = [tool(f"qemu-{architecture}"), *(["-cpu", emulated_cpu] if emulated_cpu else [])]
        if target.triple != ts.Target("cpu").triple:
            launcher += ["-L", Path(_existing(f"/usr/{target.triple}/lib/libc.so.6")).parents[1]]
    runner = toolchain.cached(".exe", [RUNNER.read_text()], link)
    runner.chmod(0o755)
    return [*launcher, runner]


def _existing(path):
    return path if os.path.exists(path) else pytest.skip(f"{path} is not installed")
