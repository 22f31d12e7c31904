"""The pages of the manual, and the samples in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
# A block without a language may also be a diagram or some output.
_COMMAND = re.compile(r"(tensorsmith|python|gcc|c\+\+) ")


class Sample(NamedTuple):
    """A block of code, or one command, whose language is "sh"."""

    language: str
    code: str
    line: int


def blocks(page):
    text = PAGES[page].read_text()
    return [Sample(*m.groups(), text.count("\n", 0, m.start()) + 2) for m in _FENCE.finditer(text)]


def samples(page):
    found = []
    for block in blocks(page):
        if block.language in ("", "sh", "console"):
            lines = block.code.replace("\\\n", "").splitlines()
            if block.language == "console":
                lines = [line[2:] for line in lines if line.startswith("$ ")]
            found += [Sample("sh", line, block.line) for line in lines if _COMMAND.match(line)]
        else:
            found.append(block)
    return found
