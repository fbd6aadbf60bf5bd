"""Decoding a recording as it is read, so that its length costs no memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import IO, NoReturn

import av
import numpy as np

from plancha.cooperation import checkpoint
from plancha.errors import RequestError
from plancha.media.spectra import SAMPLE_RATE
from plancha.weights.formats import Floats

# FFmpeg's names. The others include playlists and scripts, which name further files and addresses.
_CONTAINERS = "aac,aiff,amr,asf,au,avi,caf,flac,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"
_OPTIONS = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
# Probing would decode a video's first pictures, which a small file can make huge.
_STREAM_OPTIONS = {"max_pixels": "1"}
_PIECE_SAMPLES = SAMPLE_RATE
_MAX_BROKEN_PACKETS = 16  # which hold less than half a second


class Recording:
    """The first sound track of a file, as one channel at Whisper's rate."""

    def __init__(self, file: IO[bytes], max_seconds: float) -> None:
        self._max_seconds = max_seconds
        with _decoding():
            self._container = av.open(
                _Nameless(file),
                "r",
                options=_STREAM_OPTIONS,
                container_options=_OPTIONS,
                io_open=_refuse_to_open,
                metadata_errors="ignore",
            )
        if not self._container.streams.audio:
            raise RequestError("the file has no sound track", "file")
        # It is only what the header says, and 0 if that is silent.
        self.stated_seconds = (self._container.duration or 0) / av.time_base
        self._check_length(self.stated_seconds)

    def samples(self) -> Iterator[Floats]:
        count = 0
        with _decoding(), self._container:
            for frame in self._resampled():
                checkpoint()
                self._check_length((count := count + frame.samples) / SAMPLE_RATE)
                if not np.isfinite(piece := frame.to_ndarray()[0]).all():
                    raise RequestError("the file has samples that are not numbers", "file")
                yield np.asarray(piece, np.float32)

    def _resampled(self) -> Iterator[av.AudioFrame]:
        """Files that were joined end to end may change their rate or their channels."""
        for _, alike in groupby(
            self._frames(), lambda x: (x.format.name, x.layout.name, x.sample_rate)
        ):
            resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE, _PIECE_SAMPLES)
            for frame in alike:
                frame.pts = None
                yield from resampler.resample(frame)
            yield from resampler.resample(None)

    def _frames(self) -> Iterator[av.AudioFrame]:
        """A tag in the middle of a file, or junk at its end, looks like a broken packet."""
        broken = 0
        for packet in self._container.demux(audio=0):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if (broken := broken + 1) > _MAX_BROKEN_PACKETS:
                    raise

    def _check_length(self, seconds: float) -> None:
        if seconds > self._max_seconds:
            raise RequestError(
                f"the recording is longer than {self._max_seconds:g} seconds, "
                "which is --max-audio-seconds",
                "file",
            )


class _Nameless:
    """FFmpeg would guess the format from a name, which is often wrong."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read = file.read
        if file.seekable():
            self.seek, self.tell = file.seek, file.tell


def _refuse_to_open(*_: object) -> NoReturn:
    raise RequestError("the file refers to another, which is not opened", "file")


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError) as error:
        raise RequestError(
            "the file is damaged, or is not a recording such as wav, mp3, m4a, ogg, flac or webm "
            f"({error.strerror})",
            "file",
        ) from error
