"""The engine with text on both sides: what `LLM`, the server and the terminal all drive."""

from collections import abc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from plancha.engine.bad_phrases import BadPhrases
from plancha.engine.engine import Engine
from plancha.engine.hearing import Hearing
from plancha.engine.inputs import RequestSpec
from plancha.engine.masks import Constraint, Masks
from plancha.engine.params import SamplingParams
from plancha.engine.pooling import PoolingInput
from plancha.engine.thread import Step
from plancha.errors import ModelError, PromptTooLongError, RequestError
from plancha.models.pooler import Pooler
from plancha.models.vision import NO_IMAGES
from plancha.text.choice import Choice, Delta
from plancha.text.images import ImageReader, ImageText, Pictures, count_images, illustrated
from plancha.text.long_text import encode_in_pieces, estimate_excess
from plancha.text.messages import Message
from plancha.text.output_processor import OutputProcessor
from plancha.text.template import ChatTemplate
from plancha.text.thinking_budget import ThinkingBudget
from plancha.text.tools import ReplyForm
from plancha.text.vocabulary import Vocabulary
from plancha.weights.settings import Settings

if TYPE_CHECKING:
    from plancha.text.grammar import GrammarCompiler

# Several times what any real text averages. Longer text is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 64
MAX_BAD_WORD_BYTES = 64 << 10  # of all the words together

MODEL_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "skip_special_tokens",
)


