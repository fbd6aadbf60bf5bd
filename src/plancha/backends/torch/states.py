"""Taking recurrent states out of their pages, through a step's layers, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import torch

from plancha.backends.batch import Chunk, State
from plancha.backends.torch.cache import Cache
from plancha.backends.torch.plain.recurrent import Convolution, Recurrence

Layer = Convolution | Recurrence


@dataclass
class _Sequence:
    chunk: Chunk
    numbers: torch.Tensor  # its whole state
    checkpoints: dict[int, torch.Tensor]  # by position
    # Each layer's inputs for the draft tokens, which leave the state as it is.
    drafts: list[Sequence[torch.Tensor]] = field(default_factory=list)

    @property
    def state(self) -> State:
        return cast(State, self.chunk.state)


class States:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._layers: list[tuple[Layer, slice]] = []
        self._size = 0
        self._sequences: list[_Sequence] = []

    @property
    def pages(self) -> int:
        return -(-4 * self._size // self._cache.page_bytes)

    def add(self, layer: Layer) -> slice:
        """Returns its part of a state."""
        part = slice(self._size, self._size + math.prod(layer.shape))
        self._layers.append((layer, part))
        self._size = part.stop
        return part

    def begin(self, chunks: Sequence[Chunk]) -> None:
        self._sequences = [self._read(chunk) for chunk in chunks if self._layers]

    def run(self, layer: Layer, part: slice, *inputs: torch.Tensor | None) -> torch.Tensor:
        given = [x for x in inputs if x is not None]
        lengths = [len(each.chunk.tokens) for each in self._sequences]
        pieces = zip(self._sequences, *(x.float().split(lengths) for x in given), strict=True)
        rows = [row for each, *own in pieces for row in _scan(layer, part, each, own)]
        return torch.stack(rows).to(given[0].dtype)

    def end(self) -> None:
        for sequence in self._sequences:
            self._write(sequence)

    def accept_drafts(self, chunks: Sequence[Chunk]) -> None:
        for chunk, last in zip(chunks, self._sequences, strict=True):
            if count := len(chunk.tokens):
                sequence = self._read(chunk)
                for (layer, part), inputs in zip(self._layers, last.drafts, strict=True):
                    _scan(layer, part, sequence, [x[:count] for x in inputs])
                self._write(sequence)

    def _read(self, chunk: Chunk) -> _Sequence:
        state = cast(State, chunk.state)
        numbers = self._cache.read_floats(state.pages)
        numbers = numbers if chunk.start else numbers.zero_()
        return _Sequence(chunk, numbers, {at: numbers.clone() for at, _ in state.checkpoints})

    def _write(self, sequence: _Sequence) -> None:
        self._cache.write_floats(sequence.state.pages, sequence.numbers)
        for position, pages in sequence.state.checkpoints:
            self._cache.write_floats(pages, sequence.checkpoints[position])


def _scan(
    layer: Layer, part: slice, sequence: _Sequence, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    certain = len(inputs[0]) - sequence.state.drafts
    sequence.drafts.append([x[certain:].clone() for x in inputs])
    state, outputs = sequence.numbers[part].view(layer.shape), []
    for done, row in enumerate(zip(*inputs, strict=True), 1):
        state, out = layer.advance(state, *row)
        outputs.append(out)
        if (checkpoint := sequence.checkpoints.get(sequence.chunk.start + done)) is not None:
            checkpoint[part] = state.flatten()
        if done == certain:
            sequence.numbers[part] = state.flatten()
    return outputs
