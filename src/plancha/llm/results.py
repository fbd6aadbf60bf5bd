"""Putting deltas and pooled choices together as the Python API's outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from plancha.engine.params import RequestOutputKind
from plancha.text import outputs
from plancha.text.choice import Choice, Delta
from plancha.text.outputs import CompletionOutput, RequestOutput
from plancha.text.pooling import PoolingJob


class Generation:
    """One prompt's choices, and what they have said."""

    def __init__(self, request_id: str, prompt: str | None, choices: Sequence[Choice]) -> None:
        self.request_id, self.prompt, self.choices = request_id, prompt, choices
        self._scores = choices[0].params.reported_logprobs is not None
        self._so_far = {choice: self._blank(index) for index, choice in enumerate(choices)}

    @property
    def finished(self) -> bool:
        return all(each.finish_reason for each in self._so_far.values())

    def add(self, delta: Delta) -> None:
        _extend(self._so_far[delta.choice], delta)

    def streamed(self, delta: Delta) -> RequestOutput | None:
        """Add a delta, and return what its request's `output_kind` says to report."""
        self.add(delta)
        kind, whole = delta.choice.params.output_kind, self._so_far[delta.choice]
        if kind is RequestOutputKind.DELTA:
            _extend(new := self._blank(whole.index), delta)
            return self._output([replace(new, cumulative_logprob=whole.cumulative_logprob)])
        return self.output() if self.finished or kind is RequestOutputKind.CUMULATIVE else None

    def output(self) -> RequestOutput:
        return self._output(
            [
                replace(x, token_ids=x.token_ids[:], logprobs=x.logprobs and x.logprobs[:])
                for x in self._so_far.values()
            ]
        )

    def _blank(self, index: int) -> CompletionOutput:
        cumulative, logprobs = (0.0, list[outputs.Logprobs]()) if self._scores else (None, None)
        return CompletionOutput(index, "", [], cumulative, logprobs, None, None)

    def _output(self, completions: list[CompletionOutput]) -> RequestOutput:
        first = self.choices[0]
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt,
            prompt_token_ids=first.prompt_token_ids,
            prompt_logprobs=first.prompt_logprobs() if self.finished else None,
            outputs=completions,
            finished=self.finished,
            num_cached_tokens=first.cached_tokens,
        )


def _extend(output: CompletionOutput, delta: Delta) -> None:
    output.text += delta.text
    output.finish_reason, output.stop_reason = delta.finish_reason, delta.stop_reason
    if delta.token is None:
        return
    output.token_ids.append(delta.token)
    if output.logprobs is not None and delta.logprobs:
        output.logprobs.append(delta.logprobs)
        output.cumulative_logprob = (output.cumulative_logprob or 0) + delta.logprobs[
            delta.token
        ].logprob


@dataclass
class PoolingCall:
    """Its outputs can be had once the job's choices have run."""

    job: PoolingJob
    ids: Iterator[str]

    def data(self) -> list[outputs.PoolingRequestOutput[outputs.PoolingOutput]]:
        return [
            outputs.PoolingRequestOutput(
                next(self.ids), outputs.PoolingOutput(self.job.result(each)), each.prompt_token_ids
            )
            for each in self.job.choices
        ]

    def embeddings(self) -> list[outputs.EmbeddingRequestOutput]:
        return [
            outputs.EmbeddingRequestOutput(
                each.request_id,
                outputs.EmbeddingOutput(each.outputs.data.tolist()),
                each.prompt_token_ids,
            )
            for each in self.data()
        ]

    def classes(self) -> list[outputs.ClassificationRequestOutput]:
        return [
            outputs.ClassificationRequestOutput(
                each.request_id,
                outputs.ClassificationOutput(each.outputs.data.tolist()),
                each.prompt_token_ids,
            )
            for each in self.data()
        ]

    def scores(self) -> list[outputs.ScoringRequestOutput]:
        return [
            outputs.ScoringRequestOutput(
                next(self.ids),
                outputs.ScoringOutput(score),
                [token for choice in group for token in choice.prompt_token_ids],
            )
            for score, group in zip(self.job.scores(), self.job.groups, strict=True)
        ]
