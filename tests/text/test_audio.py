"""Audio files become one channel at the rate that is asked for, or an error that says why not."""

import sys
import wave

import numpy as np
import pytest
from PIL import Image
from text.tiny import write_audio

import tensorsmith as ts
from tensorsmith.text.audio import read_audio


def tone(rate, hertz=440):
    return np.sin(np.arange(rate) * (2 * np.pi * hertz / rate)) / 2


def amplitudes(samples):
    """For each multiple of 4 Hz, in a quarter of a second from the middle."""
    return np.abs(np.fft.rfft(samples[6000:10000])) / 2000


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100, 48000])
@pytest.mark.parametrize("channels", [1, 2, 6])
def test_channels_are_averaged_and_resampled(rate, channels, tmp_path):
    path = write_audio(tmp_path / "a.wav", [tone(rate), *np.zeros((channels - 1, rate))], rate)
    found = read_audio(path, 16000)
    assert (found.dtype, found.shape) == (np.float32, (16000,))
    np.testing.assert_allclose(found[99:-99], tone(16000)[99:-99] / channels, atol=1e-3)


def test_what_is_too_high_leaves_no_alias(tmp_path):
    path = write_audio(tmp_path / "a.wav", tone(48000, 12000), 48000)
    assert amplitudes(read_audio(path, 16000)).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.flac", "flac"), ("a.mp3", "mp3"), ("a.ogg", "libopus"), ("a.m4a", "aac")],
)
def test_formats(name, codec, tmp_path):
    found = read_audio(write_audio(tmp_path / name, [tone(48000)] * 2, 48000, codec), 16000)
    assert len(found) == pytest.approx(16000, abs=400)
    assert amplitudes(found)[110] == pytest.approx(0.5, abs=0.03)


def test_the_rate_may_change_on_the_way(tmp_path):
    parts = [write_audio(tmp_path / f"{n}.aac", tone(n), n, "aac") for n in (22050, 44100)]
    (path := tmp_path / "both.aac").write_bytes(b"".join(part.read_bytes() for part in parts))
    found = read_audio(path, 16000)
    for half in np.array_split(found, 2):
        assert amplitudes(half)[110] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("samples", [[], [8192], [8192, -16384, 0]])
def test_few_samples(samples, tmp_path):
    with wave.open(str(path := tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.int16(samples).tobytes())
    assert read_audio(path, 16000).tolist() == [x / 32768 for x in samples]


def test_what_is_no_audio_is_refused(tmp_path):
    whole = write_audio(tmp_path / "a.flac", tone(48000), 48000).read_bytes()
    contents = {
        "empty.wav": b"",
        "words.mp3": b"This is no audio.",
        "header.flac": whole[:20],
        "cut.flac": whole[:-4000],
        "list.txt": b"ffconcat version 1.0\nfile a.flac\n",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ts.Error, match=f"cannot read .*{name} as audio"):
            read_audio(tmp_path / name, 16000)
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    with pytest.raises(ts.Error, match=r"a\.png has no audio"):
        read_audio(tmp_path / "a.png", 16000)
    with pytest.raises(FileNotFoundError):
        read_audio(tmp_path / "none.wav", 16000)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "tensorsmith.text.audio")
    with pytest.raises(ts.Error, match="the `audio` extra"):
        __import__("tensorsmith.text.audio")
