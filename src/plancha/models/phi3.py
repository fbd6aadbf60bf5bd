"""Phi-3 and Phi-4: Llama with fused projections, and sometimes a window or LongRoPE."""

from typing import Any, ClassVar

from plancha.models.llama import Llama


class Phi3(Llama):
    defaults: ClassVar[dict[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    }
    may_turn_part = True

    def slides(self, index: int) -> bool:
        return True
