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
    groups: int  # of layers, each with its own slots and tiles

    def sections(self) -> list[slice]:
        """Each starts at a multiple of 16 bytes, as Triton compiles anew for another alignment."""
        sizes = [self.rows, self.rows, self.logits_requests]
        sizes += [self.rows, self.tiles * len(Tile._fields)] * self.groups
        *starts, end = accumulate((size + size % 2 for size in sizes), initial=0)
        sections = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        return [*sections, slice(end, None)]


@dataclass
class Step:
    tokens: torch.Tensor
    positions: torch.Tensor
    logits_requests: torch.Tensor
    # These two are by layer group.
    slots: list[torch.Tensor]  # in the pool, or -1 for a row that is only padding
    tiles: list[torch.Tensor]
    pages: torch.Tensor
    chunks: Sequence[Chunk] = ()
    # Each adapter's rows among all, and among those whose logits are wanted.
    adapters: dict[Any, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    notes: dict[object, Any] = field(default_factory=dict)  # that one layer leaves for the next

    @classmethod
    def over(cls, integers: torch.Tensor, shape: Shape) -> "Step":
        tokens, positions, logits_requests, *groups, pages = (
            integers[at] for at in shape.sections()
        )
        return cls(tokens, positions, logits_requests, groups[::2], groups[1::2], pages)

    @classmethod
    def of(cls, batch: Batch, tile_tokens: int, device: torch.device) -> "Step":
        lengths = [len(chunk.tokens) for chunk in batch.chunks]
        tiles, groups = sum(-(-n // tile_tokens) for n in lengths), len(batch.chunks[0].page_tables)
        shape = Shape(sum(lengths), len(batch.logits_requests), tiles, groups)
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
    tokens = [token for chunk in batch.chunks for token in chunk.tokens]
    spans = [range(chunk.start, chunk.start + len(chunk.tokens)) for chunk in batch.chunks]
    contents = [tokens, [*chain(*spans)], [wanted.row for wanted in batch.logits_requests]]
    pages: list[int] = []
    for group in range(shape.groups):
        slots: list[int] = []
        tiles: list[Tile] = []
        for chunk, own in zip(batch.chunks, spans, strict=True):
            table, rule = chunk.page_tables[group], retained(chunk)
            tiles += [
                Tile(len(slots) + at, min(tile_tokens, len(own) - at), own[at], len(pages), *rule)
                for at in range(0, len(own), tile_tokens)
            ]
            slots += [table[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in own]
            pages += table[: -(-own.stop // PAGE_TOKENS)]
        contents += [slots + [-1] * (shape.rows - len(slots)), [*chain(*tiles)]]
    contents.append(pages)
    sections = shape.sections()
    integers = np.zeros(sections[-1].start + len(pages), np.int64)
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
