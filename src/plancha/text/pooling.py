"""Embedding, classifying and scoring: from texts to choices, and from those to numbers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain, cycle, groupby
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from plancha.cooperation import checkpoint
from plancha.engine.adapters import Adapter
from plancha.engine.pooling import PoolingInput, PoolingRequest
from plancha.errors import RequestError, brief, naming_index
from plancha.models.heads import unit
from plancha.text.choice import Choice
from plancha.text.generator import Generator
from plancha.text.template import ChatTemplate
from plancha.text.truncation import Truncation, encode_prompt
from plancha.weights.formats import Floats

Task = Literal["embed", "classify", "score", "token_embed", "token_classify"]
Pair = tuple[str, str]
Input = str | list[int] | Pair

_NATURES = {
    "embed": "gives embeddings",
    "classify": "is a classifier",
    "token_classify": "labels each token",
}
_ROLES = "query", "document"
_PAIR_ROLE = re.compile(r"""["']document["']""")


class _Piece(NamedTuple):
    given: Input
    role: str | None  # the name of its prompt, if an embedder compares a query with a document
    adapter: Adapter | None


def own_task(generator: Generator) -> Task:
    if not (pooler := generator.pooler).labels:
        return "embed"
    return "token_classify" if "all" in pooler.modes else "classify"


@dataclass
class PoolingJob:
    """One call's work, for one task."""

    generator: Generator
    task: Task
    truncation: Truncation | None = None
    prompt_name: str | None = None
    instruction: str | None = None  # a prefix in place of a named one
    add_special_tokens: bool = True
    dimensions: int | None = None
    activates: bool | None = None
    template: ChatTemplate | None = None  # for pairs, in place of the model's
    count: Callable[[int], None] = lambda tokens: None  # hears each input's length
    choices: list[Choice] = field(default_factory=list, init=False)
    groups: list[list[Choice]] = field(default_factory=list, init=False)  # each input's choices

    def __post_init__(self) -> None:
        self._pooler = pooler = self.generator.pooler
        self._template = self.template or self.generator.template
        own, task = own_task(self.generator), self.task
        # One query goes with many documents, and is tokenized once.
        self._bare = lru_cache(2)(partial(_bare_tokens, self.generator, self.truncation))
        self._compares = task == "score" and own == "embed"
        if self._compares and not (pooler.is_trained or self.generator.only_pools):
            raise RequestError("this model was not trained to rank; serve a reranker", "model")
        if task == "score" and len(pooler.labels) > 1:
            raise RequestError(
                f"this model has {len(pooler.labels)} labels, not one score", "model"
            )
        if own != task and (own, task) not in {
            ("embed", "score"),
            ("embed", "token_embed"),
            ("classify", "score"),
        }:
            raise RequestError(f"this model {_NATURES[own]}, and cannot {task}", "model")
        if self.dimensions is not None and (
            pooler.labels or not 0 < self.dimensions <= pooler.width
        ):
            raise RequestError(
                f"dimensions must be at most this model's {pooler.width}, of an embedding",
                "dimensions",
            )
        if self.prompt_name is not None and self.prompt_name not in pooler.prompts:
            raise RequestError(
                f"this model has no prompt {brief(self.prompt_name)}; "
                f"it has {', '.join(pooler.prompts) or 'none'}",
                "prompt_name",
            )

    def prepare(
        self, inputs: Sequence[Input], adapters: Sequence[Adapter | None], **spec: Any
    ) -> list[Choice]:
        """To score, each input is a pair. Further keywords are those of `RequestSpec`."""
        modes = ["all"] if self.task == "token_embed" else self._pooler.modes
        pieces: list[_Piece] = [_Piece(x, None, y) for x, y in zip(inputs, adapters, strict=True)]
        sides: list[list[_Piece]] = []
        if self._compares:
            for pair, _, adapter in pieces:
                texts = zip(cast(Pair, pair), _ROLES, strict=True)
                sides.append([_Piece(text, role, adapter) for text, role in texts])
            pieces = list(dict.fromkeys(chain.from_iterable(sides)))
        with naming_index(len(inputs) > 1 and not self._compares) as numbered:
            for adapter, alike in groupby(numbered(pieces), lambda piece: piece.adapter):
                encoded = map(self._encode, alike)
                self.choices += self.generator.prepare_pooling(
                    encoded, modes, adapter=adapter, **spec
                )
        found = dict(zip(pieces, self.choices, strict=True)) if sides else {}
        self.groups = [[found[side] for side in pair] for pair in sides]
        self.groups = self.groups or [[choice] for choice in self.choices]
        return self.choices

    def result(self, choice: Choice) -> Floats:
        checkpoint()
        pooler, values = self._pooler, cast(PoolingRequest, choice.request).pooled()
        values = (values if self.task == "token_embed" else pooler.finish(values))[
            ..., : self.dimensions
        ]
        activates = pooler.activates if self.activates is None else self.activates
        return pooler.activation(values) if activates else values

    def scores(self) -> list[float]:
        if not self._compares:
            return [float(self.result(choice)[0]) for choice in self.choices]
        vectors = {choice: unit(self.result(choice)) for choice in self.choices}
        return [float(np.sum(vectors[query] * vectors[other])) for query, other in self.groups]

    def _encode(self, piece: _Piece) -> PoolingInput:
        (given, role, _), pooler = piece, self._pooler
        prefix = pooler.prompts.get(role or self.prompt_name or "", pooler.default_prompt)
        if self.instruction is not None and role != "document":
            prefix = self.instruction
        if isinstance(given, tuple):
            encoded = self._pair(prefix, *given)
        elif isinstance(given, str):
            encoded = self._text(prefix, given)
        else:
            prompt = encode_prompt(self.generator, given, self.truncation, adds=False)
            encoded = PoolingInput(prompt.tokens)
        self.count(len(encoded.tokens))
        return encoded

    def _text(self, prefix: str, text: str) -> PoolingInput:
        if self._pooler.template_variables is not None and self.add_special_tokens:
            return self._templated(partial(self._render, prefix, ["user"]), text)
        tokenizer, adds = self.generator.tokenizer, self.add_special_tokens
        prompt = encode_prompt(
            self.generator, self._cased(prefix + text), self.truncation, adds=adds
        )
        skipped = 0
        if prefix and not self._pooler.pools_prompt:
            skipped = adds * len(tokenizer.frame.before) + len(self._bare(self._cased(prefix)))
        return PoolingInput(prompt.tokens, skipped=skipped)

    def _pair(self, prefix: str, query: str, document: str) -> PoolingInput:
        if pattern := self._pooler.pair_pattern:
            return self._templated(partial(_fill, pattern), query, document)
        if _PAIR_ROLE.search(self._template.source or ""):
            render = partial(self._render, prefix, _ROLES)
            return self._templated(render, query, document)
        frame = self.generator.tokenizer.pair_frame
        texts = [self._bare(self._cased(text)) for text in (prefix + query, document)]
        first, second = self._fit(texts, len(frame.before + frame.between + frame.after))
        start = 0 if frame.second_type is None else len(frame.before + first) + frame.second_type
        return PoolingInput(frame.before + first + frame.between + second + frame.after, start)

    def _templated(self, render: Callable[..., str], *texts: str) -> PoolingInput:
        """It is the texts that are cut, as a template's last words ask for the verdict."""

        def encode(text: str) -> list[int]:
            return self.generator.encode(text, add_special_tokens=False, must_fit=True)

        if not (truncation := self.truncation):
            return PoolingInput(encode(render(*texts)))
        whole, framing = list(map(self._bare, texts)), len(encode(render(*[""] * len(texts))))
        while True:
            parts = zip(texts, whole, self._fit(whole, framing), strict=True)
            decode = self.generator.tokenizer.decode
            cut = [
                text if len(all_) == len(kept) < truncation.kept else decode(kept)
                for text, all_, kept in parts
            ]
            tokens = encode(render(*cut))
            if len(tokens) <= truncation.kept:
                return PoolingInput(tokens)
            framing += len(tokens) - truncation.kept

    def _render(self, prefix: str, roles: Sequence[str], *texts: str) -> str:
        turns = [("system", prefix)] * bool(prefix) + list(zip(roles, texts, strict=True))
        messages = [{"role": role, "content": text} for role, text in turns]
        variables = self._pooler.template_variables or {}
        return self._template.render_verbatim(messages, variables)

    def _fit(self, texts: list[list[int]], framing: int) -> list[list[int]]:
        """The longer text is cut first."""
        if not self.truncation:
            return texts
        if (room := self.truncation.kept - framing) < len(texts):
            raise RequestError(
                f"{self.truncation.kept} tokens leave no room beside the model's own {framing}",
                "truncate_prompt_tokens",
            )
        sizes = list(map(len, texts))
        for done, at in enumerate(sorted(range(len(texts)), key=sizes.__getitem__)):
            sizes[at] = min(sizes[at], room // (len(texts) - done))
            room -= sizes[at]
        is_left = self.truncation.side == "left"
        return [
            x[len(x) - size :] if is_left else x[:size]
            for x, size in zip(texts, sizes, strict=True)
        ]

    def _cased(self, text: str) -> str:
        return text.lower() if self._pooler.lowers_case else text


def _bare_tokens(generator: Generator, truncation: Truncation | None, text: str) -> list[int]:
    # More are kept than could fit, so that the longer of two texts can still be told.
    loose = truncation and truncation._replace(kept=1 << 30)
    return encode_prompt(generator, text, loose, adds=False).tokens


def _fill(pattern: str, query: str, document: str) -> str:
    texts = {"{query}": query, "{document}": document}
    return re.sub("{query}|{document}", lambda found: texts[found[0]], pattern)


def pair_up(queries: object, documents: object) -> list[Pair]:
    """One query goes with every document, and several each with its own."""
    firsts, seconds = ([x] if isinstance(x, str) else x for x in (queries, documents))
    if not (isinstance(firsts, Sequence) and isinstance(seconds, Sequence) and firsts and seconds):
        raise RequestError("there must be a query and at least one document", "documents")
    if wrong := [each for each in (*firsts, *seconds) if not isinstance(each, str)]:
        raise RequestError(f"only text can be scored, not {brief(wrong[0])}", "documents")
    if len(firsts) not in (1, len(seconds)):
        raise RequestError(
            f"there are {len(firsts)} queries but {len(seconds)} documents", "documents"
        )
    return list(zip(cycle(firsts), seconds))
