"""The manual's samples run, their own assertions hold, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from docs.pages import PAGES, ROOT, blocks, samples
from emulation.backends import using
from rpc.farm import Farm
from support import tool

from tensorsmith import te

_PACKAGES = {"torch": "torch", ".pt2": "torch", "tensorflow": "tensorflow", "tvm_ffi": "tvm_ffi"}
_COMPILERS = {"c": "gcc", "cpp": "c++", "rust": "rustc"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Farm(tmp_path_factory.mktemp("farm")) as farm:
        yield farm.server()


def run_page(page, folder, server):
    """Gives what the samples print. A page has a process of its own, since one installs compat."""
    for language, code, _ in samples(page):
        for text, package in _PACKAGES.items():
            if text in code and not find_spec(package):
                pytest.skip(f"{package} is not installed")
        if language in _COMPILERS or code.startswith("gcc"):
            tool(_COMPILERS.get(language, "gcc"))
        if "opencl" in code:
            with using("opencl"):  # which skips without a device
                pass
    command = [sys.executable, Path(__file__).with_name("run_page.py"), page, str(server.port)]
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")])}
    return subprocess.check_output(command, cwd=folder, env=os.environ | paths, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page) and page != "tutorial"])
def test_samples(page, tmp_path, server):
    run_page(page, tmp_path, server)


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path, server):
    printed = run_page("tutorial", tmp_path, server)
    assert all(block.code in printed for block in blocks("tutorial") if not block.language)
    assert printed.count("GFLOP/s") == 6


def test_reference_names_all_of_te():
    words = set(re.findall(r"\w+", PAGES["kernels"].read_text()))
    summarised = {"acos", "acosh", "asinh", "atan", "Schedule", "Stage", "Tensor"}
    assert set(te.__all__) - words <= summarised


def test_links():
    broken = []
    for page in PAGES.values():
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
        for target, _, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)(#([^)]*))?\)", prose):
            path = page.parent / target if target else page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert not broken


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
