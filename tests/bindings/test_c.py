"""tensorsmith.h from ISO C."""

import os
import subprocess
from pathlib import Path

import pytest
from bindings.programs import INCLUDE, STRICT, run
from support import tool

import tensorsmith as ts
from tensorsmith.common.target import this_machine
from tensorsmith.runtime import cores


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


def version1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files", "most"),
    [
        ("0::/pod/app", {"pod/cpu.max": "110000 100000", "pod/app/cpu.max": "max 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "5000 10000"}, 1),
        ("0::/", {"cpu.max": "190000 100000"}, 2),
        ("0::/a:b", {"a:b/cpu.max": "1000 100000"}, 1),
        ("0::/app", {"app/cpu.max": "max 100000", "other/cpu.max": "1000 100000"}, 9999),
        ("1:cpu:/", version1("cpu", 50000), 1),
        ("1:cpu:/", version1("cpu", 150000), 2),
        ("1:cpu:/", version1("cpu", -1), 9999),
        ("3:cpuacct,cpu:/job", version1("cpu/job", 100000), 1),
        ("3:cpuset,cpu,cpuacct:/job", version1("cpuset,cpu,cpuacct/job", 100000), 1),
        ("3:cpuset:/job\n2:cpuacct:/job\n1:cpu:/", version1("cpu/job", 100000), 9999),
        ("4:cpu,cpuacct:/docker/1f/inner", version1("cpu/inner", 100000), 1),
        pytest.param(f"2:pids:{'/long' * 999}\n1:cpu:/", version1("cpu", 100000), 1, id="long"),
    ],
)
def test_threads_and_builds_follow_the_quota(
    plain, samples, tmp_path, monkeypatch, groups, files, most
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    unlimited = int(run(plain, samples / "kernels.so", tmp_path).split()[0])
    for name, text in {**files, "proc/self/cgroup": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert run(plain, samples / "kernels.so", tmp_path) == f"{min(unlimited, most)} 6 8\n"
    monkeypatch.setattr(cores, "_PROCESS", tmp_path / "proc/self")
    monkeypatch.setattr(cores, "_GROUPS", tmp_path / "sys/fs/cgroup")
    assert cores.usable_processors() == min(len(os.sched_getaffinity(0)), most)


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
