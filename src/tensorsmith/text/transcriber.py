"""Speech to text with a compiled Whisper: greedy, and a window at a time, as in transformers."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, LibraryError
from tensorsmith.common.files import StrPath
from tensorsmith.runtime.function import Function
from tensorsmith.runtime.module import Module, load_module
from tensorsmith.text.cache import Cache
from tensorsmith.text.model import text_metadata
from tensorsmith.text.sampling import likeliest
from tensorsmith.text.session import Session
from tensorsmith.text.timestamps import Timestamps

Audio: TypeAlias = StrPath | ArrayLike
_Floats: TypeAlias = NDArray[np.float32]
_RANGE = 2  # Features reach 80 dB below the loudest.


def load_transcriber(path: StrPath, *, threads: int | None = None) -> Transcriber:
    """Load a library that was compiled from Whisper."""
    return Transcriber(load_module(path, threads=threads))


class Transcriber:
    """Has a `name`, the codes of its `languages`, and a `rate`. Threads may share it.

    Audio is the path of a file, or one channel of floats from -1 to 1, `rate` of them a second.
    """

    def __init__(self, module: Module) -> None:
        about = json.loads(text_metadata(module) or "{}")
        if "speech" not in about or "tokenizer" not in module.functions:
            hint = "compile one from openai/whisper-tiny, or another Whisper with its tokenizer"
            raise LibraryError("this library does not transcribe speech", hint=hint)
        from tensorsmith.text.tokenizer import Tokenizer

        self._module, self._tokenizer = module, Tokenizer(module["tokenizer"]())
        self._about = facts = SimpleNamespace(**about, **about["speech"])
        self._times = Timestamps(facts.no_timestamps + 1, facts.stop_tokens[0], facts.latest_start)
        self._frames = _length(module["encode"])
        self.name: str = facts.name
        self.rate: int = facts.rate
        self.languages: list[str] = sorted(facts.languages) or ["en"]

    def __repr__(self) -> str:
        return f"<tensorsmith.text.Transcriber {self.name!r}>"

    def transcribe(
        self, audio: Audio, *, language: str | None = None, task: str | None = None
    ) -> str:
        """What is said. The `language` is detected if it is None. The `task` "translate" gives
        English."""
        return "".join(self.stream(audio, language=language, task=task))

    def stream(
        self, audio: Audio, *, language: str | None = None, task: str | None = None
    ) -> Iterator[str]:
        """The same text, in a piece for each window. That is heard when its piece is asked for."""
        language, task = language or self._about.language, task or self._about.task
        self._require("language", language, self.languages)
        self._require("task", task, [*self._about.tasks] or ["transcribe"])
        samples = self._samples(audio)
        return self._pieces(self._features(samples), language, task) if len(samples) else iter(())

    def detect_language(self, audio: Audio) -> str:
        """The code of the language in which the audio begins."""
        return self._language(self._hear(self._features(self._samples(audio))))

    def _require(self, kind: str, name: str | None, known: list[str]) -> None:
        if name is not None and name not in known:
            hint = f"it has {', '.join(known)}"
            raise ArgumentError(f"{self.name} has no {kind} {name!r}", hint=hint)

    def _samples(self, audio: Audio) -> _Floats:
        if isinstance(audio, str | os.PathLike):
            from tensorsmith.text.audio import read_audio

            return read_audio(audio, self.rate)
        if (samples := np.asarray(audio)).ndim != 1 or samples.dtype.kind != "f":
            found = f"{samples.dtype}{list(samples.shape)}"
            raise ArgumentTypeError(f"audio is a path, or one channel of floats, got {found}")
        return samples.astype(np.float32, copy=False)

    def _features(self, samples: _Floats) -> _Floats:
        """The log-mel spectrogram, of at least one window."""
        spectrogram, step = self._module["spectrogram"], self._frames * self._about.hop
        size, frames = _length(spectrogram), max(len(samples), step) // self._about.hop
        if len(samples) < step:
            samples = _filled(samples, step)
        # A frame is centred on its time.
        samples = np.pad(samples, (size - step + self._about.hop) // 2, "reflect")
        windows = (_filled(samples[at:], size) for at in range(0, frames * self._about.hop, step))
        features = np.concatenate([spectrogram(window) for window in windows])[:frames]
        if not np.isfinite(loudest := features.max()):
            raise ArgumentError("the audio has samples that are NaN, infinite or far beyond 1")
        return features.clip(loudest - _RANGE)

    def _pieces(self, features: _Floats, language: str | None, task: str) -> Iterator[str]:
        facts, is_timed = self._about, self._about.always_timed or len(features) > self._frames
        while len(features):
            heard, prompt = self._hear(features), [facts.start]
            if facts.languages:
                language = language or self._language(heard)
                prompt += facts.languages[language], facts.tasks[task]
            tokens = self._decode(heard, prompt if is_timed else [*prompt, facts.no_timestamps])
            tokens, end = self._times.whole_phrases(tokens)
            yield self._tokenizer.decode([token for token in tokens if token < self._times.zero])
            features = features[(end or facts.positions) * self._frames // facts.positions :]

    def _hear(self, features: _Floats) -> Session:
        """A session that holds the first pages of a new cache, with the first window in them."""
        cache = Cache(self._module["main"], self._about.page_tokens, self._about.context)
        cache.extend((heard := Session(cache))._pages, self._about.positions)
        self._module["encode"](_filled(features, self._frames), *cache._layers, *cache._layers)
        return heard

    def _language(self, heard: Session) -> str:
        if not (tokens := self._about.languages):
            return "en"
        logits = Session(heard._cache).feed([self._about.start])
        return max(self.languages, key=lambda code: logits[tokens[code]])

    def _decode(self, heard: Session, prompt: list[int]) -> list[int]:
        facts, session, tokens = self._about, Session(heard._cache), list[int]()
        while len(prompt) + len(tokens) < facts.context:
            logits = session.feed(tokens[-1:] or prompt)
            logits[facts.suppressed + ([] if tokens else facts.suppressed_first)] = -np.inf
            if prompt[-1] != facts.no_timestamps:
                self._times.constrain(logits, tokens)
            if (token := likeliest(logits)) in facts.stop_tokens:
                break
            tokens.append(token)
        return tokens


def _length(function: Function) -> int:
    return int((function.inputs[0].shape or ())[0])


def _filled(x: _Floats, length: int) -> _Floats:
    """The first rows of `x`, and then zeros."""
    result = np.zeros((length, *x.shape[1:]), np.float32)
    result[: len(x)] = x[:length]
    return result
