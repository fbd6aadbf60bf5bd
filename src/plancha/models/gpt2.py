"""GPT-2: learned positions, layer norms and an ungated MLP."""

from plancha.graph.layers import AttentionState, Linear, Norm
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention, Heads, read_activation
from plancha.models.parameters import Parameters
from plancha.weights.settings import Settings

_USUAL_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


class Gpt2:
    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        config.expect("scale_attn_weights", True)
        config.expect("scale_attn_by_inverse_layer_idx", False)
        config.expect("add_cross_attention", False)
        config = config.with_defaults({"activation_function": "gelu_new"})
        if "n_embd" in config:
            config = config.with_changes(
                {usual: config.values.get(own) for own, usual in _USUAL_NAMES.items()}
            )
        self.vocab_size = config.size("vocab_size")
        self.max_positions = config.size("max_position_embeddings")
        self.activation = read_activation(config, "activation_function")
        width, heads = config.size("hidden_size"), Heads.read(config)
        inner = config.size("intermediate_size", 4 * width)
        weights.rename(lambda name: name.removeprefix("transformer."))

        def norm(name: str) -> Norm:
            weight, bias = (weights.tensor(f"{name}.{part}", width) for part in ("weight", "bias"))
            return Norm(weight, config.number("layer_norm_epsilon", 1e-5), bias)

        def layer(name: str) -> tuple[Norm, Attention, Norm, Linear, Linear]:
            if not config.flag("matrices_are_by_output", False):
                for matrix in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):
                    weights.transpose(f"{name}.{matrix}.weight")
            parts = heads.projections(*(f"{name}.attn.c_attn.{part}" for part in "qkv"))
            weights.unfuse(f"{name}.attn.c_attn", parts, width)
            query, key, value = (weights.linear(part, width, width) for part in parts)
            output = weights.linear(f"{name}.attn.c_proj", width, width)
            state = AttentionState(heads.kv, heads.dim, heads.dim**-0.5)
            return (
                norm(f"{name}.ln_1"),
                Attention(query, key, value, output, state),
                norm(f"{name}.ln_2"),
                weights.linear(f"{name}.mlp.c_fc", inner, width),
                weights.linear(f"{name}.mlp.c_proj", width, inner),
            )

        tied = config.flag("tie_word_embeddings", True)
        self.embedding, self.head = weights.vocabulary("wte", self.vocab_size, width, tied=tied)
        self.positions = weights.tensor("wpe.weight", self.max_positions, width)
        self.layers = [layer(f"h.{index}") for index in range(config.size("num_hidden_layers"))]
        self.final_norm = norm("ln_f")

    def forward(self, ops: Ops) -> Value:
        x = ops.add(ops.embed(self.embedding), ops.embed_positions(self.positions))
        for attention_norm, attention, mlp_norm, up, down in self.layers:
            x = attention(ops, ops.norm(x, attention_norm), add_to=x)
            x = ops.linear(
                ops.activated(ops.norm(x, mlp_norm), up, self.activation), down, add_to=x
            )
        return ops.linear(ops.norm(ops.select(x), self.final_norm), self.head)
