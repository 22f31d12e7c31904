"""Helpers that tests of several layers share."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import tensorsmith as ts
from tensorsmith.common.target import PROCESSORS
from tensorsmith.measure.comparison import compare


def normal(*shape, seed=0, dtype="float32"):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def assert_close(actual, expected, tolerance=1e-5):
    """Each element is within `tolerance` of its scale, as `tensorsmith check` judges it."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    verdict = compare("", actual.astype(np.float64), expected.astype(np.float64), tolerance)
    assert verdict.agrees, f"the error is {verdict.error:.1e}: {verdict.detail}"


def tool(name):
    """The path of an optional program. Without it the test is skipped."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def stand_in(cpu):
    """A target with the schedules of the processor `cpu`, whose code runs on this machine."""
    target = ts.Target("cpu")
    here = {key: getattr(target.processor, key) for key in ("architecture", "flags", "features")}
    vars(target)["levels"] = (replace(PROCESSORS[cpu], name=f"{cpu} stand-in", **here),)
    return target
