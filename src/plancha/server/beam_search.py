"""Beam search for a reply: its choices are given the best beams' tokens once the search is over."""

import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from plancha.backends.batch import Sample
from plancha.engine.inputs import Salt
from plancha.server.service import Service
from plancha.text.beams import Beam, BeamSearch
from plancha.text.choice import Choice, Delta


async def beam_search(
    service: Service, choices: Sequence[Choice], salt: Salt, length_penalty: float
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
    service: Service, choices: Sequence[Choice], salt: Salt, length_penalty: float
) -> list[Beam]:
    request, metrics = choices[0].request, service.runner.metrics.requests
    spec = {"adapter": request.adapter, "salt": salt, "priority": request.priority}
    search = BeamSearch(service.generator, choices, length_penalty, **spec)
    while probes := await service.aside(search.probes):
        metrics.probes.update(probes)
        async with aclosing(service.runner.stream(probes)) as deltas:
            search.advance({delta.choice: delta.logprobs or {} async for delta in deltas})
        if request.started is None:
            request.started, request.cached = probes[0].request.started, probes[0].request.cached
        metrics.observe_progress(choices[0], time.monotonic())
    return search.best()


def _replay(choice: Choice, beam: Beam) -> Iterator[Delta]:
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
