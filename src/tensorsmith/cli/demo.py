"""`tensorsmith demo`."""

from __future__ import annotations

import statistics
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tensorsmith as ts
from tensorsmith.cli.bench import measure
from tensorsmith.cli.display import format_seconds, format_threads, printable, showing_progress
from tensorsmith.errors import accessing


def command(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder for resnet18.so, cat.npy and labels.txt."),
    ] = None,
) -> None:
    """Compile ResNet-18 and classify a photo of a cat."""
    from tensorsmith.demo import assets, resnet

    image = assets.cat()
    try:
        weights, labels = assets.published_weights(), assets.labels()
        print(f"ResNet-18 with the published weights of {assets.WEIGHTS}")
    except assets.UnavailableError as error:
        weights, labels = resnet.seeded_weights(), []
        print(
            printable(f"{error}. Using seeded weights: the time is real, but there are no labels.")
        )
    start = time.perf_counter()
    with showing_progress() as progress:
        module = ts.compile(resnet.resnet18(weights), progress=progress)
    print(f"compiled in {time.perf_counter() - start:.1f} s")
    if labels:
        (logits,) = module.run({"data": image})["logits"]
        powers = np.exp(logits - logits.max())
        for at in np.argsort(-logits)[:5]:
            print(printable(f"  {powers[at] / powers.sum():.3f}  {labels[at]}"))
    median = statistics.median(measure(lambda: module.run({"data": image}), seconds=1))
    print(f"{format_seconds(median)} a photo on {format_threads(module.threads)}")
    if output is not None:
        with accessing(output, "write to"):
            output.mkdir(parents=True, exist_ok=True)
            module.export_library(output / "resnet18.so")
            np.save(output / "cat.npy", image)
            (output / "labels.txt").write_text("".join(f"{label}\n" for label in labels), "utf-8")
        print(printable(f"wrote resnet18.so, cat.npy and labels.txt to {output}"))
