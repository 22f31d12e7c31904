"""Language models against llama.cpp: compiling, speed, and divergence from the unrounded model.

python benchmarks/language_models.py [smol | llama-1b | FOLDER]... [--weights q4] [--cases new]

With `--cpu x86-64-v3`, point LLAMA_CPP_LIB_PATH at llama.cpp's libraries as built with
`-DGGML_NATIVE=OFF`, which stop at AVX2.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import llama_peer
import numpy as np
from compile_time import compile_once
from models import FOLDER
from timing import Worker, print_table, serve, speed_up

SMOL, SEEDED = "smol", "llama-1b"
KEPT = FOLDER / "language-models"
PROMPT, DEPTH, PIECES = 512, 2048, 4
CASES = {"prompt": f"Prompt of {PROMPT}", "new": "New", "deep": f"New after {DEPTH:,}"}
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def once(path: Path, write: Callable[[Path], object]) -> Path:
    """`path`, written if it is missing. An interrupted run leaves no half of it."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(draft := Path(scratch, path.name))
            draft.replace(path)
    return path


def write_seeded(folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_1B), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    # Compiling needs a tokenizer, and Llama's own is behind a licence form.
    for file in checkpoint(SMOL).glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)


def checkpoint(model: str) -> Path:
    if model == SMOL:
        from huggingface_hub import snapshot_download

        files = ["*config.json", "tokenizer.json", "model.safetensors"]
        return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
    return once(KEPT / SEEDED, write_seeded) if model == SEEDED else Path(model).resolve()


def write_reference(source: Path, ids: Path, path: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.inference_mode():
        np.save(path, [model(torch.tensor(one[None])).logits[0].numpy() for one in np.load(ids)])


def write_ids(source: Path, words: str, path: Path) -> None:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(source)(words, verbose=False).input_ids[: PIECES * PROMPT]
    if len(ids) < PIECES * PROMPT:
        raise SystemExit(f"the text has {len(ids)} tokens, and {PIECES * PROMPT} are needed")
    np.save(path, np.reshape(ids, (PIECES, PROMPT)))


def english() -> str:
    """Prose from Python's reference manual, with its lines unwrapped."""
    pages = "\n\n".join(topics[name] for name in ("objects", "execmodel", "types"))
    return "\n\n".join(" ".join(one.split()) for one in pages.split("\n\n") if one.endswith("."))


class Contest:
    """One model in one format, and each side's file."""

    def __init__(self, model: str, weights: str, options: argparse.Namespace) -> None:
        self.source, self.weights, self.options = checkpoint(model), weights, options
        self.name = model if model in (SMOL, SEEDED) else self.source.name
        self.label = [self.name, f"{weights}, {llama_peer.FORMATS[weights]}"]
        if not (files := sorted(self.source.glob("*.safetensors"))):
            raise SystemExit(f"{self.source} holds no safetensors file")
        # Another checkpoint of the same name must not get this one's files.
        stamp = zlib.crc32(repr([(str(one), one.stat().st_mtime) for one in files]).encode())
        self.kept = KEPT / f"{self.name}-{stamp:08x}"
        f16 = once(self.kept / "f16.gguf", partial(llama_peer.write_f16, self.source))
        self.gguf = once(self.kept / f"{weights}.gguf", partial(llama_peer.quantize, f16, weights))
        stem = "-".join(filter(None, [self.name, weights, options.cpu]))
        self.library = options.libraries / f"{stem}.so"

    def compile(self) -> list[str]:
        arguments = [self.source, "--weights", self.weights]
        arguments += ["--cpu", self.options.cpu] if self.options.cpu else []
        self.library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.library.parent) as scratch:
            seconds, peak = compile_once(Path(__file__).parents[1], arguments, Path(scratch))
            Path(scratch, "model.so").replace(self.library)
        size = sum(file.stat().st_size for file in self.source.glob("*.safetensors"))
        return [self.name, self.weights, f"{size / 1e6:.0f}", f"{peak / 1e6:.0f}", f"{seconds:.1f}"]

    def start(self, stack: ExitStack, path: Path, **settings: Any) -> Worker:
        worker = stack.enter_context(Worker(__file__, self.options.threads))
        worker.ask(action="load", path=str(path), threads=self.options.threads, **settings)
        return worker

    def speed(self, case: str) -> list[str]:
        options, ids = self.options, np.random.default_rng(0).integers(256, size=DEPTH).tolist()
        new = [[token] for token in ids[: options.tokens]]
        feeds = [ids[:PROMPT]] if case == "prompt" else new
        # A deep context is too slow to fill for each round, so there the rounds follow on.
        deep, tokens = case == "deep", sum(map(len, feeds))
        context = DEPTH + (options.rounds + 1) * tokens if deep else tokens
        with ExitStack() as stack:
            workers = [self.start(stack, self.gguf, context=context, flash=on) for on in (0, 1)]
            workers += [] if options.peer_only else [self.start(stack, self.library)]
            for worker in workers:
                worker.ask(action="time", feeds=[ids] * deep + feeds, reset=True)
            rounds = [
                [worker.ask(action="time", feeds=feeds, reset=not deep) for worker in workers]
                for _ in range(options.rounds)
            ]
        off, on, *ours = zip(*rounds, strict=True)
        best = on if speed_up(on, off) > 1 else off
        rates = [f"{tokens / statistics.median(times):.1f}" for times in (off, on, *ours)]
        return [*self.label, CASES[case], *rates, *(f"{speed_up(one, best):.2f}x" for one in ours)]

    def quality(self) -> Iterator[list[str]]:
        words = self.options.text.read_text() if self.options.text else english()
        kept = self.kept / f"text-{zlib.crc32(words.encode()):08x}"
        ids = once(kept / "ids.npy", partial(write_ids, self.source, words))
        logits = once(kept / "logits.npy", partial(write_reference, self.source, ids))
        # Its flash attention sums in 16 bits, so it is judged without.
        sides = {llama_peer.FORMATS[self.weights]: (self.gguf, {"context": PROMPT, "flash": False})}
        sides |= {} if self.options.peer_only else {self.weights: (self.library, {})}
        peer = None
        for label, (path, settings) in sides.items():
            with ExitStack() as stack:
                worker = self.start(stack, path, **settings)
                kl, same = worker.ask(action="judge", ids=str(ids), logits=str(logits))
            size = path.stat().st_size
            ratios = [f"{size / peer[0]:.3f}x", f"{kl / peer[1]:.2f}x"] if peer else ["", ""]
            yield [self.name, label, f"{size / 1e6:.1f}", f"{kl:.4f}", f"{same:.1%}", *ratios]
            peer = size, kl


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


