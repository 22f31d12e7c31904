"""C++ and Rust with libraries for a GPU."""

import pytest
from bindings.programs import build_cpp, cargo, run
from emulation.backends import using
from runtime.gpu.samples import copy_of_samples, kernels
from runtime.samples import small_network
from support import tool

import tensorsmith as ts

pytestmark = pytest.mark.slow
BACKENDS = ("opencl", "cuda-forward")


def test_cpp(tmp_path_factory, tmp_path):
    program = build_cpp("gpu", tmp_path)
    for name in BACKENDS:
        with using(name) as backend:
            folder, kind = copy_of_samples(backend, tmp_path_factory), backend.target
            run(program, folder, "tensors", "executor", "threads", "at_exit", TENSORSMITH_GPU=kind)


def test_rust(tmp_path_factory, tmp_path):
    for name in BACKENDS:
        with using(name) as backend:
            samples = {"TENSORSMITH_GPU_SAMPLES": str(copy_of_samples(backend, tmp_path_factory))}
            arguments = ["--test", "gpu", "--", "--ignored"]
            output = cargo(tmp_path, "test", *arguments, TENSORSMITH_GPU=backend.target, **samples)
            assert "1 passed" in output


def test_the_device_layer_under_sanitizers(tmp_path_factory, tmp_path):
    """The libraries are built again from their C source. PoCL's compiler leaks."""
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    with using("opencl") as backend:
        folder = copy_of_samples(backend, tmp_path_factory)
        kernels("opencl").export_library(folder / "kernels.c")
        network = ts.compile(small_network(), target="opencl")
        network.export_library(folder / "apart.c", params=folder / "apart.params")
        for source in folder.glob("*.c"):
            entry = f"-Wl,--defsym=tensorsmith_library={source.stem}_library"
            library = ["-shared", "-fPIC", f"-I{folder}", entry, "-o", source.with_suffix(".so")]
            run(tool("gcc"), *flags, source, *library, "-lm")
        options = {"TENSORSMITH_GPU": "opencl", "ASAN_OPTIONS": "detect_leaks=0"}
        run(build_cpp("gpu", tmp_path, *flags), folder, "tensors", "threads", "at_exit", **options)
