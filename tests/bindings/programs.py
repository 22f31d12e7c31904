"""Builds and runs the programs that use the bindings."""

import importlib.util
import os
import subprocess
from pathlib import Path

import pytest
from support import tool

from tensorsmith import runtime

ROOT = Path(__file__).parents[2]
INCLUDE = f"-I{Path(runtime.__file__).with_name('include')}"
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"]


def run(*command, **environment):
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


def build_cpp(name, folder, *flags):
    tvm_ffi = importlib.util.find_spec("tvm_ffi") or pytest.skip("apache-tvm-ffi has dlpack.h")
    includes = [INCLUDE, "-isystem", Path(tvm_ffi.origin).with_name("include")]
    source, program = Path(__file__).with_name(f"{name}.cpp"), folder / name
    run(
        tool("g++"),
        "-std=c++17",
        *STRICT,
        *flags,
        *includes,
        source,
        "-ldl",
        "-pthread",
        "-o",
        program,
    )
    return program


def cargo(folder, command, *arguments, **environment):
    """Runs a command of cargo's on the crate, and keeps what that builds in `folder`."""
    options = [] if command == "fmt" else ["--offline", "--locked", "--quiet"]
    manifest = ["--manifest-path", ROOT / "bindings/rust/Cargo.toml"]
    environment["CARGO_TARGET_DIR"] = str(folder)
    return run(tool("cargo"), command, *options, *manifest, *arguments, **environment)
