"""Decoding recordings, cutting them, and their spectra."""

import io
import socket
import tracemalloc

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from plancha import RequestError
from plancha.media.audio import Recording
from plancha.media.spectra import log_mel
from plancha.media.windows import Window, cut_windows
from plancha.transcription.segments import without_repeats
from tests.support.sound import RATE, decoded, recorded, silence
from tests.support.vision import encoded, picture


def noise(seconds, size=0.1):
    return np.random.default_rng(0).normal(0, size, int(seconds * RATE)).astype(np.float32)


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("seconds", [0.01, 7.3, 30])
def test_spectra_are_those_of_transformers(bins, seconds):
    samples = noise(seconds) * np.sin(np.arange(int(seconds * RATE), dtype=np.float32) / 900)
    theirs = WhisperFeatureExtractor(bins)(samples, sampling_rate=RATE).input_features[0]
    np.testing.assert_allclose(log_mel(samples, 3000, bins), theirs.T, atol=1e-4)


def test_windows_end_in_pauses_and_lose_no_sample():
    pause = noise(0.4, 0.001)
    samples = np.concatenate([noise(26), pause, noise(24.5), pause, noise(40)])
    windows = list(cut_windows(np.array_split(samples, 77), 30 * RATE))
    assert np.array_equal(np.concatenate([each.samples for each in windows]), samples)
    assert 26 < windows[0].end < 26.4 and 50.9 < windows[1].end < 51.3
    assert all(each.end - each.start <= 30 for each in windows)


def test_a_long_recording_takes_only_a_windows_memory():
    file = io.BytesIO(recorded(silence(1200 / 2), "flac", 8000, source_rate=8000))
    tracemalloc.start()
    try:
        ends = [each.end for each in cut_windows(Recording(file, 1200).samples(), 30 * RATE)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert ends[-1] == 1200 and peak < 16 << 20


def test_a_hiss_or_a_hum_is_steady_and_syllables_in_it_are_not():
    hum = np.sin(np.arange(5 * RATE) * 2 * np.pi * 50 / RATE).astype(np.float32)
    syllables = noise(5)[::-1] * (np.arange(5 * RATE) // 3000 % 2) * 1.5
    assert Window(0, noise(5)).is_steady and Window(0, hum).is_steady
    assert not Window(0, noise(5) + syllables).is_steady
    assert Window(0, silence(5) + 0.3).is_silent and not Window(0, noise(5, 0.002)).is_silent


def test_a_loop_is_kept_once():
    assert without_repeats([1, 2, *[3, 4, 5] * 9, 3]) == 5
    assert without_repeats([1, 2, 2, 3, 3]) == 5


def test_a_recording_that_is_too_long_is_refused_whatever_its_header_says():
    with pytest.raises(RequestError, match="longer than 9 seconds"):
        Recording(io.BytesIO(recorded(silence(10))), 9)
    # Files that are joined end to end keep the first one's header.
    first, second = recorded(noise(5), "mp3", 16_000), recorded(noise(5), "mp3", 16_000)
    assert len(decoded(first + second)) >= 10 * RATE
    with pytest.raises(RequestError, match="longer than 9 seconds"):
        decoded(first + second, 9)


@pytest.mark.parametrize(
    "content", [b"", b"RIFF", b"plain words " * 99, encoded(picture())], ids=len
)
def test_what_is_no_recording_is_refused(content):
    with pytest.raises(RequestError, match=r"not a recording|no sound track"):
        decoded(content)


def test_a_playlist_opens_no_other_file_or_address(tmp_path, monkeypatch):
    (tmp_path / "other.mp3").write_bytes(recorded(noise(1), "mp3"))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for place in (
            "other.mp3",
            tmp_path / "other.mp3",
            f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3",
        ):
            for playlist in (
                f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{place}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile {place}\n",
            ):
                with pytest.raises(RequestError):
                    decoded(playlist.encode())
        with pytest.raises(BlockingIOError):
            listener.accept()
