"""`tensorsmith transcribe`."""

from __future__ import annotations

from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from tensorsmith import text
from tensorsmith.cli.common_flags import Threads
from tensorsmith.cli.opening import open_library
from tensorsmith.cli.text_flags import show


def command(
    library: Annotated[Path, typer.Argument(help="Whisper's library.", readable=False)],
    audio: Annotated[
        Path, typer.Argument(help="Such as a WAV, FLAC, MP3, Ogg or M4A file.", readable=False)
    ],
    language: Annotated[
        str | None,
        typer.Option(help="Its code, such as de.  [default: detected]"),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(help="transcribe, or translate into English."),
    ] = None,
    threads: Threads = None,
) -> None:
    """Write down what is said in an audio file."""
    whisper = text.Transcriber(open_library(library, threads, None))
    pieces = filter(None, whisper.stream(audio, language=language, task=task))
    show(chain([next(pieces, "").lstrip()], pieces))
