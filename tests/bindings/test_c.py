"""tensorsmith.h from ISO C."""

import subprocess
from pathlib import Path

import pytest
from bindings.programs import INCLUDE, STRICT, run
from support import tool

import tensorsmith as ts
from tensorsmith.target import this_machine


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    program, source = tmp_path_factory.mktemp("c") / "plain", Path(__file__).with_name("plain.c")
    run(tool("gcc"), "-std=c99", *STRICT, INCLUDE, source, "-rdynamic", "-ldl", "-o", program)
    return program


def test_a_call(plain, samples, tmp_path):
    assert run(plain, samples / "kernels.so", TENSORSMITH_THREADS="3") == "3 6 8\n"
    run(tool("strip"), samples / "kernels.so", "-o", tmp_path / "stripped.so")
    output = subprocess.check_output([plain, "stripped.so"], cwd=tmp_path, text=True)
    assert output.endswith(" 6 8\n")


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/pod/app", {"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "max 100000"}),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}),
    ],
)
def test_a_quota_of_one_core_means_one_thread(plain, samples, tmp_path, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert run(plain, samples / "kernels.so", tmp_path) == "1 6 8\n"


def test_a_newer_abi_is_refused(plain, samples, tmp_path):
    """The library is a stand-in, with a real description and a table that starts with 2."""
    header = "\\x89tensorsmith\\r\\n\\x1a\\n" + "\\1\\0\\0\\0\\200\\0\\0\\0" + "\\0" * 8
    functions = '"functions": [{"name": "f", "inputs": [], "outputs": []}]'
    description = f'{{"target": {{"triple": "{this_machine()}"}}, {functions}}}'.ljust(0o200)
    escaped = description.replace('"', '\\"')
    (tmp_path / "newer.c").write_text(
        f'const char record[] = "{header}{escaped}";\n'
        "const void* tensorsmith_library(void) { static const int table[64] = {2}; return table; }"
    )
    run(tool("gcc"), "-shared", "-fPIC", tmp_path / "newer.c", "-o", tmp_path / "newer.so")
    done = subprocess.run([plain, tmp_path / "newer.so"], capture_output=True, text=True)
    assert "has ABI version 2, expected 1" in done.stderr
    with pytest.raises(ts.Error, match="has ABI version 2, expected 1"):
        ts.load_module(tmp_path / "newer.so")
