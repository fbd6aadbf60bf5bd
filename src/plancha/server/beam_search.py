"""Beam search, as a run of one-token requests. The prefix cache makes each of them cheap."""

import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from plancha.backends.batch import Sample
from plancha.engine.params import SamplingParams
from plancha.server.service import Service
from plancha.text.choice import Choice, Delta
from plancha.text.outputs import Logprobs

# Twice as many candidates as beams are needed, as half may be end tokens.
CANDIDATES_PER_BEAM = 2


@dataclass(frozen=True)
class _Beam:
    steps: tuple[tuple[int, Logprobs], ...] = ()
    logprob: float = 0.0


async def beam_search(
    service: Service, choices: Sequence[Choice], salt: str, length_penalty: float
) -> AsyncGenerator[Delta, None]:
    """Give one prompt's choices its best continuations, best first."""
    reason = "abort"
    try:
        best = await _search(service, choices, salt, length_penalty)
        replays = [list(_replay(*pair)) for pair in zip(choices, best, strict=False)]
        reason = replays[0][-1].finish_reason or reason
    except Exception:
        reason = "error"
        raise
    finally:
        service.runner.metrics.requests.observe_search(choices, reason)
    for deltas in replays:
        for delta in deltas:
            yield delta


async def _search(
    service: Service, choices: Sequence[Choice], salt: str, length_penalty: float
) -> list[_Beam]:
    request, prompt = choices[0].request, choices[0].prompt_token_ids
    metrics, width = service.runner.metrics.requests, CANDIDATES_PER_BEAM * len(choices)
    wanted = max(width, request.params.logprobs or 0)
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=wanted, detokenize=False)

    def probe(beam: _Beam) -> Choice:
        tokens = prompt + [token for token, _ in beam.steps]
        return service.generator.prepare(
            tokens, params, adapter=request.adapter, salt=salt, priority=request.priority
        )[0]

    def score(beam: _Beam) -> float:
        length = len(prompt) + len(beam.steps) - (beam.steps[-1][0] in request.stop_tokens)
        return float(beam.logprob / length**length_penalty)

    beams, ended = [_Beam()], []
    for step in range(request.max_length - len(prompt)):
        probes: list[Choice] = await service.aside(list, map(probe, beams))
        metrics.probes.update(probes)
        async with aclosing(service.runner.stream(probes)) as deltas:
            found = {delta.choice: delta.logprobs or {} async for delta in deltas}
        if step == 0:
            request.started, request.cached = probes[0].request.started, probes[0].request.cached
        metrics.observe_progress(choices[0], time.monotonic())
        longer = [
            _Beam((*beam.steps, (token, found[choice])), beam.logprob + each.logprob)
            for beam, choice in zip(beams, probes, strict=True)
            for token, each in found[choice].items()
            if each.rank <= width
        ]
        ended += [beam for beam in longer if beam.steps[-1][0] in request.stop_tokens]
        going = [beam for beam in longer if beam.steps[-1][0] not in request.stop_tokens]
        if not (beams := sorted(going, key=score, reverse=True)[: len(choices)]):
            break
    return sorted(ended + beams, key=score, reverse=True)


def _replay(choice: Choice, beam: _Beam) -> Iterator[Delta]:
    """The deltas that the choice would have had if it had drawn the beam's tokens."""
    for token, scores in beam.steps:
        top = [(other, each.logprob) for other, each in scores.items()]
        sample = Sample(
            token, scores[token].logprob, scores[token].rank, top[: choice.params.logprobs or 0]
        )
        output = choice.request.accept(len(choice.request.tokens), sample)
        assert output is not None
        yield (delta := choice.advance(output))
        if delta.finish_reason:
            return
