"""One step's work for a back end, and its results."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from plancha.graph.layers import Linear
from plancha.weights.formats import Floats

BIAS = np.dtype([("token", np.int32), ("bias", np.float32)])


class Retention(Protocol):
    """What a token past the prompt attends to. The back end was built for one of three policies.

    - prefix-sliding: the prompt, and the `recent` tokens up to itself.
    - h2o: itself and what is kept, which is the `recent` tokens before it and the `chosen` others
      that have had the most attention. Pages then hold slots, and not positions.
    - infinigen: the `recent` tokens up to itself, and others that seem to score within `margin` of
      the best. There are at most `chosen` of those, or as many as make up `share` of all. The rest
      count with the scores that they seem to have, and with the mean value.
    """

    @property
    def prompt(self) -> int: ...
    @property
    def recent(self) -> int: ...
    @property
    def chosen(self) -> int: ...
    @property
    def share(self) -> float: ...
    @property
    def margin(self) -> float: ...


class State(NamedTuple):
    """The pages that hold a sequence's recurrent state. A chunk at position 0 starts it afresh."""

    pages: Sequence[int]
    # Positions within the chunk, rising, each with pages for a copy of the state as it is there.
    checkpoints: Sequence[tuple[int, Sequence[int]]] = ()
    drafts: int = 0  # how many of the chunk's last tokens leave the state as it is


class Span(NamedTuple):
    """Consecutive tokens that bring rows of their own, such as an image's."""

    first: int  # within the chunk
    rows: Floats  # contiguous
    is_two_way: bool = False  # if so, the chunk must not end before the span does


class Memory(NamedTuple):
    """The pages with the keys and values for a sequence's cross attention."""

    pages: Sequence[int]
    tokens: int


class Media(NamedTuple):
    """What a chunk has of images or sound."""

    spans: Sequence[Span] = ()
    # For M-RoPE: each token's time, row and column, less its position.
    shifts: NDArray[np.int32] | None = None
    memory: Memory | None = None


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int  # the position of the first
    # The sequence's pages in each layer group, from position 0.
    # -1 is a page that was freed, as none of these tokens can see it.
    page_tables: Sequence[Sequence[int]]
    adapter: object = None  # from `prepare_adapter`
    retention: Retention | None = None
    state: State | None = None  # if the model has recurrent layers
    second_text: int = 0  # where it begins, if an encoder's input is a pair
    media: Media | None = None


def tables_of(pages: Sequence[int], groups: int) -> list[list[int]]:
    """Page tables for a chunk made by hand. Each of `pages` stands for one in every group."""
    return [[page * groups + group for page in pages] for group in range(groups)]


def state_of(backend: "Backend", sequence: int = 0) -> State | None:
    """A state for a chunk made by hand, in the pool's last pages."""
    end = backend.pages - sequence * backend.state_pages
    return State(list(range(end - backend.state_pages, end))) if backend.state_pages else None


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose tokens. The random draw depends only on the seed and the position."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int = 0
    # These can be as long as the vocabulary, so they are packed once and every step borrows them.
    logit_bias: bytes = b""  # from `pack_biases`
    only: bytes = b""  # from `pack_tokens`; if not empty, no other token is chosen


def pack_biases(biases: Mapping[int, float]) -> bytes:
    return np.fromiter(biases.items(), BIAS).tobytes()


def unpack_counts(packed: bytes) -> Counter[int]:
    counts: Counter[int] = Counter()
    for token, count in np.frombuffer(packed, np.int32).reshape(-1, 2).tolist():
        counts[token] += count
    return counts


def pack_tokens(tokens: Iterable[int]) -> bytes:
    return np.fromiter(tokens, np.int32).tobytes()


