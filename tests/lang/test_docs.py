"""The Python in the pages about kernels runs, and its own assertions hold."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def run_page(name):
    """Run the page's Python. Gives its other blocks, which show output."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / name).read_text(), re.M | re.S)
    scope = {}
    for language, text in blocks:
        if language == "python":
            exec(text, scope)
    return scope, [text for language, text in blocks if not language]


def test_reference_names_all_of_te():
    scope, _ = run_page("kernels.md")
    words = set(re.findall(r"\w+", (DOCS / "kernels.md").read_text()))
    summarised = {"acos", "acosh", "asinh", "atan", "Schedule", "Stage", "Tensor"}
    assert set(scope["te"].__all__) - words <= summarised


def test_tutorial(capsys):
    _, shown = run_page("tutorial.md")
    printed = capsys.readouterr().out
    assert all(text in printed for text in shown)
    assert printed.count("GFLOP/s") == 6
