"""BERT and its close relatives: learned positions, and a layer norm after each block."""

from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from plancha.graph.layers import Bidirectional, Norm, Rope
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention, Block, PlainMlp
from plancha.models.encoder import Encoder
from plancha.models.heads import Classifier, Dense, head_activation
from plancha.weights.formats import Floats
from plancha.weights.tensor import Tensor


class Names(NamedTuple):
    layers: str = "encoder.layer"
    projections: tuple[str, ...] = (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
    )
    fused: str = "attention.self.qkv"
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    ups: tuple[str, ...] = ("intermediate.dense",)
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"
    head: tuple[str, str] = ("pooler.dense", "classifier")


class Bert(Encoder):
    defaults: ClassVar[dict[str, Any]] = {"type_vocab_size": 2}
    wrapper = "bert"
    names = Names()
    rope: Rope | None = None

    def check_config(self) -> None:
        self.config.expect("position_embedding_type", "absolute")

    def read_layers(self) -> None:
        self.embedding = self.table("embeddings.word_embeddings")
        self.positions, self.segments = self.read_positions(), None
        if types := self.config.get("type_vocab_size", int, 0):
            name = "embeddings.token_type_embeddings.weight"
            self.segments = Tensor.holding(name, self.weights.values(name, types, self.width))
        # Each block goes with the norm that made its input, in the two forms that it is used in.
        self.blocks: list[tuple[Norm, Norm, Block]] = []
        names, norm = self.names, self.norm("embeddings.LayerNorm")
        for layer in (f"{names.layers}.{index}" for index in range(self.depth)):
            own = self.smoothed(norm, layer, names.fused, *names.projections)
            self.blocks.append((norm, own, self.attention(layer)))
            norm = self.norm(f"{layer}.{names.attention_norm}")
            self.blocks.append((norm, self.smoothed(norm, layer, *names.ups), self.mlp(layer)))
            norm = self.norm(f"{layer}.{names.mlp_norm}")
        self.final_norm = norm

    def forward(self, ops: Ops) -> Value:
        x = ops.embed(self.embedding)
        if self.segments:
            x = ops.add(x, ops.embed_segments(self.segments))
        if self.positions:
            x = ops.add(x, ops.embed_positions(self.positions))
        for norm, own, block in self.blocks:
            normed = ops.norm(x, norm)
            x = block(ops, normed if own is norm else ops.norm(x, own), add_to=normed)
        return ops.norm(ops.select(x), self.final_norm)

    def sequence_head(self) -> Classifier:
        activation = head_activation(self.config, "pooler_activation", "tanh")
        hidden = Dense.read(self.weights, self.names.head[0], self.width, activation)
        output = Dense.read(self.weights, self.names.head[1], len(hidden.weight))
        return Classifier("cls", [hidden], output)

    def first_position(self) -> int:
        return 0

    def read_positions(self) -> Tensor | None:
        name, rows = "embeddings.position_embeddings.weight", self.max_positions
        if not 0 <= (first := self.first_position()) < rows:
            raise self.config.wrong("pad_token_id", "below max_position_embeddings")
        self.max_positions -= first
        return self.weights.tensor(name, rows, self.width).take(np.arange(first, rows))

    @cached_property
    def biases(self) -> Floats | None:
        return None

    def attention(self, layer: str) -> Attention:
        names, heads = self.names, self.heads
        query, key, value = self.projections(
            f"{layer}.{names.fused}", *(f"{layer}.{each}" for each in names.projections)
        )
        output = self.weights.linear(f"{layer}.{names.output}", self.width, query.weight.rows)
        rule = Bidirectional(heads.kv, heads.dim, heads.dim**-0.5, biases=self.biases)
        return Attention(query, key, value, output, rule, self.rope)

    def mlp(self, layer: str) -> Block:
        up = self.weights.linear(f"{layer}.{self.names.ups[0]}", self.inner, self.width)
        down = self.weights.linear(f"{layer}.{self.names.down}", self.width, self.inner)
        return PlainMlp(up, down, self.activation)


class Roberta(Bert):
    """XLM-R and CamemBERT too."""

    wrapper = "roberta"
    names = Names(head=("classifier.dense", "classifier.out_proj"))

    def first_position(self) -> int:
        return int(self.config.get("pad_token_id", int, 1)) + 1


class DistilBert(Bert):
    defaults: ClassVar[dict[str, Any]] = {"pooler_activation": "relu"}
    own_keys: ClassVar[dict[str, str]] = {
        "activation": "hidden_act",
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_heads": "num_attention_heads",
        "n_layers": "num_hidden_layers",
    }
    wrapper = "distilbert"
    unused = r"vocab_|embeddings\.position_ids$"
    names = Names(
        layers="transformer.layer",
        projections=tuple(f"attention.{role}_lin" for role in "qkv"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        ups=("ffn.lin1",),
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
        head=("pre_classifier", "classifier"),
    )


class Mpnet(Roberta):
    defaults: ClassVar[dict[str, Any]] = {}
    wrapper = "mpnet"
    names = Roberta.names._replace(
        projections=tuple(f"attention.attn.{role}" for role in "qkv"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )

    def check_config(self) -> None:
        self.config.expect("relative_attention_num_buckets", 32)

    def first_position(self) -> int:
        return 2

    @cached_property
    def biases(self) -> Floats:
        """Each way has 16 buckets: the distances below 8, and then two for each doubling."""
        table = self.weights.values(
            "encoder.relative_attention_bias.weight", 32, self.heads.queries
        )
        offsets = np.arange(1 - self.max_positions, self.max_positions)
        far = np.log2(np.square(offsets).clip(min=64)).astype(int) + 2
        buckets = np.minimum(np.abs(offsets), far.clip(max=15)) + 16 * (offsets > 0)
        return np.ascontiguousarray(table[buckets].T)