@dataclass(frozen=True, slots=True)
class LogitsRequest:
    """What is wanted from the logits after one token: to sample the next, or to score `token`."""

    row: int  # counting the tokens of all chunks
    sampling: Sampling | None = None
    token: int = 0
    logprobs: int | None = None  # how many of the likeliest tokens to report beside it
    named: Sequence[int] = ()  # other tokens to report, if `logprobs` is set
    hidden: bool = False  # whether to report the state that the logits were made from
    # If not empty, bit i says whether token i exists for this request, logprobs included.
    allowed: bytes = b""
    banned: Sequence[int] = ()
    # The history that penalties apply to: packed tokens, and packed pairs of a token and a count.
    prompt: bytes = b""
    output: bytes = b""
    rows: int = 1  # an encoder reports the states of this many, from `row` on
    # If the tokens from this one on are together likelier than any other is, only they exist.
    grouped_from: int = 0


@dataclass(frozen=True, slots=True)
class Batch:
    chunks: Sequence[Chunk]
    logits_requests: Sequence[LogitsRequest]
    page_copies: Sequence[tuple[int, int]] = ()  # (from, to), made in order before all else


class Sample(NamedTuple):
    """A logits request's result. Logprobs are from before any bias, penalty or temperature."""

    token: int  # negative if the logits were not numbers, or every token was banned
    logprob: float
    rank: int
    top: list[tuple[int, float]]
    named: Sequence[tuple[int, float, int]] = ()  # token, logprob and rank
    hidden: Floats | None = None


def hidden_samples(batch: Batch, states: Floats) -> list[Sample]:
    """An encoder's results, from the states of all the rows that were wanted."""
    spans = pairwise(accumulate((wanted.rows for wanted in batch.logits_requests), initial=0))
    return [Sample(0, 0.0, 0, [], hidden=states[start:end].copy()) for start, end in spans]


def run_tower(tower: "Backend", rows: Floats, memory: Memory | None = None) -> Floats:
    media = Media([Span(0, np.ascontiguousarray(rows, np.float32))], memory=memory)
    chunk = Chunk([0] * len(rows), 0, [[]], media=media)
    [sample] = tower.run(Batch([chunk], [LogitsRequest(0, hidden=True, rows=len(rows))]))
    return np.asarray(sample.hidden)


class LowRank(NamedTuple):
    """An adapter adds up @ down to a layer's matrix."""

    down: Floats
    up: Floats


class Backend(Protocol):
    @property
    def pages(self) -> int: ...

    @property
    def page_tokens(self) -> int: ...

    @property
    def windows(self) -> Sequence[int | None]:
        """Each layer group's, or None for full attention."""

    @property
    def state_pages(self) -> int:
        """How many one sequence's recurrent state takes."""

    @property
    def layers(self) -> Sequence[Linear]:
        """Those that an adapter may change. The last makes the logits."""

    def prepare_adapter(self, updates: Sequence[LowRank | None]) -> object:
        """Take an update for each of the layers. Any thread may call this."""

    def run(self, batch: Batch) -> list[Sample]: ...


class RecurrentBackend(Backend, Protocol):
    def accept_drafts(self, chunks: Sequence[Chunk]) -> None:
        """Take each of the last step's states through those of its drafts that proved right."""


@runtime_checkable
class Pipeline(Protocol):
    """A back end that works on several batches at once. Every stage takes them in order."""

    @property
    def depth(self) -> int: ...

    def submit(self, batch: Batch) -> Callable[[], list[Sample]]:
        """Start a batch, and return a way to wait for it."""


class Tapped(Protocol):
    def tapped(self, rows: int) -> list[Floats]:
        """The last step's queries, keys and values, as [layer, row, head, dim]."""


class LocalBackend(Backend, Protocol):
    """One that has whole pages in this process, so that they can go to other tiers."""

    @property
    def page_bytes(self) -> int: ...

    @property
    def kv_bytes(self) -> int: ...

    def page(self, index: int) -> memoryview:
        """Any thread may call this."""

    def write_page(self, index: int, content: bytes | memoryview) -> None: ...

    def identity(self) -> bytes:
        """A hash of all that a page's bytes depend on, other than its tokens and adapter."""
