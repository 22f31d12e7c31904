"""`tensorsmith inspect`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from tensorsmith.cli.common_flags import AsJson
from tensorsmith.cli.display import format_bytes, printable
from tensorsmith.common.errors import accessing, originating_in
from tensorsmith.common.files import open_file
from tensorsmith.common.target import runs_here, this_machine
from tensorsmith.runtime import params
from tensorsmith.runtime.checksums import Covered, verify
from tensorsmith.runtime.description import (
    Parameter,
    processor_levels,
    read_description,
    signatures,
)

_VERDICTS: dict[Covered, str] = {
    "file": "matches",
    "code and data": "matches for the code and data; the rest was changed, as by strip or signing",
    "nothing": "none",
}


def command(
    library: Annotated[
        Path, typer.Argument(help="A compiled library, or a .params file.", readable=False)
    ],
    as_json: AsJson = False,
) -> None:
    """Check a file for damage, and show its functions, memory and processor. Nothing is run."""
    with open_file(library) as file, accessing(library):
        is_params = file.read(len(params.MAGIC)) == params.MAGIC
        facts = (_read_params if is_params else _read_library)(file, library)
        facts["file_bytes"] = file.seek(0, 2)
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        print("\n".join(map(printable, (_params_report if is_params else _report)(facts))))


def _read_library(file: BinaryIO, path: Path) -> dict[str, Any]:
    description = read_description(file, path)
    is_native = description["target"]["triple"] == this_machine()
    fitting = (one["cpu"] for one in processor_levels(description) if runs_here(one["features"]))
    chosen = [None, *(fitting if is_native else ())][-1]
    return description | {"checksum_covers": verify(file, path), "cpu_here": chosen}


def _read_params(file: BinaryIO, path: Path) -> dict[str, Any]:
    file.seek(0)
    with originating_in(str(path)):
        found = params.load_param_dict(data := file.read())
    tensors = [{"name": name, "dtype": x.dtype, "shape": x.shape} for name, x in found.items()]
    covered = "file" if params.has_checksum(data) else "nothing"
    return {"tensors": tensors, "checksum_covers": covered}


def _params_report(facts: dict[str, Any]) -> Iterator[str]:
    yield f"file       {format_bytes(facts['file_bytes'])}"
    yield f"checksum   {_VERDICTS[facts['checksum_covers']]}"
    yield from (f"tensor     {Parameter(**tensor)}" for tensor in facts["tensors"])


def _report(description: dict[str, Any]) -> Iterator[str]:
    size = description["file_bytes"]
    target, weights = description["target"], description["weight_bytes"]
    yield f"compiler   {description['compiler']}"
    yield f"target     {target['triple']}, {target['cpu']}"
    if "upgrades" in target:
        yield f"levels     {' '.join(level['cpu'] for level in processor_levels(description))}"
        yield f"runs here  {description['cpu_here'] or 'none of them'}"
    if "device" in target:
        yield f"device     {target['device']}"
    yield f"features   {' '.join(target['features']) or 'none beyond the baseline'}"
    yield f"file       {format_bytes(size)}, of which {format_bytes(weights)} are weights"
    yield f"checksum   {_VERDICTS[description['checksum_covers']]}"
    for key, value in description["source"].get("metadata", {}).items():
        yield f"metadata   {key} = {value[:200]}"
    for function, signature in zip(
        description["functions"], signatures(description).values(), strict=True
    ):
        yield ""
        yield f"function {signature.name}"
        yield from (f"  input    {parameter}" for parameter in signature.inputs)
        for parameter in signature.outputs:
            yield f"  output   {parameter}"
            if parameter.labels:
                yield f"  labels   {', '.join(map(str, parameter.labels))[:200]}"
        yield from (f"  state    {name} <- {result}" for name, result in signature.state.items())
        shared, private = function["workspace_bytes"], function["workspace_bytes_per_thread"]
        if shared is None or private is None:
            yield "  memory   depends on the sizes of the inputs"
        elif "device" in target:
            yield f"  memory   {format_bytes(shared)} a call, on the device"
        else:
            yield f"  memory   {format_bytes(shared)} a call, and {format_bytes(private)} a thread"
