"""Whisper against transformers, from samples to text. Needs espeak-ng, which does the speaking.

python benchmarks/transcription.py [--model openai/whisper-base] [--weights f32 q8] [--threads 1]
"""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from timing import Worker, print_table, serve, speed_up

RATE = 16000
STORY = """The train left the station early in the morning.
It passed through green fields and small towns on its way to the sea.
A young woman sat by the window and read a letter from her brother.
He wrote that the weather had been cold, and that the boat was ready.
At noon the train stopped, and many people got out to buy bread and coffee.
An old man told her that he had made the same journey every year.
They talked about music, about history, and about the price of fish.
In the afternoon it began to rain, and the children fell asleep.
When they arrived, the sun was going down behind the harbour.
Her brother was waiting at the gate with a big black dog.
They walked home together along the water, and had dinner in the kitchen.
The next day they would sail to the island, if the wind was right.""".splitlines()


def speak(words: str, path: Path, voice: str = "en-us") -> Path:
    subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", path, words], check=True)
    return path


def peer(name: str) -> Callable[..., str]:
    """transformers' way from samples to text, for audio of any length."""
    import transformers

    transformers.logging.set_verbosity_error()
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype="float32")

    def transcribe(samples: np.ndarray, **options: Any) -> str:
        is_long = len(samples) > processor.feature_extractor.n_samples
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole)
        tokens = model.generate(**features, **options, return_timestamps=is_long)
        return processor.decode(tokens[0], skip_special_tokens=True)

    return transcribe


@functools.cache
def engine(model: str, threads: int) -> Callable[..., str]:
    from tensorsmith import text

    is_ours = model.endswith(".so")
    return text.load_transcriber(model, threads=threads).transcribe if is_ours else peer(model)


def timed(model: str, threads: int, audio: str, language: str | None) -> tuple[float, str]:
    from tensorsmith.text.audio import read_audio

    transcribe, samples = engine(model, threads), read_audio(audio, RATE)
    start = time.perf_counter()
    words = transcribe(samples, language=language)
    return time.perf_counter() - start, words


def rows(options: argparse.Namespace, folder: Path) -> Iterator[list[object]]:
    import tensorsmith as ts
    from tensorsmith.text.audio import read_audio

    libraries = [str(folder / f"{weights}.so") for weights in options.weights]
    for weights, library in zip(options.weights, libraries, strict=True):
        ts.compile(options.model, weights=weights).export_library(library)
    with Worker(__file__, options.threads) as theirs, Worker(__file__, options.threads) as ours:
        engines = [(theirs, options.model), *((ours, library) for library in libraries)]
        # To detect the language, transformers runs its encoder once more.
        for sentences, language in ((1, None), (1, "en"), (5, "en"), (len(STORY), "en")):
            audio = speak(" ".join(STORY[:sentences]), folder / "speech.wav")
            case = {"threads": options.threads, "audio": str(audio), "language": language}
            rounds = [
                [worker.ask(model=model, **case) for worker, model in engines]
                for _ in range(1 + options.rounds)
            ]
            (base, wanted), *others = (zip(*x, strict=True) for x in zip(*rounds[1:], strict=True))
            row = [f"{len(read_audio(audio, RATE)) / RATE:.0f} s", language or "detected"]
            row.append(f"{statistics.median(base):.2f} s")
            for seconds, words in others:
                note = "" if words == wanted else ", other text"
                row.append(
                    f"{statistics.median(seconds):.2f} s, {speed_up(seconds, base):.1f}x{note}"
                )
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--weights", nargs="+", default=["f32", "f16", "q8"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            ["Audio", "Language", "transformers", *options.weights], rows(options, Path(folder))
        )


if __name__ == "__main__":
    serve(timed) if sys.argv[1:] == ["--worker"] else main()
