"""Llama. Its relatives derive from it, and override the parts in which they differ."""

from typing import Any, ClassVar

from plancha.graph.layers import AttentionState, Linear, Norm, Rope
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention, Block, GatedMlp, Heads, Residual, read_activation
from plancha.models.heads import Classifier, Dense, classifies
from plancha.models.parameters import Parameters
from plancha.models.rope import build_rope, read_scaling
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor


class Llama:
    # What transformers assumes where a config is silent.
    defaults: ClassVar[dict[str, Any]] = {}
    # Settings that would change the maths, and so must be off.
    unsupported: ClassVar[tuple[str, ...]] = ()
    # Whether RoPE may turn only part of each head.
    may_turn_part: ClassVar[bool] = False
    # Whether norms multiply by 1 + their weights.
    norms_add_one: ClassVar[bool] = False
    # The names in which relatives differ.
    epsilon_key = "rms_norm_eps"
    embedding_name = "model.embed_tokens"
    final_norm_name = "model.norm"
    attention_output_name = "o_proj"

    embedding_scale = 1.0

    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        usual = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
        self.config = config = config.with_defaults(usual | self.defaults)
        for key in self.unsupported:
            config.expect(key, False)
        self.weights, self.context, self.epsilon = weights, context, config.number(self.epsilon_key)
        self.vocab_size, self.width = config.size("vocab_size"), config.size("hidden_size")
        self.heads = Heads.read(config)
        self.activation = read_activation(config, "hidden_act")
        self.rope, self.max_positions = self.read_rope()
        if "embed_tokens.weight" in weights:  # embedding models are saved without their wrapper
            weights.rename(lambda name: name if name.startswith("lm_head.") else f"model.{name}")
        self.classifier = None
        if (kind := classifies(config)) and "score.weight" in weights:
            mode = "lasttoken" if kind == "Sequence" else "all"
            self.classifier = Classifier(mode, [], Dense.read(weights, "score", self.width))
        self.embedding, self.head = self.read_vocabulary()
        count = config.size("num_hidden_layers")
        self.layers = [self.layer(f"model.layers.{index}", index) for index in range(count)]
        self.final_norm = self.read_final_norm()

    def forward(self, ops: Ops) -> Value:
        x = ops.residual(ops.embed(self.embedding, self.embedding_scale))
        for layer in self.layers:
            for block in layer:
                x = block(ops, x)
            ops.residual(x)
        return self.logits(ops, x)

    def logits(self, ops: Ops, x: Value) -> Value:
        return ops.linear(ops.norm(ops.select(x), self.final_norm), self.head)

    def read_vocabulary(self) -> tuple[Tensor, Linear]:
        tied = self.config.flag("tie_word_embeddings", False)
        return self.weights.vocabulary(self.embedding_name, self.vocab_size, self.width, tied=tied)

    def read_final_norm(self) -> Norm:
        return self.norm(self.final_norm_name)

    def read_rope(self) -> tuple[Rope, int]:
        """With the number of positions that it serves."""
        scaling = read_scaling(self.config)
        if not self.may_turn_part:  # transformers ignores it there, and vLLM does not
            scaling.expect("partial_rotary_factor", 1)
        return self.rope_from(scaling, self.heads.dim)

    def rope_from(self, scaling: Settings, dim: int) -> tuple[Rope, int]:
        return build_rope(scaling, dim, self.config.size("max_position_embeddings"), self.context)

    def layer(self, name: str, index: int) -> list[Residual]:
        return [
            Residual(self.norm(f"{name}.input_layernorm"), self.mixer(name, index)),
            Residual(self.norm(f"{name}.post_attention_layernorm"), self.mlp(f"{name}.mlp", index)),
        ]

    def mixer(self, layer: str, index: int) -> Block:
        """The block through which tokens hear of each other."""
        return self.attention(f"{layer}.self_attn", index)

    def norm(self, name: str, width: int | None = None, groups: int = 1) -> Norm:
        weight = self.weights.tensor(f"{name}.weight", width or self.width)
        if self.norms_add_one and not self.config.flag("norm_weights_include_one", False):
            weight = Tensor.holding(name, weight.values() + 1)
        return Norm(weight, self.epsilon, groups=groups)

    def head_norms(self, name: str) -> tuple[Norm, Norm]:
        dim = self.heads.dim
        return self.norm(f"{name}.q_norm", dim), self.norm(f"{name}.k_norm", dim)

    def attention(self, name: str, index: int) -> Attention:
        parts = self.heads.projections(f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj")
        self.weights.unfuse(f"{name}.qkv_proj", parts, self.width)
        query, key, value = (
            self.weights.linear(n, len(rows), self.width) for n, rows in parts.items()
        )
        output = self.weights.linear(
            f"{name}.{self.attention_output_name}", self.width, query.weight.rows
        )
        state = AttentionState(
            self.heads.kv, self.heads.dim, self.heads.dim**-0.5, self.window(index)
        )
        self.check_biases("attention_bias", query, key, value, output)
        return Attention(query, key, value, output, state, self.rope)

    def mlp(self, name: str, index: int) -> Block:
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

    def layer_type(self, index: int, *kinds: str) -> str | None:
        """None if the config does not list them."""
        if "layer_types" not in self.config:
            return None
        listed: list[str] = self.config.items("layer_types", str)
        if len(listed) <= index or listed[index] not in kinds:
            raise self.config.wrong("layer_types", f"{' or '.join(kinds)} for each layer")
        return listed[index]

    def window(self, index: int) -> int | None:
        slides = self.slides(index) and "sliding_window" in self.config
        if kind := self.layer_type(index, "full_attention", "sliding_attention"):
            slides = kind == "sliding_attention"
        return self.config.size("sliding_window") if slides else None
