"""`tensorsmith package`."""

import subprocess
import sys
from zipfile import ZipFile

import numpy as np
import pytest

import tensorsmith as ts
from tensorsmith.cli.wheels import write_wheel

# Only the wheels and NumPy can be imported, until the last lines let tensorsmith in.
_PROGRAM = """
import sys
class Bare:
    def find_spec(name, *_):
        known = {*sys.stdlib_module_names, "numpy", "double", "triple"}
        if name.partition(".")[0] not in known and not name.startswith("_sysconfig"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Bare)
import numpy as np, double, triple
x = np.ones((2, 3), "float32")
two, three = double.load(threads=1), triple.load()
assert two(three(x)).tolist() == (6 * x).tolist() and two.threads == 1
try:
    two(x[0])
except double.Error as error:
    print(error)
sys.meta_path.remove(Bare)
import tensorsmith as ts
own = ts.load_module(double.__path__[0] + "/model.so")
assert own(two(ts.tensor(x))).tolist() == (4 * x).tolist()
"""


def scaling(factor, target="cpu"):
    graph = ts.Graph()
    graph.output("y", graph.input("x", ("n", 3)) @ np.eye(3, dtype="float32") * factor)
    return ts.compile(graph, target)


def run(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_wheels_install_and_run_side_by_side(tmp_path):
    scaling(2).export_library(tmp_path / "double.so")
    scaling(3).export_library(tmp_path / "code.so", params=tmp_path / "code.params")
    run("-m", "tensorsmith", "package", "double.so", folder=tmp_path)
    write_wheel(tmp_path / "code.so", tmp_path / "code.params", "triple", "2.0", tmp_path / "dist")
    wheels = sorted((tmp_path / "dist").iterdir())
    run("-m", "pip", "install", "--no-index", "--no-deps", "-t", "site", *wheels, folder=tmp_path)
    assert "input 'x'" in run("-c", _PROGRAM, folder=tmp_path / "site")
    needs = (tmp_path / "site/triple-2.0.dist-info/METADATA").read_text().split("Requires-Dist: ")
    assert [line[:7] for line in needs[1:]] == ["numpy>="]


def test_the_tag_follows_the_library_and_the_bytes_repeat(tmp_path):
    scaling(2, "aarch64-linux-musl").export_library(library := tmp_path / "model.so")
    first, second = (write_wheel(library, None, "my-net", "1", tmp_path / d) for d in "ab")
    assert first.name == "my_net-1-py3-none-musllinux_1_2_aarch64.whl"
    assert first.read_bytes() == second.read_bytes()
    assert ZipFile(first).read("my_net/model.so") == library.read_bytes()


@pytest.mark.parametrize(
    ("name", "version", "message"),
    [
        ("a b", "1", "cannot name"),
        ("class", "1", "cannot name"),
        ("json", "1", "would hide"),
        ("numpy", "1", "would hide"),
        ("net", '1"', "no version"),
        ("net", "1", "without its weights"),
    ],
)
def test_refusals(name, version, message, tmp_path):
    scaling(3).export_library(tmp_path / "code.so", params=tmp_path / "code.params")
    with pytest.raises(ts.Error, match=message):
        write_wheel(tmp_path / "code.so", None, name, version, tmp_path / "dist")
    assert not (tmp_path / "dist").exists()
