"""ModernBERT: norms first, RoPE, a gated MLP, and local attention in most layers."""

from typing import Any, ClassVar

from plancha.graph.layers import Bidirectional, Rope
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention, GatedMlp, MlpNames, Residual
from plancha.models.encoder import Encoder
from plancha.models.heads import Classifier, Dense, LayerNorm, head_activation
from plancha.models.rope import build_rope, scaling_by_type

_MLP_NAMES = MlpNames(down="Wo", gate_and_up="Wi")
_BASES = {"sliding_attention": ("local", 10_000), "full_attention": ("global", 160_000)}


class ModernBert(Encoder):
    defaults: ClassVar[dict[str, Any]] = {"layer_norm_eps": 1e-5, "max_position_embeddings": 8192}
    own_keys: ClassVar[dict[str, str]] = {
        "hidden_activation": "hidden_act",
        "norm_eps": "layer_norm_eps",
    }
    wrapper = "model"
    unused = r"decoder\.|head\."

    def check_config(self) -> None:
        config = self.config
        config.expect("classifier_pooling", "cls", "mean")
        self.ropes: dict[str, Rope] = {}
        for kind, (word, base) in _BASES.items():
            default = {"rope_theta": config.number(f"{word}_rope_theta", base)}
            self.ropes[kind], self.max_positions = build_rope(
                scaling_by_type(config, kind, default),
                self.heads.dim,
                config.size("max_position_embeddings"),
                self.context,
            )

    def read_layers(self) -> None:
        self.embedding = self.table("embeddings.tok_embeddings")
        self.embedding_norm, self.final_norm = self.norm("embeddings.norm"), self.norm("final_norm")
        self.blocks: list[Residual] = []
        for index in range(self.depth):
            layer, sizes = f"layers.{index}", (self.width, self.inner)
            before = None
            if index:
                before = self.smoothed(self.norm(f"{layer}.attn_norm"), layer, "attn.Wqkv")
            between = self.smoothed(self.norm(f"{layer}.mlp_norm"), layer, "mlp.Wi")
            mlp = GatedMlp.read(self.weights, f"{layer}.mlp", *sizes, self.activation, _MLP_NAMES)
            self.blocks += [
                Residual(before, self.attention(f"{layer}.attn", self.layer_type(index))),
                Residual(between, mlp),
            ]

    def forward(self, ops: Ops) -> Value:
        x = ops.norm(ops.embed(self.embedding), self.embedding_norm)
        for block in self.blocks:
            x = block(ops, x)
        return ops.norm(ops.select(x), self.final_norm)

    def layer_type(self, index: int) -> str:
        if "layer_types" not in self.config:
            is_local = index % self.config.size("global_attn_every_n_layers", 3)
            return "sliding_attention" if is_local else "full_attention"
        listed: list[str] = self.config.items("layer_types", str)
        if len(listed) <= index or listed[index] not in _BASES:
            raise self.config.wrong("layer_types", f"{' or '.join(_BASES)} for each layer")
        return listed[index]

    def attention(self, name: str, kind: str) -> Attention:
        query, key, value = self.projections(f"{name}.Wqkv", *(f"{name}.{role}" for role in "qkv"))
        output = self.weights.linear(f"{name}.Wo", self.width, query.weight.rows)
        window = self.config.size("local_attention", 128) // 2 + 1
        heads, is_local = self.heads, kind == "sliding_attention"
        rule = Bidirectional(heads.kv, heads.dim, heads.dim**-0.5, window if is_local else None)
        return Attention(query, key, value, output, rule, self.ropes[kind])

    def sequence_head(self) -> Classifier:
        return self.token_head()._replace(mode=self.config.text("classifier_pooling", "cls"))

    def token_head(self) -> Classifier:
        activation = head_activation(self.config, "classifier_activation", "gelu")
        dense = Dense.read(self.weights, "head.dense", self.width, activation)
        if len(dense.weight) != self.width:
            raise self.weights.error("has a head.dense that is not square")
        norm = self.norm("head.norm")
        scaling = LayerNorm(
            norm.weight.values(), norm.bias.values() if norm.bias else 0, self.epsilon
        )
        return super().token_head()._replace(hidden=[dense, scaling])
