"""A prompt that has images, and the request that is made of it."""

from collections import abc
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plancha.backends.batch import Media, Sample, Span
from plancha.engine.request import Output, Request
from plancha.media.pictures import Picture
from plancha.models.vision.base import Tile, Vision
from plancha.weights.formats import Floats


class PlacedImage(NamedTuple):
    picture: Picture
    tiles: abc.Sequence[Tile]
    spans: abc.Sequence[range]  # each tile's positions


class ImagePrompt(list[int]):
    """Tokens, some of which only hold the places of images' rows."""

    def __init__(
        self, tokens: Iterable[int], images: abc.Sequence[PlacedImage], vision: Vision
    ) -> None:
        super().__init__(tokens)
        self.images, self.vision = images, vision

    def salts(self, page_tokens: int) -> dict[int, bytes]:
        """All images have the same tokens, so it is these that keep their pages apart."""
        salts: dict[int, bytes] = {}
        for picture, _, spans in self.images:
            page, start = spans[0].start // page_tokens, spans[0].start.to_bytes(8)
            salts[page] = salts.get(page, b"") + start + picture.digest + self.vision.fingerprint
        return salts

    def shifts(self) -> NDArray[np.int32] | None:
        """M-RoPE's time, row and column, less the position. A last row serves all later tokens."""
        if not self.vision.image_input.axis_of:
            return None
        shifts = np.zeros((len(self) + 1, 3), np.int32)
        for _, tiles, spans in self.images:
            for (_, rows, columns), span in zip(tiles, spans, strict=True):
                places = np.indices((1, rows, columns)).reshape(3, -1).T
                shifts[span.start : span.stop] += places - np.arange(len(span))[:, None]
                shifts[span.stop :] += max(rows, columns) - len(span)
        return shifts


@dataclass(eq=False, kw_only=True)
class ImageRequest(Request):
    prompt: ImagePrompt
    shifts: NDArray[np.int32] | None
    rows: dict[range, Floats] = field(default_factory=dict)  # from `ready_from` on, by their span

    def __post_init__(self) -> None:
        spans = [span for image in self.prompt.images for span in image.spans]
        self.ready_from = spans[-1].stop
        self.two_way_spans = spans if self.prompt.vision.image_input.is_two_way else ()

    def continued(self, tokens: list[int]) -> list[int]:
        return ImagePrompt(super().continued(tokens), self.prompt.images, self.prompt.vision)

    def chunk_tokens(self, end: int) -> list[int]:
        tokens = super().chunk_tokens(end)
        if (stand_in := self.prompt.vision.stand_in) is not None:
            for first, rows, _ in self._spans(self.computed, end):
                tokens[first : first + len(rows)] = [stand_in] * len(rows)
        return tokens

    def media(self, start: int, end: int) -> Media:
        if self.shifts is None:
            return Media(self._spans(start, end))
        return Media(self._spans(start, end), self.shifts.take(range(start, end), 0, mode="clip"))

    def accept(self, position: int, sample: Sample) -> Output | None:
        if self.rows and position == len(self.tokens):
            self.rows, self.ready_from = {}, self.prompt.images[-1].spans[-1].stop
        return super().accept(position, sample)

    def _spans(self, start: int, end: int) -> list[Span]:
        is_two_way = bool(self.two_way_spans)
        return [
            Span(
                max(0, span.start - start),
                rows[max(0, start - span.start) : end - span.start],
                is_two_way,
            )
            for span, rows in self.rows.items()
            if start < span.stop and span.start < end
        ]
