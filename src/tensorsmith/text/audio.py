"""Reads audio files with PyAV, which has FFmpeg's decoders and resampler."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import FileError, MissingPackageError
from tensorsmith.common.files import StrPath, open_file

try:
    import av
except ImportError:
    raise MissingPackageError("an audio file", "av", extra="audio") from None

# A playlist would otherwise make FFmpeg open the files and addresses in it.
_NOTHING_ELSE = {"protocol_whitelist": "none"}


def read_audio(path: StrPath, rate: int) -> NDArray[np.float32]:
    """The mean of the first audio track's channels, at `rate` samples a second."""
    with open_file(path) as file:
        if not file.read(1):
            raise FileError(f"cannot read {path} as audio: the file is empty")
        file.seek(0)
        try:
            with av.open(file, "r", options=_NOTHING_ELSE, metadata_errors="ignore") as container:
                if not container.streams.audio:
                    raise FileError(f"{path} has no audio")
                pieces = _resampled(container.decode(audio=0), rate)
                return np.concatenate([np.empty(0, np.float32), *pieces])
        except av.FFmpegError as error:
            raise FileError(f"cannot read {path} as audio: {error.strerror}") from None


def _resampled(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[NDArray[np.float32]]:
    # A file that was joined from several may change its form on the way.
    for _, run in groupby(frames, lambda x: (x.format.name, x.layout.name, x.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in chain.from_iterable(map(resampler.resample, chain(run, [None]))):
            # FFmpeg's own mix would make stereo louder.
            yield frame.to_ndarray().reshape(frame.samples, -1).mean(1, np.float32)
