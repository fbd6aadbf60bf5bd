"""What a window's tokens say, and when."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from plancha.engine.hearing import WindowRequest
from plancha.media.windows import Window
from plancha.text.tokenizer import Tokenizer

FRAME_SECONDS = 0.02
# These three are the thresholds of Whisper's paper.
_LOOPING_RATIO = 2.4
_DOUBTFUL_LOGPROB = -1.0
_NO_SPEECH = 0.6


class Word(NamedTuple):
    word: str  # with the space before it, if it has one
    start: float
    end: float


@dataclass(frozen=True)
class Segment:
    seek: int  # where its window starts, in hundredths of a second
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    words: list[Word] = field(default_factory=list)


class Phrase(NamedTuple):
    """A run of text between timestamps."""

    places: list[int]  # in the output
    start: float
    end: float | None  # if it was closed


class Attempt:
    """One finished decoding of a window."""

    def __init__(self, request: WindowRequest, tokenizer: Tokenizer, window: Window) -> None:
        self.request, self.window, self._tokenizer = request, window, tokenizer
        self.output = request.tokens[request.prompt_length :]
        self.queries, request.queries = request.queries, []  # the request is kept, to be counted
        text = self.text(range(len(self.output))).strip().encode()
        self.compression_ratio = len(text) / len(zlib.compress(text))
        self.avg_logprob = sum(request.logprobs) / len(self.output)
        self.no_speech_prob = math.exp(request.no_speech_logprob)

    @property
    def loops(self) -> bool:
        return self.request.finish_reason == "repetition" or self.compression_ratio > _LOOPING_RATIO

    @property
    def is_doubtful(self) -> bool:
        return self.loops or self.avg_logprob < _DOUBTFUL_LOGPROB

    @property
    def heard_nothing(self) -> bool:
        return self.no_speech_prob > _NO_SPEECH and self.is_doubtful

    @property
    def resumes_at(self) -> float | None:
        """Where it opened a phrase and gave up, leaving that to a later window."""
        first, last = self.request.special.first_timestamp, self.output[-3:-1]
        is_open = self.request.finish_reason == "stop" and len(last) == 2 and min(last) >= first
        return self._time(last[-1]) if is_open else None

    def text(self, places: range | list[int]) -> str:
        tokens = (self.output[at] for at in places)
        return self._tokenizer.decode([each for each in tokens if each < self.request.special.end])

    def phrases(self) -> Iterator[Phrase]:
        special, output, start = self.request.special, self.output, self.window.start
        is_timed = output[0] >= special.first_timestamp
        for is_time, run in groupby(
            range(len(output)), lambda at: is_timed and output[at] >= special.first_timestamp
        ):
            places = list(run)
            if is_time:
                start = self._time(output[places[-1]])
            elif said := [at for at in places if output[at] < special.end]:
                closing = output[places[-1] + 1 : places[-1] + 2]
                yield Phrase(said, start, self._time(closing[0]) if closing else None)

    def segment(self, phrase: Phrase, words: list[Word]) -> Segment:
        return Segment(
            round(self.window.start * 100),
            round(phrase.start, 3),
            round(self.window.end if phrase.end is None else phrase.end, 3),
            self.text(phrase.places),
            [self.output[at] for at in phrase.places],
            self.request.params.temperature,
            self.avg_logprob,
            self.compression_ratio,
            self.no_speech_prob,
            words,
        )

    def _time(self, token: int) -> float:
        frames = token - self.request.special.first_timestamp
        return min(self.window.start + frames * FRAME_SECONDS, self.window.end)


def without_repeats(tokens: list[int]) -> int:
    """How many to keep of tokens that end in a loop, so that it is said once."""
    kept = len(tokens)
    for period in range(1, len(tokens) // 3 + 1):
        end = len(tokens)
        while end > period and tokens[end - 1] == tokens[end - 1 - period]:
            end -= 1
        if len(tokens) - end >= 2 * period:
            kept = min(kept, end)
    return kept
