"""What the runtime asks of a kind of back end, and what it gets."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from plancha.backends.batch import Backend
from plancha.backends.config import STEP_TOKENS, DeviceConfig
from plancha.backends.kv_layout import PAGE_TOKENS, KvLayout
from plancha.capabilities import Feature
from plancha.graph.nodes import Graph
from plancha.graph.ops import Model
from plancha.models.loading import LoadedModel

if TYPE_CHECKING:
    from plancha._native import Threads
    from plancha.backends.invariance import Inspectable


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a back end must have room for. Most fields are the flags that have the same names."""

    device: DeviceConfig
    layout: KvLayout
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int | None
    max_loras: int
    speculates: bool
    kv_cache_memory_bytes: int | None
    gpu_memory_utilization: float | None
    kv_disk_bytes: int
    slow_folder: Path | None  # for the part of each page that a policy keeps on the disk
    # The most that the cache manager gives one sequence. It takes the layer groups' windows, and
    # the tokens in the context, in a step and in a page.
    pages_needed: Callable[[Sequence[int | None], int, int, int], int]
    longest_span: int = 0  # of an image whose tokens must all be in one step

    @property
    def step_tokens(self) -> int:
        return self.max_num_batched_tokens or STEP_TOKENS

    def sequence_pages(self, windows: Sequence[int | None], tokens: int) -> int:
        return self.pages_needed(windows, tokens, self.step_tokens + self.longest_span, PAGE_TOKENS)


@dataclass(frozen=True)
class Neighbours:
    """What a back end shares this machine with."""

    # By size. Two pools of one size would each spin on the cores that the other needs.
    thread_pools: MutableMapping[int, "Threads"] = field(default_factory=dict)
    # Other models' KV pools, which the system counts as free until they are written.
    reserved_bytes: int = 0
    draft: Model | None = None  # that will be loaded next
    target: Backend | None = None  # that this one drafts for


class LoadedBackend(NamedTuple):
    backend: Backend
    context: int  # the length that there is room for
    step_tokens: int
    kv_bytes: int  # on this machine
    reserved_bytes: int  # those of them that are RAM, and are taken only as they are written
    draft_backend: str = "cpu"  # that runs a model which drafts for it
    failure: Callable[[], str | None] = lambda: None  # what has gone wrong between steps
    close: Callable[[], None] = lambda: None  # gives back what dropping it would not
    towers: Sequence[Backend] = ()  # for those of the model
    drafter: Backend | None = None  # for the model's own, which works in the same pages


class Loader(Protocol):
    """A kind of back end. Each is a module that has these functions."""

    def capabilities(self, device: DeviceConfig) -> Feature: ...

    def probe(self, device: DeviceConfig) -> None:
        """Refuse a machine that cannot run it, before any weight is fetched."""

    def load(
        self, model: LoadedModel, workload: Workload, neighbours: Neighbours
    ) -> LoadedBackend: ...


class Bare(NamedTuple):
    """A back end for a graph alone, with no engine."""

    backend: "Inspectable"
    description: str
    error: float  # that an op may have, as a share of its largest result


class Hardware(Protocol):
    """What `plancha devices` and `plancha check` ask. Each back end has such a module."""

    def devices(self) -> dict[str, str]:
        """Descriptions, by the names that `--device` takes."""

    def build(self, graph: Graph, device: DeviceConfig, pages: int, rows: int) -> Bare:
        """It has so many pages for each layer group, and those of one recurrent state."""

    def prepare_timing(self, backend: Backend, context: int) -> float:
        """Make it as fast as it would serve. Returns the bytes a second that its memory moves."""
