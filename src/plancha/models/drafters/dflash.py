"""DFlash and DFlash 2: a few layers that fill in a whole block of masks at once.

Each layer's keys and values for the text so far come straight from the target's states.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from plancha.graph.layers import Linear
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention, Block
from plancha.models.drafters.base import Trained, side_by_side
from plancha.models.drafters.separate import Separate
from plancha.models.llama import Llama
from plancha.models.parameters import Parameters
from plancha.weights.formats import Floats
from plancha.weights.settings import Settings

_MAX_BLOCK = 64


@dataclass(frozen=True)
class _Convolved:
    """A block between two short convolutions, whose weights its input changes."""

    block: Block
    changes: Linear
    weights: Floats  # [before or after, tap, column]

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        both = ops.linear(x, self.changes)
        before, after = (ops.columns(both, each) for each in np.split(np.arange(both.width), 2))
        y = self.block(ops, ops.convolve_chunk(x, before, self.weights[0]))
        y = ops.convolve_chunk(y, after, self.weights[1])
        return ops.add(add_to, y) if add_to else y


class Selector:
    """DFlash 2's choice among each position's likeliest tokens, given the choice before it."""

    def __init__(self, config: Settings, weights: Parameters, vocab_size: int, width: int) -> None:
        name, rank = "candidate_selector", config.size("selector_rank", 256)
        self.candidates = min(config.size("selector_top_k", 16), vocab_size)
        self.projection = weights.linear(f"{name}.hidden_projection", rank, width)
        books = [f"{name}.{role}_codebook" for role in ("predecessor", "successor")]
        for book in books:
            weights.move(f"{book}.weight", book)
        self._books = [weights.tensor(book, vocab_size, rank) for book in books]

    def load(self) -> None:
        """Read its tables, which `walk` needs."""
        self._stored = [book.read(0, book.rows) for book in self._books]

    def walk(
        self, anchor: int, positions: Sequence[tuple[list[tuple[int, float]], Floats]]
    ) -> Iterator[tuple[int, float]]:
        """From each position's candidates and projected state: a token, and its probability."""
        for candidates, state in positions:
            tokens = [token for token, _ in candidates]
            scores = self._rows(1, tokens) @ (self._rows(0, [anchor])[0] * state)
            scores += [logprob for _, logprob in candidates]
            anchor = tokens[int(scores.argmax())]
            yield anchor, float(1 / np.exp(scores - scores.max()).sum())

    def _rows(self, book: int, tokens: list[int]) -> Floats:
        return self._books[book].format.decode(self._stored[book][tokens])


class DFlash(Separate, Trained):
    def __init__(self, config: Settings, weights: Parameters, target: Llama) -> None:
        self._own = own = config.with_changes(config.section("dflash_config").values)
        self._is_authors = "speculators_model_type" not in own
        self._is_second = "layers.0.mlp_conv.base_kernel" in weights
        self._attentions: list[Attention] = []
        super().__init__(config, weights, target)
        self.block_size = own.size("block_size", 16 if self._is_authors else 8)
        if not 1 < self.block_size <= _MAX_BLOCK:
            raise own.wrong("block_size", f"from 2 to {_MAX_BLOCK}")
        self.mask_token = own.get("mask_token_id", int)
        if not 0 <= self.mask_token < self.vocab_size:
            raise own.wrong("mask_token_id", "one of the model's ids")
        # If so, each position guesses the token after its own.
        self.guesses_ahead = own.flag("sample_from_anchor", False)
        self._taps = self.checked_taps(self._read_taps())
        self._fuse = weights.linear("fc", self.width, len(self._taps) * target.width)
        self._context_norm = self.norm("hidden_norm")
        self.selector = None
        if self._is_second:
            self.selector = Selector(own, weights, self.vocab_size, self.width)

    def mixer(self, layer: str, index: int) -> Block:
        name, own = f"{layer}.self_attn", self._own
        attention = self.with_head_norms(self.attention(name, index), name)
        is_causal = slides = attention.state.window is not None
        if self._is_authors:
            is_causal = own.flag("is_causal", slides)
        elif own.flag("sliding_window_non_causal", self._is_second):
            is_causal = False
        state = replace(attention.state, only_drafts=True, sees_spans=not is_causal)
        self._attentions.append(replace(attention, state=state))
        return self._convolved(self._attentions[-1], f"{layer}.attention_conv")

    def mlp(self, name: str, index: int) -> Block:
        return self._convolved(super().mlp(name, index), f"{name}_conv")

    def follow(self, ops: Ops, residuals: Sequence[Value]) -> None:
        parts = [residuals[tap] for tap in self._taps]
        if self._is_authors and residuals[-1] in parts:  # transformers reports that one normed
            parts[parts.index(residuals[-1])] = ops.norm(residuals[-1], self.target.final_norm)
        context = ops.norm(ops.linear(side_by_side(ops, parts), self._fuse), self._context_norm)
        for attention in self._attentions:
            keys, values = (ops.linear(context, x) for x in (attention.key, attention.value))
            if attention.head_norms:
                keys = ops.norm(keys, attention.head_norms[1])
            ops.store(ops.rope(keys, self.rope), values, attention.state)

    def forward(self, ops: Ops) -> Value:
        own = self._own
        x = ops.embed(self.embedding, own.number("input_embedding_scale", 1))
        for block in (block for layer in self.layers for block in layer):
            x = block(ops, x)
        x = ops.norm(ops.select(x), self.final_norm)
        if self.selector:
            ops.report(ops.linear(x, self.selector.projection))
        logits = ops.scale(self.target_logits(ops, x), own.number("output_multiplier", 1))
        limit = own.get("final_logit_softcapping", float, 0)
        return ops.cap(logits, limit) if limit > 0 else logits

    def _read_taps(self) -> list[int]:
        """speculators counts the embedding as 0, and the authors count the first layer so."""
        if not self._is_authors:
            return self._own.items("aux_hidden_state_layer_ids", int)
        count, last = len(self.layers), len(self.target.layers) - 3
        spread = [round(1 + at * (last - 1) / max(1, count - 1)) for at in range(count)]
        usual = spread if count > 1 else [len(self.target.layers) // 2]
        return [1 + layer for layer in self._own.items("target_layer_ids", int, usual)]

    def _convolved(self, block: Block, name: str) -> Block:
        if not self._is_second:
            return block
        taps, size = self._own.size("conv_kernel_size", 2), self._own.size("conv_group_size", 16)
        if self.width % size:
            raise self._own.wrong("conv_group_size", f"a divisor of {self.width}")
        outputs = 2 * taps * self.width // size
        changes = self.weights.linear(f"{name}.kernel_projection", outputs, self.width)
        return _Convolved(
            block, changes, self.weights.values(f"{name}.base_kernel", 2, taps, self.width)
        )
