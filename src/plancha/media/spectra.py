"""Whisper's log-mel spectra."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from plancha.weights.formats import Floats

SAMPLE_RATE = 16_000
HOP = 160
_FRAME = 400
_HANN = np.hanning(_FRAME + 1)[:-1]


def log_mel(samples: Floats, frames: int, bins: int) -> Floats:
    """[frame, bin], with silence after the samples."""
    heard = min(frames, (len(samples) + _FRAME // 2) // HOP + 1)
    padded = np.pad(np.pad(samples, (0, frames * HOP - len(samples))), _FRAME // 2, "reflect")
    waves = np.fft.rfft(sliding_window_view(padded, _FRAME)[::HOP][:heard] * _HANN)
    powers, energies = (waves.real**2 + waves.imag**2).T.copy(), np.zeros((bins, frames))
    # Filters are narrow, so this beats a product of matrices, and wakes no threads of BLAS.
    for energy, (columns, weights) in zip(energies, _filters(bins), strict=True):
        energy[:heard] = (powers[columns] * weights[:, None]).sum(axis=0)
    levels = np.log10(energies.T.clip(min=1e-10).astype(np.float32, order="C"))
    return np.asarray((levels.clip(min=levels.max() - 8) + 4) / 4)


@cache
def _filters(bins: int) -> list[tuple[NDArray[np.intp], NDArray[np.float64]]]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(_FRAME, 1 / SAMPLE_RATE)
    triangles = (
        np.interp(hertz, edges[at : at + 3], [0, 2 / (edges[at + 2] - edges[at]), 0])
        for at in range(bins)
    )
    return [(np.flatnonzero(each), each[each != 0]) for each in triangles]
