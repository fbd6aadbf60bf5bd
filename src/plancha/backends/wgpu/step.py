"""A batch as the integers that shaders read. shaders/batch.wgsl is their side of it."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plancha.backends.batch import Batch, Chunk
from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.graph.layers import Rope
from plancha.weights.formats import Floats

TILE_TOKENS = 8  # of one chunk, that attend together
_HEADER_WORDS = 7
_CHUNK_WORDS = 7
_END = -1


class Shape(NamedTuple):
    """All that a step's calls depend on. The lengths of its contexts are not among it."""

    rows: int
    wanted: int
    chunks: int
    tiles: int
    longest_tile: int
    has_copies: bool
    has_one_tiling: bool = False  # if so, the products for a few rows serve however many there are

    def selected(self) -> "Shape":
        """As the ops see it that have only the wanted rows."""
        return self._replace(rows=self.wanted, tiles=self.wanted, longest_tile=1)


class Step(NamedTuple):
    shape: Shape
    integers: bytes
    positions: NDArray[np.int32]


def first_rows(chunks: Sequence[Chunk]) -> list[int]:
    return [*accumulate((len(chunk.tokens) for chunk in chunks), initial=0)][:-1]


def lay_out(batch: Batch, starts: Sequence[int]) -> Step:
    """`starts` has each chunk's first row."""
    tokens: list[int] = []
    tiles: list[int] = []
    for index, (chunk, row) in enumerate(zip(batch.chunks, starts, strict=True)):
        count = len(chunk.tokens)
        tokens += chain(*((x, chunk.start + at, index) for at, x in enumerate(chunk.tokens)))
        for at in range(0, count, TILE_TOKENS):
            tiles += row + at, min(TILE_TOKENS, count - at)
    wanted = [each.row + at for each in batch.logits_requests for at in range(each.rows)]
    copies = [*chain(*batch.page_copies)]
    sizes = len(tokens), len(wanted), len(tiles), _CHUNK_WORDS * len(starts), len(copies)
    _, *sections, end = accumulate(sizes, initial=_HEADER_WORDS)
    chunks, pages = _chunks(batch.chunks, starts, end)
    header = len(tokens) // 3, len(wanted), len(batch.page_copies), *sections
    integers = np.array([*header, *tokens, *wanted, *tiles, *chunks, *copies, *pages], np.int32)
    longest = max(tiles[1::2], default=0)
    shape = Shape(header[0], len(wanted), len(starts), len(tiles) // 2, longest, bool(copies))
    return Step(shape, integers.tobytes(), integers[_HEADER_WORDS + 1 : sections[0] : 3])


def _chunks(
    chunks: Sequence[Chunk], rows: Sequence[int], start: int
) -> tuple[list[int], list[int]]:
    """Their records, and the lists that those point to, which will lie from `start` on."""
    records: list[int] = []
    lists: list[int] = []

    def listed(items: Sequence[int]) -> int:
        lists.extend(items)
        return start + len(lists) - len(items)

    for chunk, row in zip(chunks, rows, strict=True):
        count, tables, own, saves = len(chunk.tokens), start + len(lists), 0, 0
        for table in chunk.page_tables:
            lists += table[: -(-(chunk.start + count) // PAGE_TOKENS)]
        if state := chunk.state:
            own = listed(state.pages)
            stops = [(at - chunk.start, listed(pages)) for at, pages in state.checkpoints]
            saves = listed([*chain(*sorted([*stops, (count - state.drafts, own)])), _END])
        records += row, count, chunk.start, chunk.second_text, tables, own, saves
    return records, lists


def rope_angles(rope: Rope, positions: NDArray[np.int32]) -> Floats:
    """The host takes these, as a GPU's sine may be far off beyond one turn."""
    places = positions.astype(np.float32)[:, None]
    angles = ((places - rope.lag) * rope.frequencies).astype(np.float64)
    magnitude = rope.magnitude * (1 + rope.growth * np.log1p(positions[:, None] // rope.period))
    return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * magnitude, np.float32)
