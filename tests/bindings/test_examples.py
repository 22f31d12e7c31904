"""The examples classify a photo with ResNet-18, and get Python's logits."""

import sys

import numpy as np
import pytest
from bindings.programs import ROOT, cargo, run
from support import normal, tool

import tensorsmith as ts
from tensorsmith.cli.demo import resnet


def config(*options):
    return run(
        sys.executable, "-m", "tensorsmith", "config", *options, PYTHONPATH=str(ROOT / "src")
    )


def test_config_finds_the_headers():
    run(
        tool("g++"),
        "-fsyntax-only",
        ROOT / "examples/cpp/classify.cpp",
        *config("--cflags").split(),
    )


@pytest.mark.slow
def test_resnet18_from_cpp_and_rust(tmp_path):
    module, photo = ts.compile(resnet.resnet18(resnet.seeded_weights())), normal(1, 3, 224, 224)
    module.export_library(tmp_path / "resnet18.so")
    np.save(tmp_path / "cat.npy", photo)
    (tmp_path / "labels.txt").write_text("".join(f"class {at}\n" for at in range(1000)))
    logits = module(photo)

    build, package = tmp_path / "build", f"-Dtensorsmith_DIR={config('--cmake-dir').strip()}"
    run(tool("cmake"), "-S", ROOT / "examples/cpp", "-B", build, package)
    run(tool("cmake"), "--build", build)
    cargo(tmp_path, "build", "--example", "classify")
    for program in build / "classify", tmp_path / "debug/examples/classify":
        lines = run(program, tmp_path, program.with_suffix(".logits")).splitlines()
        assert lines[0] == "main(data: float32(1, 3, 224, 224)) -> (logits: float32(1, 1000))"
        assert lines[1].endswith(f"class {logits.argmax()}")
        assert program.with_suffix(".logits").read_bytes() == logits.tobytes()
