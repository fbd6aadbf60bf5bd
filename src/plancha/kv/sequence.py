"""A sequence, as the scheduler and the cache manager see it."""

from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple

from plancha.address import Address
from plancha.kv.page_table import ROOT, PageHash, PageTable
from plancha.kv.retention import EVERYTHING, Retention


class Client(NamedTuple):
    """Whoever a sequence is for. Clients share an engine by weight."""

    name: str = ""
    weight: float = 1.0


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    computed: int = 0  # how many of them have their keys and values in its pages
    tables: list[PageTable] = field(default_factory=list)  # one for each layer group
    root: PageHash = ROOT  # only sequences with the same root share pages
    retention: Retention = EVERYTHING
    skips: list[range] = field(default_factory=list)  # past `computed`: what its pages already have
    cached: int | None = None  # tokens that the cache supplied when it was first admitted

    client: Client = Client()  # noqa: RUF009
    last_turn: int = 0  # the step in which it last ran, while clients were sharing
    priority: int = 0
    arrived: float = 0.0
    order: int = 0  # of its arrival, which settles ties
    preemptions: int = 0
    is_deferred: bool = False  # whether it must sit out, for a mask or for its images

    # These are for a prompt with images.
    two_way_spans: abc.Sequence[range] = ()
    ready_from: int = 0  # it cannot start before this position, until more of them are encoded

    # These are for a model with recurrent layers.
    state: list[int] = field(default_factory=list)  # the pages that hold it, as of `computed`
    first_turn: int = 0  # where its first message ends, which is usually the system's

    source: Address | None = None  # the peer that is said to have its prompt's pages
    is_handed_on: bool = False  # whether a peer will come for them
    loadable: int | None = None  # the most tokens that the tiers can supply, once searched
    paused_at: int = 0  # where the part of a page that was saved at its preemption ends

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    def chunk_end(self, start: int, tokens: int) -> int:
        """It may overrun, as tokens that see each other must be computed together."""
        end = min(self.skips[0].start if self.skips else len(self.tokens), start + tokens)
        for span in self.two_way_spans:
            if span.start < end < span.stop:
                return span.stop
        return end

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are needed, which the cache therefore cannot supply."""
        return len(self.tokens) - 1
