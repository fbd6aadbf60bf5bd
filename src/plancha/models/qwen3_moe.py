"""Qwen3 with routed experts."""

from typing import Any, ClassVar

from plancha.graph.layers import Routing
from plancha.models.blocks import Block
from plancha.models.llama import Llama
from plancha.models.mixture import Mixture, read_gated_experts
from plancha.models.parameters import Parameters
from plancha.models.qwen2 import Qwen2
from plancha.models.qwen3 import Qwen3
from plancha.weights.settings import Settings


class Qwen3Moe(Qwen3):
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults

    def slides(self, index: int) -> bool:
        return self.config.flag("use_sliding_window", False)

    def mlp(self, name: str, index: int) -> Block:
        return read_mixture(self, name, index) or super().mlp(name, index)


class Qwen3VlMoe(Qwen3Moe):
    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        super().__init__(config.with_changes({"norm_topk_prob": True}), weights, context)


def read_mixture(model: Llama, name: str, index: int) -> Mixture | None:
    """None for a dense layer."""
    config, weights = model.config, model.weights
    is_dense = index in config.items("mlp_only_layers", int, [])
    if is_dense or (index + 1) % config.size("decoder_sparse_step", 1):
        return None
    count = config.size("num_experts" if "num_experts" in config else "num_local_experts")
    sizes = count, model.width, config.size("moe_intermediate_size")
    mlps = read_gated_experts(weights, f"{name}.experts", sizes, model.activation)
    routing = Routing(config.size("num_experts_per_tok"), config.flag("norm_topk_prob", False))
    return Mixture.of(weights, f"{name}.gate", mlps, routing)
