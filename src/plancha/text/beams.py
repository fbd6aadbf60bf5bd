"""Beam search, as rounds of one-token requests. The prefix cache makes each of them cheap."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from plancha.engine.params import SamplingParams
from plancha.text.choice import Choice
from plancha.text.generator import Generator
from plancha.text.outputs import Logprobs

# Twice as many candidates as beams are needed, as half may be end tokens.
CANDIDATES_PER_BEAM = 2


@dataclass(frozen=True)
class Beam:
    steps: tuple[tuple[int, Logprobs], ...] = ()
    logprob: float = 0.0

    @property
    def tokens(self) -> list[int]:
        return [token for token, _ in self.steps]


class BeamSearch:
    """Its client runs the `probes` and tells it their logprobs, until there are no more."""

    def __init__(
        self, generator: Generator, choices: Sequence[Choice], length_penalty: float, **spec: Any
    ) -> None:
        """There is a beam for each of one prompt's choices. Keywords are those of `RequestSpec`."""
        request = choices[0].request
        self._generator, self._spec, self._length_penalty = generator, spec, length_penalty
        self._request, self._width = request, len(choices)
        self._rounds = request.max_length - request.prompt_length
        self._stop_tokens: Collection[int] = request.stop_tokens
        wanted = max(CANDIDATES_PER_BEAM * self._width, request.params.logprobs or 0)
        self._params = SamplingParams(
            temperature=0, max_tokens=1, logprobs=wanted, detokenize=False
        )
        self._beams, self._ended = [Beam()], list[Beam]()
        self._probes: list[Choice] = []

    def probes(self) -> list[Choice]:
        prompts = [self._request.continued(beam.tokens) for beam in self._beams if self._rounds > 0]
        self._probes = [self._generator.prepare(x, self._params, **self._spec)[0] for x in prompts]
        return self._probes

    def advance(self, found: Mapping[Choice, Logprobs]) -> None:
        if not self._probes:
            return
        longer = [
            Beam((*beam.steps, (token, found[choice])), beam.logprob + each.logprob)
            for beam, choice in zip(self._beams, self._probes, strict=True)
            for token, each in found[choice].items()
            if each.rank <= CANDIDATES_PER_BEAM * self._width
        ]
        self._ended += filter(self.has_ended, longer)
        going = [beam for beam in longer if not self.has_ended(beam)]
        self._beams = sorted(going, key=self._score, reverse=True)[: self._width]
        self._rounds -= 1

    def best(self) -> list[Beam]:
        return sorted(self._ended + self._beams, key=self._score, reverse=True)[: self._width]

    def has_ended(self, beam: Beam) -> bool:
        return beam.steps[-1][0] in self._stop_tokens

    def _score(self, beam: Beam) -> float:
        length = self._request.prompt_length + len(beam.steps) - self.has_ended(beam)
        return float(beam.logprob / length**self._length_penalty)
