"""Nemotron-H: each layer is one block, of Mamba-2, attention without RoPE, an MLP or experts."""

from dataclasses import replace
from typing import Any, ClassVar

from plancha.models.blocks import Block, PlainMlp, Residual
from plancha.models.llama import Llama
from plancha.models.mixture import Mixture, sigmoid_routing, unstack_experts
from plancha.models.parameters import Parameters
from plancha.models.recurrent import Mamba2, StateShape
from plancha.weights.settings import Settings

_PATTERN = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_STATE_KEYS = "n_groups", "ssm_state_size", "mamba_num_heads", "mamba_head_dim", "conv_kernel"


class NemotronH(Llama):
    defaults: ClassVar[dict[str, Any]] = {
        "conv_kernel": 4,
        "head_dim": 128,
        "layer_norm_epsilon": 1e-5,
        "max_position_embeddings": 4096,
    }
    unsupported = ("moe_latent_size",)
    may_turn_part = True  # as nothing is turned
    epsilon_key = "layer_norm_epsilon"
    embedding_name = "model.embeddings"
    final_norm_name = "model.norm_f"

    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        config.expect("mamba_hidden_act", "silu")
        if "layers_block_type" in config:
            kinds = config.items("layers_block_type", str)
        else:
            kinds = [_PATTERN.get(each, each) for each in config.text("hybrid_override_pattern")]
        own = {
            "layer_types": kinds,
            "num_hidden_layers": len(kinds),
            "hidden_act": config.text("mlp_hidden_act", "relu2"),
        }
        weights.rename(lambda name: name.replace("backbone.", "model.", 1))
        super().__init__(config.with_changes(own), weights, context)

    def layer(self, name: str, index: int) -> list[Residual]:
        return [Residual(self.norm(f"{name}.norm"), self.mixer(name, index))]

    def window(self, index: int) -> None:
        return None

    def mixer(self, layer: str, index: int) -> Block:
        name, config, weights = f"{layer}.mixer", self.config, self.weights
        match self.layer_type(index, *_PATTERN.values(), "linear_attention", "full_attention"):
            case "mamba" | "linear_attention":
                shape = StateShape.read(config, *_STATE_KEYS)
                return Mamba2.read(config, weights, name, shape, self.epsilon)
            case "attention" | "full_attention":
                return replace(self.attention(name, index), rope=None)
            case "mlp":
                return self._plain_mlp(name)
        count = config.size("n_routed_experts")
        unstack_experts(weights, f"{name}.experts", count)
        mlps = [self._plain_mlp(f"{name}.experts.{expert}") for expert in range(count)]
        if len({mlp.up.weight.rows for mlp in mlps}) > 1:
            raise weights.error(f"has experts of several sizes in {name}")
        routing = sigmoid_routing(config, weights, f"{name}.gate.e_score_correction_bias", count)
        shared = self._plain_mlp(f"{name}.shared_experts")
        return replace(Mixture.of(weights, f"{name}.gate", mlps, routing), shared=shared)

    def _plain_mlp(self, name: str) -> PlainMlp:
        """Its width is its tensor's, as layers may differ in that."""
        inner, *_ = self.weights.shape(f"{name}.up_proj.weight") or [1]
        return PlainMlp.read(self.weights, name, self.width, max(1, inner), self.activation)
