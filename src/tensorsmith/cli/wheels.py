"""Writes a wheel that holds a library, and a private copy of the Python that runs it."""

from __future__ import annotations

import base64
import hashlib
import io
import json
import keyword
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from tensorsmith._version import __version__
from tensorsmith.common.errors import ArgumentError, UnsupportedError, accessing
from tensorsmith.common.files import open_file, replacing
from tensorsmith.runtime.abi import NARROW_DTYPES
from tensorsmith.runtime.checksums import verify
from tensorsmith.runtime.description import read_description, signatures
from tensorsmith.text.model import described_text

_PLATFORMS = {
    **{f"{a}-linux-gnu": f"manylinux_2_28_{a}" for a in ("x86_64", "aarch64", "riscv64")},
    **{f"{a}-linux-musl": f"musllinux_1_2_{a}" for a in ("x86_64", "aarch64", "riscv64")},
    "x86_64-linux-android": "android_29_x86_64",
    "aarch64-linux-android": "android_29_arm64_v8a",
    "x86_64-macos": "macosx_11_0_x86_64",
    "aarch64-macos": "macosx_11_0_arm64",
}
_INIT = '''\
"""A model that tensorsmith compiled. `load` gives it."""

from pathlib import Path

from {name}._run.common.errors import Error
from {name}._run.{module} import {loader} as _load

__all__ = ["Error", "load"]
__version__ = "{version}"


def load(**options):
    """By default it uses a thread for each core, unless `threads` says how many."""
    model = _load(Path(__file__).with_name("model.so"), **options)
{params}    return model
'''
_PARAMS = '    model.load_params(Path(__file__).with_name("model.params"))\n'


def write_wheel(library: Path, params: Path | None, name: str, version: str, folder: Path) -> Path:
    """Gives the path of the wheel in `folder`."""
    name = _package_name(name)
    if not re.fullmatch(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?", version, re.ASCII):
        raise ArgumentError(f"{version!r} is no version", hint="use one like 1.0 or 2.1rc1")
    with open_file(library) as file, accessing(library):
        description = read_description(file, library)
        verify(file, library)
    if (triple := description["target"]["triple"]) not in _PLATFORMS:
        raise UnsupportedError(f"Python cannot load a library for {triple}")
    if bool(params) != bool(description["source"].get("layout") and description["weight_bytes"]):
        cause = "has its weights inside" if params else "was exported without its weights"
        raise ArgumentError(
            f"{library} {cause}", hint="drop --params" if params else "add --params"
        )

    module, loader, needs = _kind(description)
    start = _INIT.format(
        name=name, module=module, loader=loader, version=version, params=_PARAMS * bool(params)
    )
    tag, info = f"py3-none-{_PLATFORMS[triple]}", f"{name}-{version}.dist-info"
    texts = {
        f"{name}/__init__.py": start,
        **dict(_runtime(name, "common", "runtime", *["text"] * (module == "text"))),
        f"{info}/METADATA": _metadata(name, version, needs),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: tensorsmith {__version__}\n"
        f"Root-Is-Purelib: false\nTag: {tag}\n",
    }
    with accessing(folder, "write"):
        folder.mkdir(parents=True, exist_ok=True)
    path, files = folder / f"{name}-{version}-{tag}.whl", {"so": library, "params": params}
    with replacing(path) as file, ZipFile(file, "w") as wheel:
        record = []
        for suffix, source in files.items():
            if source:
                with open_file(source) as opened:
                    record.append(_add(wheel, f"{name}/model.{suffix}", opened, ZIP_STORED))
        record += [_add(wheel, place, io.BytesIO(text.encode())) for place, text in texts.items()]
        _add(wheel, f"{info}/RECORD", io.BytesIO("".join([*record, f"{info}/RECORD,,\n"]).encode()))
    return path


def _package_name(given: str) -> str:
    name = given.replace("-", "_")
    if not re.fullmatch(r"[A-Za-z](\w*[A-Za-z0-9])?", name, re.ASCII) or keyword.iskeyword(name):
        raise ArgumentError(f"{given!r} cannot name a package", hint="use one like my_model")
    if name in sys.stdlib_module_names or name.lower() in ("tensorsmith", *_requirements()):
        raise ArgumentError(f"a package named {name} would hide another of that name")
    return name


def _kind(description: dict[str, Any]) -> tuple[str, str, list[str]]:
    """The module and the function that load such a library, and the packages that they need."""
    dtypes = {p.dtype for one in signatures(description).values() for p in one.parameters}
    needs = ["numpy", *["ml_dtypes"] * bool(dtypes & {"bfloat16", *NARROW_DTYPES})]
    if not (text := described_text(description)):
        return "runtime.module", "load_module", needs
    if "speech" in json.loads(text):
        return "text", "load_transcriber", [*needs, "tokenizers", "av"]
    return "text", "load", [*needs, "tokenizers", "jinja2"]


def _requirements() -> dict[str, str]:
    """The versions that tensorsmith itself asks for."""
    lines = (line.partition(";")[0].strip() for line in metadata.requires("tensorsmith") or ())
    return {re.split(r"[^\w-]", line)[0].replace("-", "_"): line for line in lines}


def _metadata(name: str, version: str, needs: list[str]) -> str:
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Python: {metadata.metadata('tensorsmith')['Requires-Python']}"]
    return "\n".join([*fields, *(f"Requires-Dist: {_requirements()[one]}" for one in needs), ""])


def _runtime(name: str, *parts: str) -> Iterator[tuple[str, str]]:
    """Under the package's own name, copies of any versions can share a process."""
    root = Path(__file__).parents[1]
    yield f"{name}/_run/__init__.py", f'"""From tensorsmith {__version__}, under Apache-2.0."""\n'
    for path in sorted(path for part in parts for path in (root / part).glob("*.py")):
        text = path.read_text(encoding="utf-8")
        text = re.sub(r"^( *from )tensorsmith\b", rf"\1{name}._run", text, flags=re.MULTILINE)
        yield f"{name}/_run/{path.relative_to(root).as_posix()}", text


def _add(wheel: ZipFile, place: str, source: BinaryIO, method: int = ZIP_DEFLATED) -> str:
    """Gives its line in the record."""
    entry, digest = ZipInfo(place), hashlib.sha256()
    entry.compress_type, entry.external_attr = method, 0o100644 << 16
    entry.file_size = source.seek(0, 2)
    source.seek(0)
    with wheel.open(entry, "w") as stored:
        while chunk := source.read(1 << 22):
            digest.update(chunk)
            stored.write(chunk)
    code = base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode()
    return f"{place},sha256={code},{entry.file_size}\n"
