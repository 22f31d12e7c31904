"""What the commands for language models share: their options, and how they show a reply."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from tensorsmith import text
from tensorsmith.cli.opening import open_library

Library = Annotated[Path, typer.Argument(help="A language model's library.", readable=False)]
MaxTokens = Annotated[int | None, typer.Option(help="End a reply after so many tokens.")]
Stop = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End a reply before this.")]
Temperature = Annotated[
    float | None, typer.Option(help="0 takes the likeliest token.  [default: the model's, or 0.7]")
]
TopK = Annotated[int | None, typer.Option(help="Draw from so many of the likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Draw from the likeliest that add up to this.")]
MinP = Annotated[
    float | None, typer.Option(help="Leave out tokens below this share of the likeliest.")
]
RepetitionPenalty = Annotated[
    float | None, typer.Option(help="Above 1, tokens that have occurred are less likely.")
]
Seed = Annotated[int | None, typer.Option(help="Draw the same tokens each time.")]

_CONTROLS = {*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")}
_ESCAPED = {code: repr(chr(code))[1:-1] for code in _CONTROLS}


def open_language_model(path: Path, threads: int | None, context: int | None = None) -> text.Model:
    return text.Model(open_library(path, threads, None), context=context)


def show(pieces: Iterable[str]) -> None:
    """A model may write anything, and must not command a terminal. A pipe gets the exact text."""
    escaped = _ESCAPED if sys.stdout.isatty() else {}
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        for piece in pieces:
            print(piece.translate(escaped), end="", flush=True)
    finally:
        print(flush=True)
