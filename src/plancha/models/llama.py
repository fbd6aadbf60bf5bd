"""Llama. Its relatives derive from it, and override the parts in which they differ."""

from typing import Any, ClassVar

from plancha.graph.layers import AttentionState, Linear, Norm
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention, GatedMlp, Heads, Mixture, read_activation
from plancha.models.parameters import Parameters
from plancha.models.rope import build_rope, read_scaling
from plancha.weights.settings import Settings


class Llama:
    # What transformers assumes where a config is silent.
    defaults: ClassVar[dict[str, Any]] = {}
    # Settings that would change the maths, and so must be off.
    unsupported: ClassVar[tuple[str, ...]] = ()
    # Whether RoPE may turn only part of each head.
    may_turn_part: ClassVar[bool] = False

    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        usual = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
        self.config = config = config.with_defaults(usual | self.defaults)
        for key in self.unsupported:
            config.expect(key, False)
        self.weights = weights
        self.vocab_size, self.width = config.size("vocab_size"), config.size("hidden_size")
        self.heads = Heads.read(config)
        self.activation = read_activation(config, "hidden_act")
        scaling = read_scaling(config)
        self.rope, self.max_positions = build_rope(
            scaling, self.heads.dim, config.size("max_position_embeddings"), context
        )
        if not self.may_turn_part:  # transformers ignores it there, and vLLM does not
            scaling.expect("partial_rotary_factor", 1)
        if "embed_tokens.weight" in weights:  # embedding models are saved without their wrapper
            weights.rename(lambda name: name if name.startswith("lm_head.") else f"model.{name}")
        tied = config.flag("tie_word_embeddings", False)
        self.embedding, self.head = weights.vocabulary(
            "model.embed_tokens", self.vocab_size, self.width, tied=tied
        )
        count = config.size("num_hidden_layers")
        self.layers = [self.layer(f"model.layers.{index}", index) for index in range(count)]
        self.final_norm = self.norm("model.norm")

    def forward(self, ops: Ops) -> Value:
        x = ops.embed(self.embedding)
        for attention_norm, attention, mlp_norm, mlp in self.layers:
            x = attention(ops, ops.norm(x, attention_norm), add_to=x)
            x = mlp(ops, ops.norm(x, mlp_norm), add_to=x)
        return ops.linear(ops.norm(ops.select(x), self.final_norm), self.head)

    def layer(self, name: str, index: int) -> tuple[Any, ...]:
        return (
            self.norm(f"{name}.input_layernorm"),
            self.attention(f"{name}.self_attn", index),
            self.norm(f"{name}.post_attention_layernorm"),
            self.mlp(f"{name}.mlp", index),
        )

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.weights.tensor(f"{name}.weight", width or self.width)
        return Norm(weight, self.config.number("rms_norm_eps"))

    def head_norms(self, name: str) -> tuple[Norm, Norm]:
        return self.norm(f"{name}.q_norm", self.heads.dim), self.norm(
            f"{name}.k_norm", self.heads.dim
        )

    def attention(self, name: str, index: int) -> Attention:
        parts = self.heads.projections(f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj")
        self.weights.unfuse(f"{name}.qkv_proj", parts, self.width)
        query, key, value = (
            self.weights.linear(n, len(rows), self.width) for n, rows in parts.items()
        )
        output = self.weights.linear(f"{name}.o_proj", self.width, query.weight.rows)
        state = AttentionState(
            self.heads.kv, self.heads.dim, self.heads.dim**-0.5, self.window(index)
        )
        self.check_biases("attention_bias", query, key, value, output)
        return Attention(query, key, value, output, state, self.rope)

    def mlp(self, name: str, index: int) -> GatedMlp | Mixture:
        inner = self.config.size("intermediate_size")
        mlp = GatedMlp.read(self.weights, name, self.width, inner, self.activation)
        self.check_biases("mlp_bias", mlp.gate, mlp.up, mlp.down)
        return mlp

    def check_biases(self, key: str, *layers: Linear) -> None:
        """transformers would drop a bias that the config denies. GPTQ's tools save zeros."""
        for layer in () if self.config.flag(key, True) else layers:
            if layer.bias and layer.bias.values().any():
                raise self.weights.error(f"has {layer.name}.bias, but sets {key} to false")

    def slides(self, index: int) -> bool:
        """Whether a layer has a window, where the config does not list its layers' types."""
        return False

    def window(self, index: int) -> int | None:
        slides = self.slides(index) and "sliding_window" in self.config
        if "layer_types" in self.config:
            kinds = self.config.items("layer_types", str)
            if len(kinds) <= index or kinds[index] not in ("full_attention", "sliding_attention"):
                raise self.config.wrong("layer_types", "full or sliding attention for each layer")
            slides = kinds[index] == "sliding_attention"
        return self.config.size("sliding_window") if slides else None
