"""Whisper in the engine: its tower, the pages for what that has heard, and its rules for tokens."""

from collections import abc
from collections.abc import Iterable
from dataclasses import dataclass, field

from plancha.backends.batch import Backend, LogitsRequest, Media, Memory, Sample, run_tower
from plancha.engine.request import Output, Request
from plancha.errors import ModelError
from plancha.media.spectra import HOP, log_mel
from plancha.models.whisper import Whisper
from plancha.weights.formats import Floats
from plancha.weights.settings import Settings

# Beyond this many windows at once, a step is all cross attention, which batching does not speed.
_MAX_WINDOWS = 16


def bits(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in set(tokens))


@dataclass(frozen=True)
class WhisperTokens:
    """The special ones. A set of tokens is a whole number, with a bit for each."""

    count: int
    start: int
    end: int
    earlier_text: int
    no_timestamps: int
    languages: dict[str, int]  # none, if it knows only English
    tasks: dict[str, int]
    suppressed: int
    suppressed_first: int
    latest_first_timestamp: int

    @classmethod
    def read(cls, config: Settings, count: int) -> "WhisperTokens":
        def token(source: Settings, key: str, default: int | None = None) -> int:
            if not 0 <= (found := source.get(key, int, default)) < count:
                raise source.wrong(key, "one of the model's tokens")
            return int(found)

        def named(key: str) -> dict[str, int]:
            section = config.section(key)
            return {name.strip("<|>"): token(section, name) for name in section.values}

        def listed(key: str) -> int:
            return bits(each for each in config.items(key, int, []) if 0 <= each < count)

        end, no_timestamps = (
            token(config, f"{role}_token_id") for role in ("eos", "no_timestamps")
        )
        if not end + 2 < no_timestamps < count - 1:
            raise ModelError(f"{config.origin} does not have Whisper's tokens in their usual order")
        is_multilingual = config.flag("is_multilingual", True)
        return cls(
            count,
            token(config, "decoder_start_token_id"),
            end,
            token(config, "prev_sot_token_id", no_timestamps - 2),
            no_timestamps,
            named("lang_to_id") if is_multilingual else {},
            named("task_to_id") if is_multilingual else {},
            listed("suppress_tokens"),
            listed("begin_suppress_tokens"),
            min(count, no_timestamps + 1 + config.size("max_initial_timestamp_index", 50)),
        )

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    def allowed(self, output: abc.Sequence[int], *, is_timed: bool) -> int:
        """Timestamps stand on both sides of each run of text, and never go back."""
        allowed = ((1 << self.count) - 1) & ~(
            self.suppressed | self.suppressed_first * (not output)
        )
        if not is_timed:
            return allowed
        first = self.first_timestamp
        if not output:
            return allowed & ((2 << self.latest_first_timestamp) - (1 << first))
        allowed &= ~(1 << self.no_timestamps)
        latest = next(token for token in reversed(output) if token >= first)
        if output[-1] < first:
            return allowed & ~((2 << latest) - (1 << first))
        if len(output) == 1 or output[-2] >= first:
            return allowed & ((1 << first) - 1)
        return (allowed & ~((1 << latest) - (1 << first))) >> self.end << self.end


class Hearing:
    def __init__(
        self,
        model: Whisper,
        tower: Backend,
        tokens: WhisperTokens,
        max_sequences: int,
        context: int,
    ) -> None:
        """The memories take the pool's last pages, and leave a whole context for each."""
        self.tokens, self.head_dim = tokens, model.head_dim
        self.window_samples = 2 * HOP * model.frames
        self._model, self._tower = model, tower
        size, rest = (-(-each // tower.page_tokens) for each in (model.frames, context))
        count = min(_MAX_WINDOWS, max_sequences, tower.pages // (size + rest))
        self.first_page = tower.pages - count * size
        self.memories = [
            Memory(list(range(first, first + size)), model.frames)
            for first in range(self.first_page, tower.pages, size)
        ]

    def hear(self, samples: Floats, memory: Memory) -> Floats:
        """Fill the memory. Returns the alignment heads' keys."""
        spectra = log_mel(samples, 2 * self._model.frames, self._model.mel_bins)
        return run_tower(self._tower, self._model.tower_rows(spectra), memory)


@dataclass(eq=False, kw_only=True)
class WindowRequest(Request):
    special: WhisperTokens
    memory: Memory
    only: int = 0  # if not empty, the set of tokens that takes the place of all the rules
    wants_queries: bool = False
    no_speech_logprob: float = 0.0
    logprobs: list[float] = field(default_factory=list)
    queries: list[Floats] = field(default_factory=list)  # that each of its tokens came from

    @property
    def first_wanted(self) -> int:
        """Whether there is speech is read off the start token."""
        return len(self.tokens) - 1 if self.generated else self.tokens.index(self.special.start)

    def media(self, start: int, end: int) -> Media:
        return Media(memory=self.memory)

    def logits_requests(self, end: int, first_row: int) -> list[LogitsRequest]:
        wanted = []
        for position in range(max(self.first_wanted, self.computed) + 1, end + 1):
            row = first_row + position - 1 - self.computed
            is_given = position < len(self.tokens)
            wanted.append(
                LogitsRequest(row, None, self.special.no_speech, 0) if is_given else self._next(row)
            )
        return wanted

    def accept(self, position: int, sample: Sample) -> Output | None:
        if position == len(self.tokens):
            self.logprobs.append(sample.logprob)
            self.queries += [] if sample.hidden is None else [sample.hidden]
        elif self.tokens[position - 1] == self.special.start:
            self.no_speech_logprob = sample.logprob
        return super().accept(position, sample)

    def _next(self, row: int) -> LogitsRequest:
        special, output = self.special, self.tokens[self.prompt_length :]
        is_timed = not self.only and self.tokens[self.prompt_length - 1] != special.no_timestamps
        allowed = self.only or special.allowed(output, is_timed=is_timed)
        return LogitsRequest(
            row,
            self.sampling,
            logprobs=self.params.logprobs or 0,
            hidden=self.wants_queries,
            allowed=allowed.to_bytes(-(-special.count // 8), "little"),
            grouped_from=special.first_timestamp * is_timed,
        )
