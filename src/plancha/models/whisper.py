"""Whisper: a tower hears a window of sound, and a decoder like GPT-2's attends to that."""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from plancha.graph.layers import GELU, AttentionState, CrossAttention, Linear, Norm
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Heads, Residual
from plancha.models.parameters import Parameters
from plancha.models.tower import LayerNames, LayerReader, Tower
from plancha.weights.formats import Floats
from plancha.weights.settings import Settings

_NAMES = LayerNames("self_attn_layer_norm", "final_layer_norm", "fc1", "fc2")
_TAPS = 3


@dataclass(frozen=True)
class _CrossLayer:
    norm: Norm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    attention: CrossAttention
    aligned: list[int]  # the columns of those of its heads that follow the words through time


class Whisper:
    """Its hidden states are the alignment heads' queries, and its tower's are their keys."""

    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        config.expect("activation_function", "gelu")
        config.expect("scale_embedding", False)
        self.vocab_size, self.width = config.size("vocab_size"), config.size("d_model")
        self.max_positions = config.size("max_target_positions")
        self.frames, self.mel_bins = (
            config.size("max_source_positions"),
            config.size("num_mel_bins"),
        )
        self.tower = Tower(self.frames, self._hear)
        self._read_tower(config, weights)

        reader, count = self._reader(config, weights, "decoder"), config.size("decoder_layers")
        self.head_dim, aligned = reader.heads.dim, _alignment_heads(config, reader.heads, count)
        weights.rename(lambda name: name.replace("proj_out.", "lm_head."))
        self.embedding, self.head = weights.vocabulary(
            "model.decoder.embed_tokens", self.vocab_size, self.width, tied=True
        )
        self.positions = weights.tensor(
            "model.decoder.embed_positions.weight", self.max_positions, self.width
        )
        self.layers = []
        for index in range(count):
            name = f"model.decoder.layers.{index}"
            cross = self._cross_layer(reader, name, [head for at, head in aligned if at == index])
            self.layers.append(
                (Residual(*reader.attention(name, AttentionState)), cross, reader.mlp(name))
            )
        self.final_norm = reader.norm("model.decoder.layer_norm")

    def forward(self, ops: Ops) -> Value:
        x, aligned = ops.add(ops.embed(self.embedding), ops.embed_positions(self.positions)), []
        for attention, cross, mlp in self.layers:
            x = attention(ops, x)
            queries = ops.linear(ops.norm(x, cross.norm), cross.query)
            aligned += [ops.columns(queries, cross.aligned)] if cross.aligned else []
            x = mlp(ops, ops.linear(ops.attend_memory(queries, cross.attention), cross.output, x))
        both = ops.select(reduce(partial(ops.join, heads=1), [x, *aligned]))
        ops.report(ops.columns(both, range(self.width, both.width)))
        return ops.linear(
            ops.norm(ops.columns(both, range(self.width)), self.final_norm), self.head
        )

    def tower_rows(self, spectra: Floats) -> Floats:
        """Each has the five frames that reach it through both convolutions, so none needs another.

        Its last column is 0 where the first convolution would lie before the window.
        """
        frames = np.pad(spectra, [(2, 1), (0, 0)]).ravel()
        rows = np.ones((self.frames, 5 * self.mel_bins + 1), np.float32)
        rows[:, :-1] = sliding_window_view(frames, 5 * self.mel_bins)[:: 2 * self.mel_bins]
        rows[0, -1] = 0
        return rows

    def _hear(self, ops: Ops) -> Value:
        bins, aligned = self.mel_bins, []
        taps = [
            ops.activated(ops.given(range(at * bins, (at + _TAPS) * bins)), self.first, GELU)
            for at in range(_TAPS)
        ]
        taps[0] = ops.multiply(taps[0], ops.given(range(5 * bins, 5 * bins + 1)))
        x = ops.activated(reduce(partial(ops.join, heads=1), taps), self.second, GELU)
        x = ops.add(x, ops.embed_positions(self.frame_positions))
        for block in self.tower_blocks:
            x = block(ops, x)
        x = ops.norm(x, self.tower_norm)
        for _, cross, _ in self.layers:
            keys = ops.linear(x, cross.key)
            ops.memorise(keys, ops.linear(x, cross.value), cross.attention)
            aligned += [ops.columns(keys, cross.aligned)] if cross.aligned else []
        return reduce(partial(ops.join, heads=1), aligned)

    def _read_tower(self, config: Settings, weights: Parameters) -> None:
        reader, width, name = self._reader(config, weights, "encoder"), self.width, "model.encoder"
        weights.flatten(f"{name}.conv1", (width, self.mel_bins, _TAPS), 2, 1)
        weights.flatten(f"{name}.conv2", (width, width, _TAPS), 2, 1)
        self.first = weights.exact_linear(f"{name}.conv1", width, _TAPS * self.mel_bins)
        self.second = weights.linear(f"{name}.conv2", width, _TAPS * width)
        self.frame_positions = weights.tensor(f"{name}.embed_positions.weight", self.frames, width)
        layers = (f"{name}.layers.{index}" for index in range(config.size("encoder_layers")))
        self.tower_blocks = [block for layer in layers for block in reader.layer(layer)]
        self.tower_norm = reader.norm(f"{name}.layer_norm")

    def _reader(self, config: Settings, weights: Parameters, part: str) -> LayerReader:
        sizes = {
            "hidden_size": self.width,
            "num_attention_heads": config.size(f"{part}_attention_heads"),
        }
        heads, inner = Heads.read(Settings(config.origin, sizes)), config.size(f"{part}_ffn_dim")
        return LayerReader(weights, _NAMES, self.width, inner, heads, 1e-5, GELU)

    def _cross_layer(self, reader: LayerReader, layer: str, aligned: list[int]) -> _CrossLayer:
        weights, dim, name = reader.weights, reader.heads.dim, f"{layer}.encoder_attn"
        norm = weights.smoothed(reader.norm(f"{name}_layer_norm"), f"{name}.q_proj")
        query, key, value, output = (
            weights.linear(f"{name}.{role}_proj", self.width, self.width)
            for role in (*"qkv", "out")
        )
        rule = CrossAttention(reader.heads.kv, dim, dim**-0.5, self.frames)
        columns = [head * dim + at for head in aligned for at in range(dim)]
        return _CrossLayer(norm, query, key, value, output, rule, columns)


def _alignment_heads(config: Settings, heads: Heads, layers: int) -> list[list[int]]:
    """Pairs of a layer and a head. If none is named, those of the later layers serve."""
    every = [[layer, head] for layer in range(layers) for head in range(heads.queries)]
    named: list[list[int]] = config.get("alignment_heads", list, [])
    # A distilled model may still list its teacher's.
    return named if named and all(each in every for each in named) else every[len(every) // 2 :]
