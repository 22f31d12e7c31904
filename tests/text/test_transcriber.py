"""Whisper's library gives transformers' text."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from bindings.programs import ROOT
from support import normal, tool
from text.tiny import START, make_whisper, write_audio
from transcription import STORY, peer, speak

import tensorsmith as ts
from tensorsmith import text
from tensorsmith.measure.checking.peers import open_check
from tensorsmith.text.audio import read_audio

pytestmark = pytest.mark.slow
NAME = "openai/whisper-tiny"
SPANISH = "Buenos días, señoras y señores. Hoy hace muy buen tiempo en la ciudad de Madrid."
GERMAN = "Guten Morgen, meine Damen und Herren. Heute ist das Wetter in Berlin sehr schön."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    ts.compile(NAME).export_library(folder / "whisper.so")
    make_whisper(folder / "seeded.so")
    return folder


@pytest.fixture(scope="module")
def whisper(folder):
    return text.load_transcriber(folder / "whisper.so", threads=1)


@pytest.fixture(scope="module")
def theirs():
    return peer(NAME)


@pytest.fixture
def spoken(tmp_path):
    tool("espeak-ng")
    return lambda words, voice="en-us": read_audio(speak(words, tmp_path / "a.wav", voice), 16000)


def test_long_speech(whisper, theirs, spoken):
    first, second = whisper.stream(samples := spoken(" ".join(STORY[:9])))
    assert first + second == theirs(samples)
    assert first.startswith(" The train left the station early in the morning.")
    assert "the sun was going down" in second


def test_other_languages(whisper, theirs, spoken):
    assert whisper.detect_language(samples := spoken(SPANISH, "es")) == "es"
    assert (found := whisper.transcribe(samples)) == theirs(samples)
    assert found.startswith(" Buenos días, señoras y señores.")
    samples, options = spoken(GERMAN, "de"), {"language": "de", "task": "translate"}
    assert "meine Damen und Herren" in whisper.transcribe(samples, language="de")
    assert whisper.transcribe(samples, **options) == theirs(samples, **options)


def test_silence_and_nothing(whisper, theirs):
    assert whisper.transcribe([0.0]) == whisper.transcribe(np.zeros(480_001)) == theirs(np.zeros(9))
    assert whisper.transcribe([]) == ""


def test_the_command_imports_no_framework(folder, spoken, tmp_path):
    stereo = [np.repeat(spoken(STORY[0]), 3)] * 2
    audio = write_audio(tmp_path / "a.mp3", stereo, 48000, "mp3")
    command = [sys.executable, "-X", "importtime", "-m", "tensorsmith", "transcribe"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run(
        [*command, folder / "whisper.so", audio], env=environment, capture_output=True, text=True
    )
    assert done.stdout == f"{STORY[0]}\n"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"av", "torch", "transformers", "tensorsmith.compiler.lang"} == {"av"}


@pytest.mark.parametrize(("weights", "tolerance"), [(None, 1e-3), ("q8", 0.3)])
def test_features_and_logits(folder, weights, tolerance):
    """Of a checkpoint in float16, with more layers in its decoder than in its encoder."""
    library = make_whisper(folder / "q8.so", weights=weights) if weights else folder / "seeded.so"
    ours, samples = text.load_transcriber(library), normal(70_123) / 8
    samples[40_000:] *= 1e-5
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder / "seeded")
    wanted = extractor(samples, truncation=False, sampling_rate=16000, return_tensors="pt")
    features = wanted.input_features
    np.testing.assert_allclose(found := ours._features(samples), features[0].T, atol=1e-4)
    read = transformers.WhisperForConditionalGeneration.from_pretrained
    model, tokens = read(folder / "seeded", dtype=torch.float32), [START, *range(69)]
    logits = model(features[..., :200], decoder_input_ids=torch.tensor([tokens])).logits[0].detach()
    heard = ours._hear(found)
    session = text.Session(heard._cache)
    for stop in (3, 4, 63, 64, 65, 70):
        last = session.feed(tokens[len(session.tokens) : stop])
        np.testing.assert_allclose(last, logits[stop - 1], atol=tolerance)


def test_windows_of_a_model_that_never_stops_in_threads(folder):
    ours = text.load_transcriber(folder / "seeded.so", threads=1)
    clips = [normal(length, seed=length) / 8 for length in (5, 32_000, 32_160, 90_000)]
    with ThreadPoolExecutor(2) as pool:
        found = [*pool.map(ours.transcribe, clips)]
    assert found == [*map(peer(folder / "seeded"), clips)]
    assert len(set(found)) == len(clips)
    assert ours.languages == [ours.detect_language(clips[0])] == ["en"]


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        ([0.0], {"language": "de"}, "seeded has no language 'de'; it has en"),
        ([0.0], {"task": "translate"}, "no task 'translate'; it has transcribe"),
        (np.zeros((2, 9)), {}, r"one channel of floats, got float64\[2, 9\]"),
        (np.zeros(9, np.int16), {}, "one channel of floats, got int16"),
        ([0.0, np.nan], {}, "NaN, infinite or far beyond 1"),
        ([0.0, np.inf], {}, "NaN, infinite or far beyond 1"),
        ([0.0, 1e30], {}, "NaN, infinite or far beyond 1"),
    ],
)
def test_bad_arguments(folder, audio, options, message):
    with pytest.raises(ts.Error, match=message):
        text.load_transcriber(folder / "seeded.so").stream(audio, **options)


def test_it_passes_check(folder):
    library = ts.load_module(folder / "seeded.so")
    assert open_check(folder / "seeded", ts.compile, library).run({}, {}).agrees


def test_the_other_kind_of_library_is_refused(folder):
    with pytest.raises(ts.Error, match="use `tensorsmith transcribe`"):
        text.load(folder / "seeded.so")
    (graph := ts.Graph()).output("y", -graph.input("x", [1]))
    with pytest.raises(ts.Error, match="does not transcribe speech"):
        text.Transcriber(ts.compile(graph))


def test_an_outdated_checkpoint_is_refused(folder, tmp_path):
    old = shutil.copytree(folder / "seeded", tmp_path / "old")
    (old / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": START}))
    with pytest.raises(ts.Error, match="lacks no_timestamps_token_id"):
        ts.compile(old)