class Engine:
    """What a worker does, the same for both sides."""

    def load(self, path: str, threads: int, **settings: Any) -> None:
        if path.endswith(".gguf"):
            self.session = llama_peer.Session(path, threads, **settings)
        else:
            from tensorsmith import text

            self.session = text.load(path, threads=threads).session()

    def time(self, feeds: list[list[int]], reset: bool) -> float:
        if reset:
            self.session.reset()
        start = time.perf_counter()
        for ids in feeds:
            self.session.feed(ids)
        return time.perf_counter() - start

    def judge(self, ids: str, logits: str) -> list[float]:
        """The mean KL divergence from `logits`, and how often the likeliest token is the same."""
        scores = []
        for piece, rows in zip(np.load(ids).tolist(), np.load(logits, mmap_mode="r"), strict=True):
            self.session.reset()
            for token, row in zip(piece, rows, strict=True):
                p, q = log_softmax(row), log_softmax(self.session.feed([token]))
                scores.append([np.sum(np.exp(p) * (p - q)), p.argmax() == q.argmax()])
        return np.mean(scores, axis=0).tolist()


def report(options: argparse.Namespace) -> None:
    print(f"llama.cpp on {llama_peer.features()}\n", flush=True)
    contests = [Contest(one, form, options) for one in options.models for form in options.weights]
    if not options.peer_only and (missing := [c for c in contests if not c.library.exists()]):
        columns = ["Model", "Weights", "Checkpoint, MB", "Peak, MB", "Seconds to compile"]
        print_table(columns, (contest.compile() for contest in missing))
    if cases := [case for case in options.cases if case in CASES]:
        columns = ["Model", "Weights", "Tokens a second", "llama.cpp", "With flash attention"]
        columns += [] if options.peer_only else ["tensorsmith", "Over the faster"]
        print_table(columns, (contest.speed(case) for contest in contests for case in cases))
    # Seeded weights predict nothing, so they have no quality to lose.
    if "quality" in options.cases and (trained := [c for c in contests if c.name != SEEDED]):
        columns = ["Model", "Weights", "File, MB", "KL", "Same token", "File ratio", "KL ratio"]
        print_table(columns, (row for contest in trained for row in contest.quality()))


def main() -> None:
    formats, cases = list(llama_peer.FORMATS), [*CASES, "quality"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMOL, SEEDED], help="or Llama checkpoints")
    parser.add_argument("--weights", nargs="+", choices=formats, default=formats)
    parser.add_argument("--cases", nargs="*", choices=cases, default=cases)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=32, help="new ones in each round")
    parser.add_argument("--cpu", help="compile for this processor")
    parser.add_argument("--libraries", type=Path, help="keep ours here, and use those there")
    parser.add_argument("--text", type=Path, help="to judge quality on")
    parser.add_argument("--peer-only", action="store_true")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # They would split the tables.
    with tempfile.TemporaryDirectory() as scratch:
        options.libraries = options.libraries or Path(scratch)
        report(options)


if __name__ == "__main__":
    if sys.argv[1:] == ["--worker"]:
        engine = Engine()
        serve(lambda action, **request: getattr(engine, action)(**request))
    else:
        main()
