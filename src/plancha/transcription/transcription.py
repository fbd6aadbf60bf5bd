"""One recording's transcription. Its windows are independent, so they are batched like requests."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from plancha.backends.batch import Memory
from plancha.engine.hearing import WindowRequest, bits
from plancha.engine.params import SamplingParams
from plancha.errors import RequestError, brief
from plancha.media.windows import Window, cut_windows
from plancha.text.choice import Choice
from plancha.text.generator import Generator
from plancha.text.streams import Streams
from plancha.transcription.listener import Listener
from plancha.transcription.segments import (
    FRAME_SECONDS,
    Attempt,
    Phrase,
    Segment,
    Word,
    without_repeats,
)
from plancha.transcription.words import split_words, token_frames
from plancha.weights.formats import Floats

_WARMER = 0.2  # at each new attempt
_LOOP = {"max_pattern_size": 32, "min_count": 10}
# A recording has this many windows at the tower: enough to keep it busy, and few to wait behind.
_WINDOWS_AHEAD = 2
# No window is made of less, so that cutting and resuming come to an end.
_LEAST_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class Wishes:
    task: str = "transcribe"
    language: str | None = None
    prompt: str = ""
    temperature: float = 0.0
    seed: int = 0
    is_timed: bool = False
    has_words: bool = False
    is_awaited: bool = False  # whether someone is reading along, and wants the first words soon


class Transcription:
    def __init__(
        self,
        generator: Generator,
        listener: Listener,
        streams: Streams,
        wishes: Wishes,
        aside: Callable[..., Awaitable[Any]] = asyncio.to_thread,
    ) -> None:
        self._generator, self._listener, self._streams = generator, listener, streams
        self.wishes, self._aside, self._special = wishes, aside, listener.hearing.tokens
        self.language = self._checked_language()
        self.seconds = 0.0  # of the recording that are done
        self.choices: list[Choice] = []
        self._earlier = self._earlier_text()
        self._turns, self._detecting = asyncio.Semaphore(_WINDOWS_AHEAD), asyncio.Lock()

    async def run(self, samples: Iterable[Floats]) -> AsyncGenerator[list[Segment], None]:
        """Each window's segments, in order."""
        windows = cut_windows(samples, self._listener.hearing.window_samples)
        pending: deque[tuple[float, asyncio.Task[list[Segment]]]] = deque()
        is_reading, most = True, len(self._listener.hearing.memories) + _WINDOWS_AHEAD
        try:
            while is_reading or pending:
                if is_reading and len(pending) < most and not (pending and pending[0][1].done()):
                    # Reading far ahead would only delay the first words.
                    async with self._turns:
                        window = await self._aside(next, windows, None)
                    if is_reading := window is not None:
                        pending.append((window.end, asyncio.create_task(self._segments(window))))
                        await asyncio.sleep(0)
                else:
                    segments = await pending[0][1]
                    self.seconds = pending.popleft()[0]
                    yield segments
        finally:
            for _, task in pending:
                task.cancel()
            await asyncio.gather(*(task for _, task in pending), return_exceptions=True)

    async def _segments(self, window: Window) -> list[Segment]:
        if window.is_silent or window.is_steady:
            return []
        attempt, keys = await self._listen(window)
        if attempt.heard_nothing:
            return []
        can_halve = window.end - window.start >= 4 * _LEAST_SECONDS
        if can_halve and (attempt.loops or attempt.request.finish_reason == "length"):
            size = len(window.samples)
            first, second = window.cut(size // 3, size * 2 // 3)
            return await self._segments(first) + await self._segments(second)
        segments: list[Segment] = await self._aside(self._read, attempt, keys)
        rest = attempt.resumes_at
        if rest and window.start + _LEAST_SECONDS <= rest <= window.end - _LEAST_SECONDS:
            segments += await self._segments(window.between(rest, window.end))
        return segments

    async def _listen(self, window: Window) -> tuple[Attempt, Floats]:
        async with AsyncExitStack() as held:
            async with self._turns:
                memory = await held.enter_async_context(self._listener.memory())
                keys = await self._listener.hear(window.samples, memory)
            if window.first or not self.wishes.is_awaited:
                await self._listener.gather()
            await self._detect_language(memory)
            return await self._best_attempt(window, memory), keys

    async def _detect_language(self, memory: Memory) -> None:
        """Windows come here in order, so it is the first with sound that decides."""
        async with self._detecting:
            if not self.language:
                languages = self._special.languages
                params, only = SamplingParams(temperature=0, max_tokens=1), bits(languages.values())
                request = await self._decode([self._special.start], params, memory, only=only)
                self.language = next(x for x in languages if languages[x] == request.tokens[-1])

    async def _best_attempt(self, window: Window, memory: Memory) -> Attempt:
        wishes, attempts = self.wishes, list[Attempt]()
        for temperature in count(wishes.temperature, _WARMER):
            params = SamplingParams(
                temperature=round(temperature, 6),
                seed=(wishes.seed + len(attempts)) % 2**63,
                max_tokens=None,
                repetition_detection=_LOOP,
                detokenize=False,
            )
            request = await self._decode(
                self._prompt(), params, memory, wants_queries=wishes.has_words
            )
            attempts.append(attempt := Attempt(request, self._generator.tokenizer, window))
            if attempt.heard_nothing or not attempt.is_doubtful:
                return attempt
            if temperature + _WARMER > 1.001:
                break
        return max(attempts, key=lambda each: (not each.loops, each.avg_logprob))

    async def _decode(
        self, prompt: list[int], params: SamplingParams, memory: Memory, **rules: Any
    ) -> WindowRequest:
        [plain] = self._generator.engine.prepare(prompt, params)
        request = WindowRequest(**vars(plain), special=self._special, memory=memory, **rules)
        self.choices.append(choice := Choice(request, self._generator.tokenizer))
        async with aclosing(self._streams.stream([choice])) as deltas:
            async for _ in deltas:
                pass
        return request

    def _read(self, attempt: Attempt, keys: Floats) -> list[Segment]:
        window, times, segments = attempt.window, [], list[Segment]()
        if len(attempt.queries) > 1:
            frames = min(len(keys), math.ceil((window.end - window.start) / FRAME_SECONDS))
            queries, head_dim = np.stack(attempt.queries), self._listener.hearing.head_dim
            # The first token is only the opening timestamp.
            starts = [0, *token_frames(queries[1:], keys, head_dim, frames)]
            times = [round(window.start + at * FRAME_SECONDS, 3) for at in starts]
            times.append(round(window.end, 3))
        for phrase in attempt.phrases():
            if attempt.loops:
                kept = without_repeats([attempt.output[at] for at in phrase.places])
                phrase = phrase._replace(places=phrase.places[:kept])
            segment = attempt.segment(phrase, self._words(attempt, phrase, times) if times else [])
            is_repeat = attempt.loops and segments and segments[-1].text == segment.text
            # Whisper is apt to fill a silence with the words that end videos.
            if segment.text.strip() and not is_repeat and not _is_invented(segment, window):
                segments.append(segment)
        return segments

    def _words(self, attempt: Attempt, phrase: Phrase, times: list[float]) -> list[Word]:
        tokens, places = [attempt.output[at] for at in phrase.places], phrase.places
        return [
            Word(
                attempt.text(places[x.start : x.stop]),
                times[places[x[0]]],
                times[places[x[-1]] + 1],
            )
            for x in split_words(tokens, self._generator.tokenizer, self._written_language)
        ]

    @property
    def _written_language(self) -> str:
        return "en" if self.wishes.task == "translate" else self.language or ""

    def _prompt(self) -> list[int]:
        special, prompt = self._special, [*self._earlier, self._special.start]
        if special.languages:
            prompt += [special.languages[self.language or ""], special.tasks[self.wishes.task]]
        return prompt if self.wishes.is_timed else [*prompt, special.no_timestamps]

    def _earlier_text(self) -> list[int]:
        if not (text := self.wishes.prompt.strip()):
            return []
        tokens = self._generator.encode(f" {text}", add_special_tokens=False)
        if len(tokens) > (most := self._generator.engine.max_model_len // 2 - 1):
            raise RequestError(
                f"prompt has {len(tokens)} tokens, and the limit is {most}", "prompt"
            )
        if max(tokens) >= self._special.end:
            raise RequestError("prompt must not have Whisper's special tokens", "prompt")
        return [self._special.earlier_text, *tokens]

    def _checked_language(self) -> str | None:
        known, asked = self._special.languages, self.wishes.language
        if self.wishes.task not in (self._special.tasks if known else ["transcribe"]):
            raise RequestError(f"this model cannot {self.wishes.task}", "model")
        if not asked or asked == "auto":
            return None if known else "en"
        if (code := asked.lower().replace("_", "-").partition("-")[0]) not in (known or ["en"]):
            listed = ", ".join(sorted(known or ["en"]))
            raise RequestError(f"language must be one of {listed}, not {brief(asked)}", "language")
        return code


def _is_invented(segment: Segment, window: Window) -> bool:
    """Timestamps are rough, so a margin is listened to as well."""
    return window.between(segment.start - _LEAST_SECONDS, segment.end + _LEAST_SECONDS).is_silent
