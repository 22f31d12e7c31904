"""`tensorsmith generate`."""

from __future__ import annotations

from typing import Annotated

import typer

from tensorsmith.cli import text_flags
from tensorsmith.cli.common_flags import Threads


def command(
    library: text_flags.Library,
    prompt: Annotated[str, typer.Argument(help="The text to continue, with no chat template.")],
    max_tokens: text_flags.MaxTokens = None,
    stop: text_flags.Stop = None,
    temperature: text_flags.Temperature = None,
    top_k: text_flags.TopK = None,
    top_p: text_flags.TopP = None,
    min_p: text_flags.MinP = None,
    repetition_penalty: text_flags.RepetitionPenalty = None,
    seed: text_flags.Seed = None,
    threads: Threads = None,
) -> None:
    """Continue a text with a language model."""
    reply = text_flags.open_language_model(library, threads).generate(
        prompt,
        max_tokens=max_tokens,
        stop=stop or (),
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    text_flags.show(reply)
