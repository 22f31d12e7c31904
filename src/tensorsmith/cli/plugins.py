"""The option `--plugin`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorsmith.errors import ArgumentError

PluginPaths = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin",
        help="Operators of your own: a folder that build_plugins installed, or a .py file.",
        readable=False,
    ),
]


def read_plugins(paths: Sequence[Path] | None, model: Path) -> dict[str, Any]:
    # PyTorch cannot load a program before its operators are registered.
    frameworks = ["tensorsmith", "torch"] if model.suffix.lower() == ".pt2" else ["tensorsmith"]
    plugins: dict[str, Any] = {}
    for path in paths or ():
        from tensorsmith.plugins import load_plugins

        manager = load_plugins(path, frameworks)["tensorsmith"]
        if twice := plugins.keys() & manager.keys():
            raise ArgumentError(f"{path} has the plugin {min(twice)!r}, and so has another")
        plugins.update(manager)
    return plugins
