"""The samples in the pages on plugins and the pipeline run, and their own assertions hold."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "made"), [("plugins", "install/src"), ("pipeline", "work/model.so")]
)
def test_samples(page, made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("externs").mkdir()
    text, scope = (DOCS / f"{page}.md").read_text(), {}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S):
        if language == "cpp":
            Path("externs/clip.h").write_text(code)
        elif language == "python":
            exec(code, scope)
    assert Path(made).exists()
