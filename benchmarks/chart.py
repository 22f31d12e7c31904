"""Draws the README's chart, docs/speed.svg, from the first table of docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
SERIES = {"Over ONNX Runtime": "#1f6fb2", "Over the fastest": "#9cc3e4"}


def two_thread_rows() -> dict[str, dict[str, str]]:
    text = (DOCS / "performance.md").read_text()
    lines = text[text.index("| Model") :].partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines)
    # A model's name stands in its first row, which is for one thread.
    pairs = zip(rows[::2], rows[1::2], strict=True)
    return {one[0]: dict(zip(header, two, strict=True)) for one, two in pairs}


def main() -> None:
    rows = two_thread_rows()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 0.36 * len(rows) + 0.7), layout="constrained")
    for shift, (column, colour) in zip((-0.2, 0.2), SERIES.items(), strict=True):
        gains = [float(row[column].removesuffix("x")) for row in rows.values()]
        places = [at + shift for at in range(len(rows))]
        bars = axes.barh(places, gains, 0.4, color=colour, label=column)
        axes.bar_label(bars, fmt="%.2fx", padding=2, fontsize=8)
    axes.axvline(1, color="#444", linewidth=0.8)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel("Speed on two cores, untuned. The peers are ONNX Runtime, OpenVINO and ncnn.")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
