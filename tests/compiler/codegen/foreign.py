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
from tensorsmith.compiler.codegen.cache import cache_folder
from tensorsmith.compiler.codegen.linkers import stubs
from tensorsmith.compiler.codegen.toolchain import RUNTIME, Toolchain
from tensorsmith.compiler.ir.dtype import as_dtype

RUNNER = Path(__file__).with_name("runner.c")
NODE_RUNNER = Path(__file__).parents[3] / "examples/wasm/run.mjs"
_ISO_C = "exit fclose fopen fread fwrite malloc memcpy memset puts"
_IMPORTS = {
    "windows-gnu": {"kernel32.dll": "GetProcAddress LoadLibraryA Sleep", "ucrtbase.dll": _ISO_C},
    "linux-gnu": {"libc.so.6": f"{_ISO_C} dlerror dlopen dlsym nanosleep"},
    "linux-musl": {"libc.so": f"{_ISO_C} dlerror dlopen dlsym nanosleep"},
}
_LOADERS = {
    "x86_64-linux-gnu": "/lib64/ld-linux-x86-64.so.2",
    "x86_64-linux-musl": "/lib/ld-musl-x86_64.so.1",
    "aarch64-linux-gnu": "/usr/aarch64-linux-gnu/lib/ld-linux-aarch64.so.1",
    "riscv64-linux-gnu": "/usr/riscv64-linux-gnu/lib/ld-linux-riscv64-lp64d.so.1",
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


def run_with_gcc(module, inputs, folder):
    module.export_library(folder / "model.c")
    (folder / "main.c").write_text(program({"model": "model.h"}))
    options = ["-O1", "-march=native", "-Werror", "-Wno-psabi", f"-I{RUNTIME / 'include'}"]
    execute([tool("gcc"), *options, "main.c", "model.c", "-lm", "-pthread"], folder)
    return exchange(["./a.out"], folder, [(module, inputs)])


def program(headers):
    """The source of a runner for the libraries that are linked in, given their names' headers."""
    linked = ", ".join(f"{name}_library" for name in headers)
    includes = "".join(f'#include "{path}"\n' for path in [*headers.values(), RUNNER])
    return f"#define _GNU_SOURCE\n#define LINKED {linked}\n{includes}"


def _command(target, folder, emulated_cpu):
    architecture, _, system = target.triple.partition("-")
    if system == "wasi":
        return [tool("node"), "--no-warnings", NODE_RUNNER, "library.bin"]
    toolchain = Toolchain(target, folder)
    toolchain.system = replace(toolchain.system, imports=_IMPORTS[system])
    inputs = [toolchain.baseline_object(RUNNER.read_text()).name, *stubs(toolchain)]
    if system == "windows-gnu":
        options = ["-entry:_start", "-subsystem:console", "-nodefaultlib", "-lldmingw"]
        toolchain.run("lld-link", *options, *inputs, "-out:runner.exe")
        return [tool("wine"), "runner.exe"]
    loader = Path(_LOADERS[target.triple])
    if not loader.exists():
        pytest.skip(f"{loader} is not installed")
    toolchain.run("ld.lld", "-pie", f"--dynamic-linker={loader}", *inputs, "-o", "runner")
    if system == "linux-musl":
        return ["./runner"]
    cpu = ["-cpu", emulated_cpu] if emulated_cpu else []
    return [tool(f"qemu-{architecture}"), *cpu, "-L", loader.parents[1], "runner"]
