"""What the drafters that have checkpoints of their own share: Llama's layers, and a vocabulary."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from plancha.graph.layers import Linear
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention
from plancha.models.llama import Llama
from plancha.models.parameters import Parameters
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

# The logit of a token that a reduced vocabulary lacks.
_NEVER = -1e4


class Separate(Llama):
    """speculators' files have the layers' shapes in a section, and the authors' at the top."""

    may_turn_part = True

    def __init__(self, whole: Settings, weights: Parameters, target: Llama) -> None:
        self.target = target
        config = whole.section("transformer_layer_config")
        config = config if config.values else whole
        if config.size("vocab_size") > target.vocab_size:
            raise weights.error("is a drafter for a model with another vocabulary")
        weights.ignore(r"t2d$|verifier_")
        weights.move("midlayer.", "layers.0.")
        weights.rename(lambda name: re.sub(r"^(?=layers\.|norm\.|embed_tokens\.)", "model.", name))
        super().__init__(config, weights, None)
        self._targets = self._read_reduction() if "d2t" in weights else None
        if self._targets is None and self.head.weight.rows != target.vocab_size:
            self._targets = np.arange(self.head.weight.rows)
        self.vocab_size = target.vocab_size

    def read_vocabulary(self) -> tuple[Tensor, Linear]:
        """Each is the target's, unless the drafter has one of its own."""
        weights, embedding, head = self.weights, self.target.embedding, self.target.head
        if shape := weights.shape(name := "model.embed_tokens.weight"):
            own = weights.tensor(name, shape[0], self.width)
            # It is all but always a copy, so a target's rounded one does as well.
            is_copy = embedding.format.is_quantised or own.equals(embedding)
            if own.rows == embedding.rows and not (own.shape == embedding.shape and is_copy):
                embedding = own
        if shape := weights.shape("lm_head.weight"):
            head = weights.linear("lm_head", min(shape[0], self.target.vocab_size), self.width)
        if {embedding.columns, head.weight.columns} != {self.width}:
            raise weights.error("is a drafter for a model of another width")
        return embedding, head

    def with_head_norms(self, attention: Attention, name: str) -> Attention:
        has_norms = f"{name}.q_norm.weight" in self.weights
        return replace(attention, head_norms=self.head_norms(name) if has_norms else None)

    def checked_taps(self, taps: Sequence[int]) -> Sequence[int]:
        """Tap i is the input of the target's layer i."""
        if not taps or not all(0 <= tap <= len(self.target.layers) for tap in taps):
            raise self.weights.error("reads layers that the model does not have")
        return taps

    def target_logits(self, ops: Ops, x: Value) -> Value:
        """By the target's ids, so that its sampler, masks and seed all apply."""
        logits = ops.linear(x, self.head)
        if self._targets is None:
            return logits
        zeros, never = np.zeros((1, x.width), np.float32), np.full(1, _NEVER, np.float32)
        filler = ops.linear(x, Linear(Tensor.holding("zeros", zeros), Tensor.holding("", never)))
        order = np.full(self.vocab_size, logits.width)
        order[self._targets] = np.arange(logits.width)
        return ops.columns(ops.join(logits, filler, 1), order)

    def _read_reduction(self) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
        """`d2t` has the offset from each of the drafter's ids to the target's."""
        count = self.head.weight.rows
        targets = [at + each for at, each in enumerate(self.weights.integers("d2t", count))]
        if not all(0 <= each < self.target.vocab_size for each in targets):
            raise self.weights.error("is a drafter for a model with another vocabulary")
        return np.array(targets)