class Generator:
    """Any thread may prepare choices. Only one at a time may `run` them."""

    def __init__(
        self,
        engine: Engine,
        vocabulary: Vocabulary,
        defaults: dict[str, Any],
        config: Mapping[str, Any] | None = None,
        *,
        pooler: Pooler | ModelError | None = None,
        only_pools: bool = False,
        hearing: Hearing | None = None,
        images: ImageReader | str = NO_IMAGES,
    ) -> None:
        self.engine = engine
        self.vocabulary = vocabulary
        self.tokenizer = vocabulary.tokenizer
        self.template = vocabulary.template()
        if isinstance(images, ImageReader):
            self.template = replace(self.template, image_text=images.vision.written)
        self._images = images  # or why there can be none
        self.defaults = defaults  # the model's own choice of sampling parameters
        self.output_ceiling: int | None = None
        self.config = config or {}
        self.only_pools = only_pools
        self.hearing = hearing
        self._pooler = pooler or ModelError("this model gives no embeddings")

    @property
    def pooler(self) -> Pooler:
        if isinstance(self._pooler, ModelError):
            raise ModelError(str(self._pooler))
        return self._pooler

    @pooler.setter
    def pooler(self, pooler: Pooler) -> None:
        self._pooler = pooler

    def close(self) -> None:
        if self.engine.sight:
            self.engine.sight.close()
        if "_grammars" in vars(self):
            self._grammars.close()

    def override_defaults(self, settings: Settings) -> None:
        """Unlike the model's own, a `max_new_tokens` given here is also a ceiling."""
        defaults = sampling_defaults(settings)
        if "max_tokens" in defaults:
            defaults["max_tokens"] = self.output_ceiling = min(
                defaults["max_tokens"], self.engine.max_model_len
            )
        self.defaults |= defaults

    def use_template(
        self, source: str | None, calls: str | None = None, reasoning: str | None = None
    ) -> None:
        self.template = self.template.changed(source, calls, reasoning)

    def mark_images(self, messages: Sequence[Message], pictures: Pictures) -> Sequence[Message]:
        """The messages as text, for the template. Their images are added to `pictures`."""
        if not (count := sum(map(count_images, messages))):
            return messages
        self._reader.check_count(count)
        return [self._reader.marked(each, pictures) for each in messages]

    def render(
        self, messages: Sequence[Message], template: ChatTemplate | None = None, **options: Any
    ) -> str:
        pictures: Pictures = {}
        text = (template or self.template).render(self.mark_images(messages, pictures), **options)
        return illustrated(text, pictures)

    def encode(self, text: str, *, add_special_tokens: bool, must_fit: bool = False) -> list[int]:
        """With `must_fit`, a text far past the context's length is refused before its end."""
        if isinstance(text, ImageText):
            return self._reader.encode(
                text,
                lambda piece, is_first: self.encode(
                    piece, add_special_tokens=add_special_tokens and is_first, must_fit=must_fit
                ),
            )
        limit = self.engine.max_model_len
        context = f"This model's maximum context length is {limit} tokens"
        if len(text) > limit * MAX_CHARACTERS_PER_TOKEN:
            raise PromptTooLongError(
                f"{context}, and so at most {limit * MAX_CHARACTERS_PER_TOKEN} characters, "
                f"but the prompt has {len(text)}",
                -(-len(text) // MAX_CHARACTERS_PER_TOKEN),
                limit - 1,
            )
        if must_fit and (estimate := estimate_excess(self.tokenizer, text, limit)):
            raise PromptTooLongError(
                f"{context}, but the prompt has about {estimate}", estimate, limit - 1
            )
        return encode_in_pieces(self.tokenizer, text, add_special_tokens)

    def require_hearing(self) -> Hearing:
        if not self.hearing:
            raise RequestError("this model cannot transcribe; Whisper can", "model")
        return self.hearing

    def check_generates(self) -> None:
        if self.hearing:
            raise RequestError("this model only transcribes, at /v1/audio/transcriptions", "model")
        if self.only_pools:
            raise RequestError(
                "this model only gives embeddings or scores, and cannot generate", "model"
            )

    def prepare(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        form: ReplyForm | None = None,
        **spec: Any,
    ) -> list[Choice]:
        """The choices of one prompt. Further keywords are those of `RequestSpec`."""
        return self.prepare_all([prompt], RequestSpec(params, **spec), form)[0]

    def prepare_all(
        self, prompts: Iterable[Sequence[int]], spec: RequestSpec, form: ReplyForm | None = None
    ) -> list[list[Choice]]:
        """Each prompt's choices. What they have in common is worked out and held once."""
        self.check_generates()
        params, groups = spec.params, list(self.engine.inputs.prepare(prompts, spec))
        requests = [request for group in groups for request in group]
        phrases = self._bad_phrases(params.bad_words) if params.bad_words else None
        for request in requests:
            request.bad_phrases = phrases
            if ceiling := self.output_ceiling:
                request.max_length = min(request.max_length, request.prompt_length + ceiling)
        if constraint := self._with_budget(self._grammar(params, form), form):
            masks = Masks.for_sequences(constraint, len(requests), self._vocab_size)
            for request, own in zip(requests, masks, strict=True):
                request.constraint = own
        return [[Choice(request, self.tokenizer, form) for request in group] for group in groups]

    def prepare_pooling(
        self, inputs: Iterable[PoolingInput], modes: Sequence[str], **spec: Any
    ) -> list[Choice]:
        requests = self.engine.inputs.prepare_pooling(inputs, modes, **spec)
        return [Choice(request, self.tokenizer) for request in requests]

    def run(self, choices: Sequence[Choice]) -> abc.Generator[Delta, None, None]:
        """Generate until the choices are done, or the caller stops listening."""
        steps: SimpleQueue[Step | Exception] = SimpleQueue()
        outputs = OutputProcessor(self.engine, steps.put)
        try:
            outputs.add(choices)
            while outputs.unfinished:
                if isinstance(step := steps.get(), Exception):
                    raise step
                for delta in outputs.process(step):
                    delta.raise_if_failed()
                    yield delta
        finally:
            unfinished = outputs.abort(choices)
            outputs.thread.stop()
            for choice in unfinished:  # again, in case the thread had died
                self.engine.abort(choice.request)

    @property
    def _reader(self) -> ImageReader:
        if isinstance(self._images, str):
            raise RequestError(self._images, "messages")
        return self._images

    def _bad_phrases(self, words: Sequence[str]) -> BadPhrases:
        if (size := len("".join(words).encode(errors="replace"))) > MAX_BAD_WORD_BYTES:
            raise RequestError(
                f"bad_words has {size} bytes, and the limit is {MAX_BAD_WORD_BYTES}", "bad_words"
            )
        texts = (lead + word.lstrip() for word in words for lead in ("", " "))
        phrases = (self.tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return BadPhrases(
            self.engine.inputs.checked_ids(each, "bad_words") for each in phrases if each
        )

    def _grammar(self, params: SamplingParams, form: ReplyForm | None) -> Constraint | None:
        if not (params.structured_outputs or (form and form.constrains_calls)):
            return None
        if params.min_tokens or params.ignore_eos:
            raise RequestError(
                "min_tokens and ignore_eos cannot be used with strict or required tools", "tools"
            )
        return self._grammars.compile(params.structured_outputs, form)

    def _with_budget(self, grammar: Constraint | None, form: ReplyForm | None) -> Constraint | None:
        if (
            not (form and form.dialect.thinking)
            or form.thinking_budget is None
            or form.start == "answer"
        ):
            return grammar
        return ThinkingBudget(
            self.tokenizer,
            self._vocab_size,
            form.dialect.thinking,
            form.thinking_budget,
            grammar,
            is_open=form.start == "thinking",
        )

    @cached_property
    def _vocab_size(self) -> int:
        return max(self.engine.vocab_size, self.tokenizer.size)

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        # Indexing the vocabulary takes a moment, and many servers never need it.
        from plancha.text.grammar import GrammarCompiler

        return GrammarCompiler(self.tokenizer, self._vocab_size, self.engine.inputs.end_tokens)


def sampling_defaults(config: Settings) -> dict[str, Any]:
    defaults = {name: config.values[name] for name in MODEL_DEFAULTS if name in config}
    if "max_new_tokens" in config:
        defaults["max_tokens"] = config.size("max_new_tokens")
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ModelError(f"{config.origin}: {error}") from error
    return defaults
