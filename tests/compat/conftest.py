import importlib
import sys

import pytest

from tensorsmith import compat


def _tvm_modules():
    return [name for name in sys.modules if name.partition(".")[0] == "tvm"]


@pytest.fixture
def tvm(monkeypatch):
    """Our `tvm`, for one test. Other tests in this process import the real one."""
    for name in _tvm_modules():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    compat.install()
    yield importlib.import_module("tvm")
    for name in _tvm_modules():
        del sys.modules[name]
