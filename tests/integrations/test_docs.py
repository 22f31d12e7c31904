"""The Python in docs/frameworks.md runs, and its own assertions hold."""

import pytest
from lang.test_docs import run_page


@pytest.mark.slow
def test_the_page(tmp_path, monkeypatch):
    pytest.importorskip("tensorflow")
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    scope, _ = run_page("frameworks.md")
    assert scope["features"].shape == (1, 8, 30, 30)
