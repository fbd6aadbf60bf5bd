"""Words' times, from where the alignment heads looked as each token was chosen."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from plancha.cooperation import checkpoint
from plancha.text.tokenizer import Tokenizer
from plancha.weights.formats import Floats

_UNSPACED = {"ja", "lo", "my", "th", "yue", "zh"}
_MEDIAN_FRAMES = 7


def token_frames(queries: Floats, keys: Floats, head_dim: int, frames: int) -> list[int]:
    """Where each token begins, among the frames that the recording fills."""
    affinities = np.zeros((len(queries), frames))
    for first in range(0, keys.shape[1], head_dim):
        checkpoint()
        head = slice(first, first + head_dim)
        scores = np.einsum("td,fd->tf", queries[:, head], keys[:, head]) * head_dim**-0.5
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights = (weights / weights.sum(axis=1, keepdims=True))[:, :frames]
        weights = (weights - weights.mean(axis=0)) / weights.std(axis=0).clip(min=1e-30)
        reach = _MEDIAN_FRAMES // 2
        padded = np.pad(weights, [(0, 0), (reach, reach)], "reflect")
        affinities += np.sort(sliding_window_view(padded, _MEDIAN_FRAMES, axis=1))[..., reach]
    return _warp(affinities)


def split_words(tokens: Sequence[int], tokenizer: Tokenizer, language: str) -> Iterator[range]:
    """Each word's places. Where no spaces are written, a word is the fewest whole characters."""
    first = 0
    for at, token in enumerate(tokens):
        piece = tokenizer.token_bytes(token)
        begins_character = not 0x80 <= piece[0] < 0xC0 if piece else False
        if at and (begins_character if language in _UNSPACED else piece.startswith(b" ")):
            yield range(first, at)
            first = at
    yield range(first, len(tokens))


def _warp(affinities: np.ndarray) -> list[int]:
    """Dynamic time warping: the path of the most affinity that never goes back."""
    tokens, frames = affinities.shape
    best = np.full((tokens + 1, frames + 1), -np.inf)
    best[0, 0] = 0
    for token, row in enumerate(affinities):
        # The path enters a row at some frame, and then runs along it.
        entries, sums = np.maximum(best[token, :-1], best[token, 1:]), row.cumsum()
        best[token + 1, 1:] = np.maximum.accumulate(entries - (sums - row)) + sums
    starts, frame = [], frames
    for token in range(tokens, 0, -1):
        while best[token, frame - 1] > best[token - 1, frame - 1 : frame + 1].max():
            frame -= 1
        starts.append(frame - 1)
        frame -= int(best[token - 1, frame - 1] >= best[token - 1, frame])
    return starts[::-1]
