"""Qwen2 and Qwen2.5: Llama with biases, and optionally a window in the upper layers."""

from typing import Any, ClassVar

from plancha.graph.layers import Linear
from plancha.models.llama import Llama


class Qwen2(Llama):
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 32_768, "sliding_window": 4096}
    unsupported = ("dual_chunk_attention_config",)

    def check_biases(self, key: str, *layers: Linear) -> None:
        if self.config.text("model_type") != "qwen2":  # which has them whatever its config says
            super().check_biases(key, *layers)

    def slides(self, index: int) -> bool:
        first = self.config.get("max_window_layers", int, 28)
        return self.config.flag("use_sliding_window", False) and index >= first
