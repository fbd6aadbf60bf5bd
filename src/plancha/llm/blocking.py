"""`LLM`, whose calls return when all their prompts are done."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from plancha.engine.params import BeamSearchParams, SamplingParams
from plancha.errors import RequestError
from plancha.llm.base import Adapters, Model, Params
from plancha.llm.prompts import Chat, Prompt, listed, pooling_inputs
from plancha.llm.results import Generation, PoolingCall
from plancha.progress import progress
from plancha.text import outputs
from plancha.text.beams import Beam, BeamSearch
from plancha.text.choice import Choice, Delta
from plancha.text.messages import Message
from plancha.text.outputs import RequestOutput
from plancha.text.pooling import Task, own_task, pair_up


class LLM(Model):
    """A model loaded from a Hub id, a folder or a GGUF file.

    The options are those of `plancha serve`, in snake case. Calls from several threads take turns.
    All that are open in a process share its compute threads and its memory.
    """

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Complete the prompts as one batch, and return their outputs in the same order.

        A prompt is a string, a list of token ids, `{"prompt": ...}` or `{"prompt_token_ids": ...}`.
        """
        given = listed(prompts), sampling_params, lora_request, priority, tokenization_kwargs
        return self._generate(self._prepare(*given), use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        template = self._generator.template
        if chat_template is not None:
            template = template.changed(chat_template)
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        is_batch = len(messages) and isinstance(messages[0], list | tuple)
        conversations = cast(Sequence[Sequence[Message]], messages if is_batch else [messages])
        chats = [Chat(template, each, options) for each in conversations]
        given = chats, sampling_params, lora_request, None, tokenization_kwargs
        return self._generate(self._prepare(*given), use_tqdm)

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: bool = False,
    ) -> list[outputs.BeamSearchOutput]:
        lengths = SamplingParams(
            n=params.beam_width, max_tokens=params.max_tokens, ignore_eos=params.ignore_eos
        )
        if not params.max_tokens:
            raise RequestError("max_tokens must be at least 1", "max_tokens")
        groups = [each.choices for each in self._prepare(listed(prompts), lengths, lora_request)]
        searches = [
            BeamSearch(
                self._generator, group, params.length_penalty, adapter=group[0].request.adapter
            )
            for group in groups
        ]
        with progress("Searching", params.max_tokens, use_tqdm) as advance:
            while probes := [probe for search in searches for probe in search.probes()]:
                deltas: list[Delta] = []
                self._compute(probes, deltas.append, show_progress=False)
                found = {delta.choice: delta.logprobs or {} for delta in deltas}
                for search in searches:
                    search.advance(found)
                advance(1)

        def sequence(prompt: list[int], beam: Beam, has_ended: bool) -> outputs.BeamSearchSequence:
            tokens = prompt + beam.tokens
            hides_last = has_ended and not params.include_stop_str_in_output
            text = self._generator.tokenizer.decode(tokens[: len(tokens) - hides_last])
            scores, reason = [each for _, each in beam.steps], "stop" if has_ended else "length"
            return outputs.BeamSearchSequence(tokens, scores, beam.logprob, text, reason)

        return [
            outputs.BeamSearchOutput(
                [sequence(group[0].prompt_token_ids, x, search.has_ended(x)) for x in search.best()]
            )
            for group, search in zip(groups, searches, strict=True)
        ]

    def embed(
        self, prompts: Prompt | Sequence[Prompt], *, use_tqdm: bool = True, **options: Any
    ) -> list[outputs.EmbeddingRequestOutput]:
        """Here and in the next three, the options are `pooling_params`, `truncate_prompt_tokens`,
        `tokenization_kwargs` and `lora_request`.
        """
        call = self._prepare_pooling("embed", pooling_inputs(prompts), **options)
        return self._pool(call, use_tqdm).embeddings()

    def classify(
        self, prompts: Prompt | Sequence[Prompt], *, use_tqdm: bool = True, **options: Any
    ) -> list[outputs.ClassificationRequestOutput]:
        call = self._prepare_pooling("classify", pooling_inputs(prompts), **options)
        return self._pool(call, use_tqdm).classes()

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[outputs.ScoringRequestOutput]:
        """A reranker's score for each pair, or the cosine of an embedding model's vectors."""
        call = self._prepare_pooling("score", pair_up(queries, documents), **options)
        return self._pool(call, use_tqdm).scores()

    def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_task: Task | None = None,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[outputs.PoolingRequestOutput[outputs.PoolingOutput]]:
        """Each result as an array. `token_embed` and `token_classify` have a row for each token."""
        task = pooling_task or own_task(self._generator)
        call = self._prepare_pooling(task, pooling_inputs(prompts), **options)
        return self._pool(call, use_tqdm).data()

    def reset_prefix_cache(self) -> bool:
        with self._turn:
            return self._generator.engine.cache.pool.forget()

    def _generate(self, generations: list[Generation], show_progress: bool) -> list[RequestOutput]:
        owners = {choice: each for each in generations for choice in each.choices}
        self._compute([*owners], lambda delta: owners[delta.choice].add(delta), show_progress)
        return [each.output() for each in generations]

    def _pool(self, call: PoolingCall, show_progress: bool) -> PoolingCall:
        self._compute(call.job.choices, lambda delta: None, show_progress)
        return call

    def _compute(
        self, choices: Sequence[Choice], hear: Callable[[Delta], None], show_progress: bool
    ) -> None:
        with self._turn, progress("Computing", len(choices), show_progress) as advance:
            for delta in self._generator.run(choices):
                hear(delta)
                if delta.finish_reason:
                    advance(1)
