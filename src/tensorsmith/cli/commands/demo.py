"""`tensorsmith demo`."""

from __future__ import annotations

import io
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

import tensorsmith as ts
from tensorsmith.cli.display import format_seconds, format_threads, printable, showing_progress
from tensorsmith.common.errors import accessing
from tensorsmith.common.files import holds, replacing, require_writable
from tensorsmith.measure.call_times import time_calls
from tensorsmith.runtime.description import is_library


def command(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder for resnet18.so, cat.npy and labels.txt."),
    ] = None,
) -> None:
    """Compile ResNet-18 and classify a photo of a cat."""
    from tensorsmith.cli.demo import assets, resnet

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
    median = time_calls(lambda: module.run({"data": image}), fewest=5, seconds=1).median
    print(f"{format_seconds(median)} a photo on {format_threads(module.threads)}")
    if output is not None:
        _save(module, image, labels, output)


def _save(module: ts.Module, image: NDArray[Any], labels: Sequence[str], folder: Path) -> None:
    library, photo = folder / "resnet18.so", io.BytesIO()
    np.save(photo, image)
    files = {folder / "cat.npy": photo.getvalue()}
    if labels or not (folder / "labels.txt").exists():
        files[folder / "labels.txt"] = "".join(f"{label}\n" for label in labels).encode()
    with accessing(folder, "write to"):
        folder.mkdir(parents=True, exist_ok=True)
    require_writable(side={library: is_library} | {p: holds(data) for p, data in files.items()})
    module.export_library(library)
    for path, data in files.items():
        with replacing(path) as file:
            file.write(data)
    print(printable(f"wrote {', '.join(path.name for path in (library, *files))} to {folder}"))
