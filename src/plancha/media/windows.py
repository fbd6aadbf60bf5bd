"""Cutting a recording into windows that are transcribed apart, and telling sound from silence."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from plancha.media.spectra import SAMPLE_RATE
from plancha.weights.formats import Floats

_TICK = SAMPLE_RATE // 50
# Longer than the hush within a word, such as the one before a "p".
_PAUSE_TICKS = 12
_SEARCHED_SHARE = 0.2  # of a window, at its end
# A mean square of -66 dB. The quietest speech in a 16-bit recording is well above it.
_SILENCE = 2.5e-7
# Syllables raise the power far more than this over that of the pauses, even in loud noise.
_STEADY_RATIO = 2.0
_SYLLABLE_TICKS = 5


class Window(NamedTuple):
    first: int  # its first sample's place in the recording
    samples: Floats

    @property
    def start(self) -> float:
        return self.first / SAMPLE_RATE

    @property
    def end(self) -> float:
        return (self.first + len(self.samples)) / SAMPLE_RATE

    @property
    def is_silent(self) -> bool:
        return bool(_powers(self.samples, 1).max(initial=0) < _SILENCE)

    @property
    def is_steady(self) -> bool:
        """As a hiss or a hum is. Differences of samples leave out a rumble, which is unsteady."""
        powers = _powers(np.diff(self.samples), _SYLLABLE_TICKS)
        return not len(powers) or bool(powers.max() <= _STEADY_RATIO * np.quantile(powers, 0.2))

    def between(self, start: float, end: float) -> "Window":
        """By the recording's seconds."""
        low, high = (max(0, round(each * SAMPLE_RATE) - self.first) for each in (start, end))
        return Window(self.first + low, self.samples[low:high])

    def cut(self, earliest: int, latest: int) -> tuple["Window", "Window"]:
        """In the quietest pause between these samples. Of equal ones, the last."""
        powers = _powers(self.samples[earliest:latest], _PAUSE_TICKS).clip(min=_SILENCE)
        quietest = len(powers) - 1 - int(powers[::-1].argmin()) if len(powers) else 0
        at = min(latest, earliest + (quietest + _PAUSE_TICKS // 2) * _TICK)
        return Window(self.first, self.samples[:at]), Window(self.first + at, self.samples[at:])


def cut_windows(pieces: Iterable[Floats], longest: int) -> Iterator[Window]:
    rest = Window(0, np.empty(0, np.float32))
    for piece in pieces:
        rest = Window(rest.first, np.concatenate([rest.samples, piece]))
        while len(rest.samples) > longest:
            window, rest = rest.cut(int(longest * (1 - _SEARCHED_SHARE)), longest)
            yield window
    yield rest


def _powers(samples: Floats, ticks: int) -> Floats:
    """That of each run of so many ticks. A constant offset has none."""
    if len(samples) < ticks * _TICK:
        return np.empty(0, np.float32)
    each = samples[: len(samples) // _TICK * _TICK].reshape(-1, _TICK).var(axis=1)
    return np.asarray(sliding_window_view(each, ticks).mean(axis=1))
