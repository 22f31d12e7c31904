"""How commands show names, sizes and progress."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def printable(text: str) -> str:
    """`text` on one line. Names come from files, and must not reach a terminal as control codes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def format_threads(count: int) -> str:
    """TVM's servers do not tell, which is 0."""
    return f"{count} thread(s)" if count else "the server's threads"


@contextmanager
def showing_progress(*, quiet: bool = False) -> Iterator[Callable[[str, int, int], None]]:
    """A progress callback: a bar on a terminal, and a line per stage anywhere else."""
    if quiet or not sys.stderr.isatty():
        seen: set[str] = set()

        def announce(stage: str, done: int, total: int) -> None:
            if not quiet and stage not in seen:
                seen.add(stage)
                print(f"{stage}...", file=sys.stderr, flush=True)

        yield announce
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(compact=True),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=1)

        def show(stage: str, done: int, total: int) -> None:
            if stage != bar.tasks[0].description:
                bar.reset(task, description=stage, total=total)
            bar.update(task, completed=done, total=total)

        yield show
