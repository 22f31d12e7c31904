"""Writes docs/reference/ops.md from the signatures and docstrings of `ts.ops`."""

import inspect
from pathlib import Path

from public_interface import signature

from tensorsmith import ops

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "ops.md"

# The modules, or single names, of each section, and what holds for all of them.
_SECTIONS = {
    "Arithmetic": ("pointwise precision", "Operands broadcast, and one may be a Python number."),
    "Comparisons and bits": ("logic", "Operands broadcast."),
    "Activations": ("activations", "All of them pass NaN on."),
    "Reductions": ("reductions scans selection sorting", ""),
    "Shapes": ("movement slicing arange eye full tril triu", ""),
    "Indexing": ("indexing", "Negative indices count from the end."),
    "Products": ("matrix_products linear_algebra einsum", ""),
    "Convolutions and pools": (
        "convolution transposed causal pooling deform_conv",
        "The axes are batch, channels and any number in space.",
    ),
    "Normalisations and losses": ("normalization losses", ""),
    "Attention and recurrent layers": (
        "attention gru lstm rnn",
        "Attention's tensors have the axes batch, heads, positions and features.",
    ),
    "Images": ("sampling roi resize", ""),
    "Signals": ("fourier", "The last axis holds the real part and any imaginary part."),
    "Quantisation": (
        "quantization",
        "A scale or a zero point is one number or a vector along `axis`. With `block`, it has an "
        "entry for\neach run of that many elements along `axis`.",
    ),
    "Random numbers": (
        "random",
        "`seed` is an integer tensor without axes. One seed gives the same numbers on any target.",
    ),
}

_HEAD = """\
# The operators of `ts.ops`

<!-- Written by `python tests/ops_table.py`. Edit that, or the docstrings. -->

On a graph's values an operator adds to
[the graph](../guides/models.md#building-a-model-in-python), and
arrays among its operands become weights. On NumPy arrays alone it computes at once, and on `te`
tensors it gives a tensor expression. Operands that are computed together must have one dtype.

```python
graph = ts.Graph()
x = graph.input("x", ("words", 64))
hidden = ts.ops.gelu(ts.ops.layer_norm(x) @ np.ones((64, 8), "float32"))
graph.output("best", ts.ops.argmax(hidden, axis=-1))

assert ts.ops.cumsum(np.int32([1, 2, 3]), axis=0).tolist() == [1, 3, 6]
```
"""


def _section(name):
    titles = {word: title for title, (words, _) in _SECTIONS.items() for word in words.split()}
    return titles.get(name) or titles[getattr(ops, name).__module__.rpartition(".")[2]]


def _row(name):
    function = getattr(ops, name)
    meaning = " ".join(inspect.getdoc(function).split()).replace("|", r"\|")
    return f"| `{name}{signature(function)}` | {meaning} |\n"


def page():
    parts = [_HEAD]
    for title, (_, note) in _SECTIONS.items():
        rows = "".join(_row(name) for name in ops.__all__ if _section(name) == title)
        parts += [
            f"## {title}\n",
            note and f"{note}\n",
            f"| Operator | Result |\n|---|---|\n{rows}",
        ]
    return "\n".join(filter(None, parts))


if __name__ == "__main__":
    PAGE.write_text(page())
