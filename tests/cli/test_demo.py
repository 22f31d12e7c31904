"""ResNet-18 from end to end: built from the operators, and exported by torch."""

import os
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from models import MODELS
from support import assert_close, tool

import tensorsmith as ts
from tensorsmith.cli.demo import assets

EGYPTIAN_CAT = 285


def demo(**environment):
    command = [sys.executable, "-m", "tensorsmith", "demo"]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


@pytest.fixture
def hub():
    try:
        assets.labels()
    except assets.UnavailableError as error:
        pytest.skip(str(error))


def test_the_demo_recognises_the_cat(hub):
    assert re.search(r"0\.9[67]\d  Egyptian cat\n(.*\n){4}.* a photo", demo())


def test_without_the_hub_the_demo_says_so_and_times_seeded_weights(tmp_path):
    output = demo(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "seeded weights" in output
    assert "ms a photo" in output


@pytest.mark.slow
def test_the_export_of_torch_gives_a_small_library_with_the_right_logits(hub, tmp_path):
    path, photo, library = MODELS["resnet18"].path(), assets.cat(), tmp_path / "resnet18.so"
    ts.compile(path, shapes={"data": photo.shape}).export_library(library)
    logits = ts.load_module(library).run({"data": photo})["logits"]
    assert_close(logits, onnxruntime.InferenceSession(path).run(None, {"data": photo})[0], 1e-4)
    assert np.argmax(logits) == EGYPTIAN_CAT

    sections = subprocess.check_output([tool("readelf"), "-dSW", library], text=True)
    assert set(re.findall(r"Shared library: \[(.*)\]", sections)) <= {"libc.so.6", "libm.so.6"}
    weights = max(int(size, 16) for size in re.findall(r"PROGBITS +\w+ \w+ (\w+)", sections))
    assert library.stat().st_size - weights < 500_000
