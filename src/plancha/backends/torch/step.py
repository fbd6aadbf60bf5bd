"""A batch as the integers that kernels read, which reach the device in one copy."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from plancha.backends.batch import Batch, Chunk
from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.backends.torch.cache import NO_LIMIT

Integers = NDArray[np.int64]

# The queries, over all of a KV head's query heads, that Triton's attention takes at once.
TILE_QUERIES = 64


class Tile(NamedTuple):
    """Consecutive tokens of one chunk, which attend together."""

    row: int
    tokens: int
    position: int
    pages: int  # where the sequence's pages start, among the step's
    prompt: int  # of the keys after these, a token sees only the `recent` ones
    recent: int


class Shape(NamedTuple):
    rows: int
    logits_requests: int
    tiles: int

    def sections(self) -> list[slice]:
        """Each starts at a multiple of 16 bytes, as Triton compiles anew for another alignment."""
        sizes = [*[self.rows] * 3, self.logits_requests, self.tiles * len(Tile._fields)]
        *starts, end = accumulate((size + size % 2 for size in sizes), initial=0)
        sections = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        return [*sections, slice(end, None)]


@dataclass
class Step:
    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # in the pool, or -1 for a row that is only padding
    logits_requests: torch.Tensor
    tiles: torch.Tensor
    pages: torch.Tensor
    chunks: Sequence[Chunk] = ()
    # Each adapter's rows among all, and among those whose logits are wanted.
    adapters: dict[Any, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    notes: dict[object, Any] = field(default_factory=dict)  # that one layer leaves for the next

    @classmethod
    def over(cls, integers: torch.Tensor, shape: Shape) -> "Step":
        tokens, positions, slots, logits_requests, tiles, pages = (
            integers[at] for at in shape.sections()
        )
        return cls(tokens, positions, slots, logits_requests, tiles, pages)

    @classmethod
    def of(cls, batch: Batch, tile_tokens: int, device: torch.device) -> "Step":
        lengths = [len(chunk.tokens) for chunk in batch.chunks]
        shape = Shape(
            sum(lengths), len(batch.logits_requests), sum(-(-n // tile_tokens) for n in lengths)
        )
        step = cls.over(torch.from_numpy(lay_out(batch, shape, tile_tokens)).to(device), shape)
        step.chunks = batch.chunks
        if any(chunk.adapter for chunk in batch.chunks):
            owners = [chunk.adapter for chunk in batch.chunks for _ in chunk.tokens]
            rows, selected = map(
                _by_owner, (owners, [owners[wanted.row] for wanted in batch.logits_requests])
            )
            for adapter in filter(None, rows):
                own, own_selected = (
                    torch.tensor(each[adapter], dtype=torch.int64, device=device)
                    for each in (rows, selected)
                )
                step.adapters[adapter] = own, own_selected
        return step


def lay_out(batch: Batch, shape: Shape, tile_tokens: int) -> Integers:
    """If the shape is larger than the batch, the rest writes nothing and attends to nothing."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    tiles: list[Tile] = []
    pages: list[int] = []
    for chunk in batch.chunks:
        own, rule = range(chunk.start, chunk.start + len(chunk.tokens)), retained(chunk)
        tiles += [
            Tile(len(tokens) + at, min(tile_tokens, len(own) - at), own[at], len(pages), *rule)
            for at in range(0, len(own), tile_tokens)
        ]
        tokens += chunk.tokens
        positions += own
        slots += [chunk.pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in own]
        pages += chunk.pages[: -(-own.stop // PAGE_TOKENS)]
    slots += [-1] * (shape.rows - len(slots))
    logits_requests, sections = [wanted.row for wanted in batch.logits_requests], shape.sections()
    integers = np.zeros(sections[-1].start + len(pages), np.int64)
    contents = tokens, positions, slots, logits_requests, [*chain.from_iterable(tiles)], pages
    for section, content in zip(sections, contents, strict=True):
        integers[section][: len(content)] = content
    return integers


def retained(chunk: Chunk) -> tuple[int, int]:
    """A tile's `prompt` and `recent`."""
    if not (rule := chunk.retention):
        return NO_LIMIT, 0
    return min(rule.prompt, NO_LIMIT), min(rule.recent, NO_LIMIT)


def _by_owner(owners: Sequence[object]) -> dict[object, list[int]]:
    rows = defaultdict(list)
    for row, owner in enumerate(owners):
        rows[owner].append(row)
    return rows
