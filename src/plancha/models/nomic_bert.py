"""nomic-bert: BERT with RoPE and a gated MLP."""

from typing import Any, ClassVar

from plancha.models.bert import Bert, Names
from plancha.models.blocks import Block, GatedMlp, MlpNames
from plancha.models.rope import build_rope, read_scaling
from plancha.weights.tensor import Tensor

_MLP_NAMES = MlpNames(gate="fc12", up="fc11", down="fc2")
# The authors' own code has these switches, of which their dense models use none.
_FIXED_SETTINGS: dict[str, object] = {
    "activation_function": "swiglu",
    "causal": False,
    "moe_every_n_layers": 0,
    "parallel_block": False,
    "prenorm": False,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "use_rms_norm": False,
}


class NomicBert(Bert):
    defaults: ClassVar[dict[str, Any]] = Bert.defaults | {
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rope_theta": 1000,
    }
    own_keys: ClassVar[dict[str, str]] = {
        "layer_norm_epsilon": "layer_norm_eps",
        "max_trained_positions": "max_position_embeddings",
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "rotary_emb_base": "rope_theta",
    }
    wrapper = "(nomic_)?bert"
    names = Names(
        layers="encoder.layers",
        projections=tuple(f"self_attn.{role}_proj" for role in "qkv"),
        fused="attn.Wqkv",
        output="attn.out_proj",
        attention_norm="norm1",
        ups=("mlp.fc11", "mlp.fc12"),
        mlp_norm="norm2",
    )

    def check_config(self) -> None:
        for key, value in _FIXED_SETTINGS.items():
            self.config.expect(key, value)
        self.rope, self.max_positions = build_rope(
            read_scaling(self.config), self.heads.dim, self.max_positions, self.context
        )

    def usual_name(self, name: str) -> str:
        return super().usual_name(name).replace("emb_ln.", "embeddings.LayerNorm.")

    def read_positions(self) -> Tensor | None:
        return None

    def mlp(self, layer: str) -> Block:
        sizes = self.width, self.inner
        return GatedMlp.read(self.weights, f"{layer}.mlp", *sizes, self.activation, _MLP_NAMES)
