"""Qwen4's embeddings of hashed n-grams, which a few layers add to the residual's streams."""

from dataclasses import dataclass

import numpy as np

from plancha.graph.layers import Convolution, Linear, NgramHash, Norm
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import MAX_HEAD_DIM
from plancha.models.llama import Llama
from plancha.models.recurrent import MAX_TAPS
from plancha.weights.tensor import Tensor

_EXACT_FLOATS = 1 << 24  # a state remembers tokens as floats


@dataclass(frozen=True)
class Ngrams:
    table: Tensor
    hashing: NgramHash
    key: Linear
    value: Linear
    key_norm: Norm
    query_norm: Norm
    convolution_norm: Norm
    convolution: Convolution
    stream_sums: Linear

    @classmethod
    def read(cls, model: Llama, name: str, streams: int) -> "Ngrams":
        config, weights, width = model.config, model.weights, model.width
        length, taps = config.size("ngram_size", 3), config.size("ple_conv_kernel_size", 4)
        if not (length > 1 and 1 < (span := (taps - 1) * length + 1) <= MAX_TAPS):
            raise weights.error(f"has convolutions that do not span 2 to {MAX_TAPS} tokens")
        heads, size = (
            (length - 1) * config.size("heads_per_ngram", 8),
            config.size("ple_embed_dim", width),
        )
        if size % heads or size // heads > MAX_HEAD_DIM:
            raise config.wrong("ple_embed_dim", f"{heads} heads of at most {MAX_HEAD_DIM}")
        # GGUF has room for one table.
        table = "ngrams" if "ngrams.weight" in weights else f"{name}.ple_embedding.ngram_embedding"
        weights.join_shards(table, size // heads)
        rows, wide = (*weights.shape(f"{table}.weight"), 0)[0], streams * width
        stored = weights.values(f"{name}.conv1d.weight", wide, taps)
        dilated = np.zeros((wide, span), np.float32)
        dilated[:, ::length] = stored
        return cls(
            weights.matrix(table, rows, size // heads, is_vocabulary=True),
            _read_hashing(model, f"{name}.ple_embedding", length, heads, rows),
            weights.linear(f"{name}.key_proj", wide, size),
            weights.linear(f"{name}.value_proj", width, size),
            model.norm(f"{name}.norm_key", wide, streams),
            model.norm(f"{name}.norm_query", wide, streams),
            model.norm(f"{name}.norm_conv", wide, streams),
            Convolution(dilated, np.zeros(wide, np.float32), has_silu=True),
            Linear(Tensor.holding(name, np.eye(streams, dtype=np.float32).repeat(width, 1))),
        )

    def __call__(self, ops: Ops, x: Value) -> Value:
        embedded = ops.embed_ngrams(self.table, self.hashing)
        keys, value = ops.linear(embedded, self.key), ops.linear(embedded, self.value)
        products = ops.multiply(ops.norm(keys, self.key_norm), ops.norm(x, self.query_norm))
        scores = ops.scale(ops.linear(products, self.stream_sums), value.width**-0.5)
        gates = ops.signed_root(scores, 1e-6)
        gated = ops.multiply(ops.repeat(value, gates.width), gates, sigmoid=True)
        mixed = ops.convolve(ops.norm(gated, self.convolution_norm), self.convolution)
        return ops.add(x, ops.add(gated, mixed))


def _read_hashing(model: Llama, name: str, length: int, heads: int, rows: int) -> NgramHash:
    config, weights = model.config, model.weights
    counts = {
        "layer_multipliers": length,
        "ngram_heads_vocab_sizes": heads,
        "ngram_heads_offsets": heads,
    }
    # GGUF has them among its keys.
    multipliers, sizes, offsets = (
        config.items(key, int) if key in config else weights.integers(f"{name}.{key}", count)
        for key, count in counts.items()
    )
    separator = [*config.items("eos_token_id", int), -1][0]
    if not (
        [len(multipliers), len(sizes), len(offsets)] == [*counts.values()]
        and 0 <= separator < model.vocab_size < _EXACT_FLOATS
        and all(0 < each * model.vocab_size < 1 << 63 for each in multipliers)
        and all(0 <= at < at + size <= rows for at, size in zip(offsets, sizes, strict=True))
    ):
        raise weights.error(f"has hashes that do not fit the table of {name}")
    lengths = np.arange(2, length + 1).repeat(heads // (length - 1)).tolist()
    return NgramHash(
        tuple(multipliers), tuple(zip(lengths, sizes, offsets, strict=True)), separator
    )
