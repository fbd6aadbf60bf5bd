"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5 with several residual streams, and sparse attention."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from plancha.graph.layers import Activation, Convolution, Index, Linear, Norm, Rope
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import MAX_HEAD_DIM, Attention, Block, Residual
from plancha.models.ngrams import Ngrams
from plancha.models.parameters import Parameters
from plancha.models.qwen3_5 import Qwen35, Qwen35Moe
from plancha.models.recurrent import DeltaNet
from plancha.weights.settings import Settings


@dataclass(frozen=True)
class Connection:
    """How a block's input is mixed from the streams, and its output is shared among them."""

    norm: Norm
    down: Linear
    up: Linear
    inject: Linear | None

    def mix(self, ops: Ops, x: Value) -> tuple[Value, Value | None]:
        normed, share, width = ops.norm(x, self.norm), 1 / self.norm.groups, self.norm.run
        low = ops.activated(normed, self.down, Activation(slope=share))
        gates = ops.scale(ops.linear(normed, self.inject), share) if self.inject else None
        gated = ops.multiply(normed, ops.linear(ops.scale(low, share), self.up), sigmoid=True)
        streams = (ops.columns(gated, range(at, at + width)) for at in range(0, x.width, width))
        return ops.scale(reduce(ops.add, streams), share), gates

    def run(self, ops: Ops, x: Value, block: Residual) -> Value:
        mixed, gates = self.mix(ops, x)
        y = ops.repeat(ops.scale(block.block(ops, mixed), 2), self.norm.groups)
        return ops.add(x, ops.multiply(y, gates, sigmoid=True) if gates else y)


@dataclass(frozen=True)
class SparseAttention:
    attention: Attention
    index: Index
    layers: tuple[Linear, Linear]  # these pairs are for the index's queries and keys
    norms: tuple[Norm, Norm]
    ropes: tuple[Rope, Rope]

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        queries, keys = (ops.linear(x, each) for each in self.layers)
        dim, size, _ = self.index
        mean = Convolution(
            np.full((dim, size), 1 / size, np.float32), np.zeros(dim, np.float32), False
        )
        normed = map(ops.norm, (queries, ops.convolve(keys, mean)), self.norms)
        queries, keys = map(ops.rope, normed, self.ropes)
        ops.choose_keys(queries, keys, self.index)
        return self.attention(ops, x, add_to)


class Qwen4(Qwen35):
    defaults: ClassVar[dict[str, Any]] = Qwen35.defaults | {
        "partial_rotary_factor": 1.0,
        "indexer_n_heads": 16,
    }
    attention_types = ("indexed_attention", "full_attention")

    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        self.streams = config.size("hc_count", 4)
        super().__init__(config, weights, context)
        names = [f"model.layers.{index}" for index in range(len(self.layers))]
        self.connections = [
            [self.connection(f"{name}.{part}_hyper_connection") for part in ("attn", "mlp")]
            for name in names
        ]
        self.ngrams = {
            number - 1: Ngrams.read(self, f"model.layers.{number - 1}.ple", self.streams)
            for number in set(config.items("ple_layer_ids", int, []))
        }

    def forward(self, ops: Ops) -> Value:
        x = ops.residual(ops.repeat(ops.embed(self.embedding), self.streams))
        for index, layer in enumerate(self.layers):
            x = self.ngrams[index](ops, x) if index in self.ngrams else x
            for connection, block in zip(self.connections[index], layer, strict=True):
                x = connection.run(ops, x, block)
            ops.residual(x)
        return ops.linear(self.last_connection.mix(ops, ops.select(x))[0], self.head)

    def read_final_norm(self) -> Norm:
        self.last_connection = self.connection("model.hyper_connection_mixer", injects=False)
        return self.last_connection.norm

    def layer(self, name: str, index: int) -> list[Residual]:
        blocks = self.mixer(name, index), self.mlp(f"{name}.mlp", index)
        return [Residual(None, each) for each in blocks]

    def delta_net(self, name: str) -> DeltaNet:
        self.config.expect("output_gate_type", "sigmoid", "silu")
        is_sigmoid = self.config.text("output_gate_type", "") == "sigmoid"
        return replace(super().delta_net(name), gates_by_sigmoid=is_sigmoid)

    def mixer(self, layer: str, index: int) -> Block:
        if not isinstance(block := super().mixer(layer, index), Attention):
            return block
        config, weights, name = self.config, self.weights, f"{layer}.self_attn.indexer"
        config.expect("indexer_kv_heads", 1)
        config.expect("indexer_compress_ratio", 2, 4, 8, 16)
        dim, size = config.size("indexer_head_dim", 256), config.size("indexer_compress_ratio", 4)
        if not 2 * len(self.rope.frequencies) <= dim <= MAX_HEAD_DIM:
            raise config.wrong("indexer_head_dim", f"from what RoPE turns to {MAX_HEAD_DIM}")
        if (budget := config.size("indexer_budget", 2048)) % size:
            raise config.wrong("indexer_budget", f"a multiple of {size}")
        rule, rows = Index(dim, size, budget // size), config.size("indexer_n_heads") * dim
        parts = {f"{name}.q_proj": range(rows), f"{name}.k_proj": range(rows, rows + dim)}
        weights.unfuse(f"{name}.index_qk_proj", parts, self.width)
        query, key = (weights.exact_linear(n, len(each), self.width) for n, each in parts.items())
        return SparseAttention(
            replace(block, state=replace(block.state, index=rule)),
            rule,
            (query, key),
            (self.norm(f"{name}.q_layernorm", dim), self.norm(f"{name}.k_layernorm", dim)),
            (replace(self.rope, head_dim=dim), replace(self.rope, head_dim=dim, lag=size - 1)),
        )

    def connection(self, name: str, *, injects: bool = True) -> Connection:
        weights, streams, rank = self.weights, self.streams, self.config.size("hc_lowrank", 320)
        wide, down, inject = (
            streams * self.width,
            f"{name}.input_mix_weight_down",
            f"{name}.block_inject_weight",
        )
        if (fused := f"{name}.down_and_inject") + ".weight" in weights:  # as in GGUF
            weights.unfuse(fused, {down: range(rank), inject: range(rank, rank + streams)}, wide)
        return Connection(
            self.norm(f"{name}.hc_norm", wide, streams),
            weights.linear(down, rank, wide),
            weights.linear(f"{name}.input_mix_weight_up", wide, rank),
            weights.exact_linear(inject, streams, wide) if injects else None,
        )


class Qwen4Moe(Qwen4, Qwen35Moe):
    defaults: ClassVar[dict[str, Any]] = Qwen4.defaults | {
        "norm_topk_prob": True,
        "indexer_n_heads": 4,
    }
