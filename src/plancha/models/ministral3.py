"""Ministral 3: Mistral whose queries grow with the position, past the original context."""

from dataclasses import replace
from typing import Any, ClassVar

from plancha.graph.layers import Rope
from plancha.models.blocks import Attention
from plancha.models.mistral import Mistral
from plancha.models.rope import read_scaling


class Ministral3(Mistral):
    defaults: ClassVar[dict[str, Any]] = {"head_dim": 128, "rms_norm_eps": 1e-5}

    def read_rope(self) -> tuple[Rope, int]:
        (rope, positions), scaling = super().read_rope(), read_scaling(self.config)
        self.query_rope = rope
        if scaling.values.get("llama_4_scaling_beta"):
            growth = scaling.number("llama_4_scaling_beta")
            period = scaling.size("original_max_position_embeddings")
            self.query_rope = replace(rope, growth=growth, period=period)
        return rope, positions

    def attention(self, name: str, index: int) -> Attention:
        return replace(super().attention(name, index), query_rope=self.query_rope)
