"""Whole workflows in TVM's spellings. Each script in scripts/ holds its own assertions."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import tool

SCRIPTS = Path(__file__).with_name("scripts")
MXNET_FILES = Path(__file__).parents[1] / "frontends/mxnet/files"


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
def test_a_model(run):
    run("three_files.py", "llvm", MXNET_FILES)


@pytest.mark.slow
def test_tensorflow(run):
    run("in_tensorflow.py")


@pytest.mark.slow
def test_a_plugin(run):
    assert "the test ran" in run("with_a_plugin.py", "-s", "-p", "no:cacheprovider")
