"""The package as users get it: installed from a git URL, on a machine with no C compiler."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import tool

ROOT = Path(__file__).parents[1]
PROGRAM = """
import numpy as np, tensorsmith as ts
graph = ts.Graph()
graph.output("y", ts.ops.relu(graph.input("x", (2,))))
ts.compile(graph).export_library("relu.so")
print(ts.__file__, ts.load_module("relu.so").run({"x": np.float32([-1, 2])})["y"])
"""


@pytest.mark.slow
def test_a_wheel_built_from_a_git_url_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = [tool("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *arguments], check=True)
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "-w", tmp_path, f"git+{source.as_uri()}"], check=True
    )
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")], check=True
    )
    shutil.rmtree(source)

    # -S leaves out the editable install, and the empty PATH leaves out the system's compilers.
    environment = {
        "PATH": "",
        "PYTHONPATH": f"{site}:{sysconfig.get_path('purelib')}",
        "TENSORSMITH_CACHE": str(tmp_path / "cache"),
    }
    command = [sys.executable, "-S", "-c", PROGRAM]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output == f"{site / 'tensorsmith' / '__init__.py'} [0. 2.]\n"
