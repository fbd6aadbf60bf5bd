"""DeepSeek V3's layout, which GLM-4.7-Flash shares: latent attention, and experts by sigmoids."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from plancha.graph.layers import AttentionState, Linear, Norm, Rope
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import MAX_HEAD_DIM, Block, GatedMlp
from plancha.models.llama import Llama
from plancha.models.mixture import Mixture, read_gated_experts, sigmoid_routing
from plancha.models.parameters import Parameters
from plancha.models.rope import read_scaling
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

# transformers gives the latents' norms this, whatever the config says.
_LATENT_EPSILON = 1e-6


@dataclass(frozen=True)
class LatentAttention:
    """Only the latent and one turned key are cached, as a single head that all the queries share.

    Each head's key matrix is folded into its query, and its value matrix is applied to its result.
    That holds for a prompt too, which would otherwise have other bits than decoding gives.
    """

    query_latent: tuple[Linear, Norm] | None
    queries: tuple[Linear, Linear]  # their plain dimensions, and those that RoPE turns
    keys: tuple[Linear, Linear]  # the latent, and the turned key
    latent_norm: Norm
    key_matrices: list[Tensor]
    value_matrices: list[Tensor]
    output: Linear
    rope: Rope
    state: AttentionState

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        latent, turned_key = (ops.linear(x, each) for each in self.keys)
        if self.query_latent:
            x = ops.norm(ops.linear(x, self.query_latent[0]), self.query_latent[1])
        plain, turned = (ops.linear(x, each) for each in self.queries)
        folded = ops.linear_by_head(plain, self.key_matrices)
        queries = ops.join(ops.rope(turned, self.rope), folded, len(self.key_matrices))
        key = ops.join(ops.rope(turned_key, self.rope), ops.norm(latent, self.latent_norm), 1)
        y = ops.linear_by_head(ops.attend(queries, key, key, self.state), self.value_matrices)
        return ops.linear(y, self.output, add_to)


class DeepseekV3(Llama):
    defaults: ClassVar[dict[str, Any]] = {
        "first_k_dense_replace": 3,
        "max_position_embeddings": 4096,
        "n_group": 8,
        "routed_scaling_factor": 2.5,
        "topk_group": 4,
    }

    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        config.expect("moe_layer_freq", 1)
        own = {"head_dim": config.size("qk_rope_head_dim"), "num_key_value_heads": 1}
        super().__init__(config.with_changes(own), weights, context)
        for draft in range(min(config.get("num_nextn_predict_layers", int, 1), 8)):
            weights.move(f"model.layers.{len(self.layers) + draft}.", f"mtp.layers.{draft}.")

    def mixer(self, layer: str, index: int) -> Block:
        name, config, weights, width = f"{layer}.self_attn", self.config, self.weights, self.width
        heads, turned, rank = self.heads.queries, self.heads.dim, config.size("kv_lora_rank")
        plain, value_dim = config.size("qk_nope_head_dim"), config.size("v_head_dim")
        if max(rank + turned, plain) > MAX_HEAD_DIM:
            raise config.wrong("kv_lora_rank", f"at most {MAX_HEAD_DIM} with the turned dimensions")
        query_latent, query_name, inputs = None, f"{name}.q_proj", width
        if config.values.get("q_lora_rank"):
            query_name, inputs = f"{name}.q_b_proj", config.size("q_lora_rank")
            norm = self._latent_norm(f"{name}.q_a_layernorm", inputs)
            query_latent = weights.linear(f"{name}.q_a_proj", inputs, width), norm
        return LatentAttention(
            query_latent,
            self._plain_and_turned(query_name, heads, plain, inputs),
            self._plain_and_turned(f"{name}.kv_a_proj_with_mqa", 1, rank, width),
            self._latent_norm(f"{name}.kv_a_layernorm", rank),
            *self._head_matrices(name, rank, plain, value_dim),
            weights.linear(f"{name}.o_proj", width, heads * value_dim),
            self.rope,
            AttentionState(1, turned + rank, (plain + turned) ** -0.5 * self._yarn_gain() ** 2),
        )

    def is_dense(self, index: int) -> bool:
        return bool(index < self.config.get("first_k_dense_replace", int))

    def mlp(self, name: str, index: int) -> Block:
        if self.is_dense(index):
            return super().mlp(name, index)
        config, weights, width = self.config, self.weights, self.width
        count, inner = config.size("n_routed_experts"), config.size("moe_intermediate_size")
        mlps = read_gated_experts(
            weights, f"{name}.experts", (count, width, inner), self.activation
        )
        routing = sigmoid_routing(config, weights, f"{name}.gate.e_score_correction_bias", count)
        inner *= config.size("n_shared_experts", 1)
        shared = GatedMlp.read(weights, f"{name}.shared_experts", width, inner, self.activation)
        return replace(Mixture.of(weights, f"{name}.gate", mlps, routing), shared=shared)

    def _latent_norm(self, name: str, width: int) -> Norm:
        return replace(self.norm(name, width), epsilon=_LATENT_EPSILON)

    def _plain_and_turned(
        self, name: str, heads: int, plain: int, inputs: int
    ) -> tuple[Linear, Linear]:
        rows = np.arange(heads * (plain + self.heads.dim)).reshape(heads, -1)
        turned = rows[:, plain:]
        if self.config.flag("rope_interleave", True):
            turned = np.hstack([turned[:, 0::2], turned[:, 1::2]])
        parts = {
            f"{name}.plain": rows[:, :plain].ravel().tolist(),
            f"{name}.turned": turned.ravel().tolist(),
        }
        self.weights.unfuse(name, parts, inputs)
        first, second = (self.weights.linear(n, len(own), inputs) for n, own in parts.items())
        return first, second

    def _head_matrices(
        self, name: str, rank: int, plain: int, value_dim: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        weights, heads = self.weights, range(self.heads.queries)
        for role in "kv":  # as in GGUF
            stack = f"{name}.{role}_b_proj"
            weights.unstack(f"{stack}.weight", len(heads), f"{stack}.{{}}.weight".format)
        if (fused := f"{name}.kv_b_proj.weight") in weights:
            both = weights.tensor(fused, len(heads) * (plain + value_dim), rank)
            if both.column_order is not None:
                raise weights.error(f"has reordered the columns of {fused}, which is not supported")
            for head, rows in enumerate(np.arange(both.rows).reshape(len(heads), -1)):
                keys = both.take(rows[:plain])
                keys = keys.decoded() if keys.format.is_quantised else keys
                weights.put(f"{name}.k_b_proj.{head}.weight", keys.transposed())
                weights.put(f"{name}.v_b_proj.{head}.weight", both.take(rows[plain:]))
        return (
            [weights.matrix(f"{name}.k_b_proj.{head}", rank, plain) for head in heads],
            [weights.matrix(f"{name}.v_b_proj.{head}", value_dim, rank) for head in heads],
        )

    def _yarn_gain(self) -> float:
        scaling = read_scaling(self.config)
        if scaling.text("rope_type") == "default" or not scaling.values.get("mscale_all_dim"):
            return 1.0
        return 1 + 0.1 * scaling.number("mscale_all_dim") * math.log(
            max(1, scaling.number("factor"))
        )


class Glm4MoeLite(DeepseekV3):
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 202_752,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 1.8,
    }

    def is_dense(self, index: int) -> bool:
        return self.config.items("mlp_layer_types", str, ["dense"])[index : index + 1] == ["dense"]
