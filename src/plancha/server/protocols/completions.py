"""/v1/completions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from plancha.cooperation import checkpoint
from plancha.errors import RequestError
from plancha.server.errors import Json
from plancha.server.protocols.openai_reply import OpenAiReply
from plancha.server.protocols.prompts import list_prompts, prepare_all
from plancha.server.protocols.reply import clamped
from plancha.server.protocols.reply_size import check_echo
from plancha.server.protocols.schemas import CompletionBody
from plancha.server.service import Service
from plancha.text.choice import Choice, Delta
from plancha.text.detokenizer import Detokenizer
from plancha.text.outputs import Logprobs
from plancha.text.tokenizer import Tokenizer
from plancha.text.truncation import Prompt

# A token, where its text begins, and its scores.
Scored = tuple[int, int, Logprobs | None]


@dataclass
class _Opening:
    """What all of a prompt's choices begin with. The last two fields wait for its logprobs."""

    echo: str
    shown: slice
    fields: Json | None = None
    columns: Json | None = None


class CompletionReply(OpenAiReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        generator, overrides = service.generator, {}
        if body.echo and body.logprobs is not None:
            counts = body.logprobs, body.prompt_logprobs or 0
            overrides["prompt_logprobs"] = -1 if -1 in counts else max(counts)
        params = body.sampling_params(generator.defaults, **overrides)
        if params.max_tokens == 0 and not body.echo:
            raise RequestError("max_tokens must be at least 1, unless echo is true", "max_tokens")

        self._logprobs = body.logprobs or 0
        self._openings: dict[Choice, _Opening] = {}
        repeated = 0
        for prompt, choices in prepare_all(service, body, _prompts(service, body), params):
            echo = _echo(generator.tokenizer, prompt) if body.echo else ""
            self._openings |= dict.fromkeys(choices, _Opening(echo, prompt.shown or slice(None)))
            check_echo(repeated := repeated + params.n * len(echo.encode()))
        choices = list(self._openings)
        is_scored_twice = bool(overrides) and body.prompt_logprobs is not None
        super().__init__(service, body, choices, choices * 2 if is_scored_twice else choices)

    def whole_fields(self, deltas: list[list[Delta]]) -> Json:
        choices = [self.chunk_choice(each, is_first=True) for each in deltas]
        absent = {"prompt_logprobs": None, "routed_experts": None}
        return {"choices": [absent | choice for choice in choices]}

    def chunk_choice(self, deltas: list[Delta], *, is_first: bool) -> Json:
        choice = deltas[0].choice
        opening, fields = self._openings[choice], self.choice_fields(deltas)
        fields["text"] = "".join(delta.text for delta in deltas)
        fields["prompt_token_ids"] = None
        if choice.params.reported_logprobs is not None:
            fields["logprobs"] = self._columns(
                (delta.token, len(opening.echo) + delta.offset, delta.logprobs)
                for delta in deltas
                if delta.token is not None
            )
        if not is_first:
            return fields
        if opening.fields is None:
            opening.fields = self.prompt_fields(choice)
            if self.body.echo and fields["logprobs"]:
                opening.columns = self._columns(self._scored_prompt(choice, opening))
        for name, column in (opening.columns or {}).items():
            fields["logprobs"][name] = column + fields["logprobs"][name]
        return fields | opening.fields | {"text": opening.echo + fields["text"]}

    def _scored_prompt(self, choice: Choice, opening: _Opening) -> Iterator[Scored]:
        tokens, text = choice.prompt_token_ids[opening.shown], Detokenizer()
        starts = []
        for token in tokens:
            starts.append(text.length)
            text.feed(self.tokenizer.token_bytes(token))
        text.feed(b"", final=True)
        # The tokenizer may have put a start token or a space before the text that is echoed.
        lead = max(0, text.length - len(opening.echo))
        offsets = [max(0, start - lead) for start in starts]
        scores = choice.prompt_logprobs() or [None] * choice.request.prompt_length
        return zip(tokens, offsets, scores[opening.shown], strict=True)

    def _columns(self, scored: Iterable[Scored]) -> Json:
        rows = list(scored)
        return {
            "tokens": [self.spell(token) for token, _, _ in rows],
            "text_offset": [offset for _, offset, _ in rows],
            "token_logprobs": [scores and clamped(scores[token]) for token, _, scores in rows],
            "top_logprobs": [
                scores and self._likeliest(token, scores) for token, _, scores in rows
            ],
        }

    def _likeliest(self, token: int, scores: Logprobs) -> dict[str, float]:
        """`top_logprobs`. Tokens spelled alike, such as parts of characters, share the best."""
        named = self.body.logprob_token_ids or ()
        top: dict[str, float] = {}
        checkpoint()
        for other, score in scores.items():
            if (
                other == token
                or self._logprobs == -1
                or score.rank <= self._logprobs
                or other in named
            ):
                spelling, logprob = self.spell(other), clamped(score)
                top[spelling] = max(logprob, top.get(spelling, logprob))
        return top


def _prompts(service: Service, body: CompletionBody) -> list[str | list[int]]:
    prompts = list_prompts(body.prompt, "prompt", body.n or 1)
    if tokens := body.kv_transfer_params.prompt_token_ids:
        if len(prompts) > 1:
            raise RequestError(
                "kv_transfer_params.prompt_token_ids can stand for only one prompt",
                "kv_transfer_params",
            )
        return [tokens]
    if not body.suffix:
        return prompts
    if service.generator.tokenizer.token_id("<|fim_middle|>") is None:
        raise RequestError("suffix needs a model that can fill in the middle", "suffix")
    if body.echo or not all(isinstance(prompt, str) for prompt in prompts):
        raise RequestError("suffix needs a prompt of text, and no echo", "suffix")
    return [f"<|fim_prefix|>{each}<|fim_suffix|>{body.suffix}<|fim_middle|>" for each in prompts]


def _echo(tokenizer: Tokenizer, prompt: Prompt) -> str:
    if prompt.text is not None:
        return prompt.text
    return tokenizer.decode(prompt.tokens[prompt.shown or slice(None)])
