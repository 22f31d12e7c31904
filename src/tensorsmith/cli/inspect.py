"""`tensorsmith inspect`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorsmith.cli.display import format_bytes, printable
from tensorsmith.cli.options import AsJson
from tensorsmith.files import open_file
from tensorsmith.runtime.description import read_description, signatures


def command(
    library: Annotated[Path, typer.Argument(help="A compiled library.", readable=False)],
    as_json: AsJson = False,
) -> None:
    """Show a library's functions, memory and processor, without executing it."""
    with open_file(library) as file:
        description = read_description(file, library)
        size = file.seek(0, 2)
    if as_json:
        print(json.dumps({**description, "file_bytes": size}, indent=2))
    else:
        print("\n".join(map(printable, _report(description, size))))


def _report(description: dict[str, Any], size: int) -> Iterator[str]:
    target, weights = description["target"], description["weight_bytes"]
    yield f"compiler   {description['compiler']}"
    yield f"target     {target['triple']}, {target['cpu']}"
    if "device" in target:
        yield f"device     {target['device']}"
    yield f"features   {' '.join(target['features']) or 'none beyond the baseline'}"
    yield f"file       {format_bytes(size)}, of which {format_bytes(weights)} are weights"
    for key, value in description["source"].get("metadata", {}).items():
        yield f"metadata   {key} = {value[:200]}"
    for function, signature in zip(
        description["functions"], signatures(description).values(), strict=True
    ):
        yield ""
        yield f"function {signature.name}"
        yield from (f"  input    {parameter}" for parameter in signature.inputs)
        yield from (f"  output   {parameter}" for parameter in signature.outputs)
        shared, private = function["workspace_bytes"], function["workspace_bytes_per_thread"]
        if shared is None or private is None:
            yield "  memory   depends on the sizes of the inputs"
        elif "device" in target:
            yield f"  memory   {format_bytes(shared)} a call, on the device"
        else:
            yield f"  memory   {format_bytes(shared)} a call, and {format_bytes(private)} a thread"
