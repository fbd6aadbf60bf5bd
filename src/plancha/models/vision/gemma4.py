"""Gemma 4's tower, which keeps a picture's aspect, and the few layers that 12B has in its place."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plancha.graph.images import ImageInput
from plancha.graph.layers import Activation, Bidirectional, Linear, Norm
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Heads, read_activation, unweighted_norm
from plancha.models.tower import Tower
from plancha.models.vision.base import Tile, Towers, Vision, axial_turns
from plancha.weights.formats import Floats
from plancha.weights.settings import Settings

_BUDGETS = 70, 140, 280, 560, 1120
_NORMS = "input", "post_attention", "pre_feedforward", "post_feedforward"


class _Clipped(NamedTuple):
    """A layer, and the bounds on its input and its output, if it has them."""

    layer: Linear
    bounds: list[tuple[float, float]]

    def __call__(self, ops: Ops, x: Value, activation: Activation | None = None) -> Value:
        if not self.bounds:
            return (
                ops.activated(x, self.layer, activation)
                if activation
                else ops.linear(x, self.layer)
            )
        y = ops.clamp(ops.linear(ops.clamp(x, self.bounds[0]), self.layer), self.bounds[1])
        if not activation:
            return y
        # Both of its activations are x * sigmoid(slope * x + cubic * x^3).
        cubes = ops.scale(ops.multiply(ops.multiply(y, y), y), activation.cubic)
        return ops.multiply(y, ops.add(ops.scale(y, activation.slope), cubes), sigmoid=True)


@dataclass(frozen=True)
class _Layer:
    norms: list[Norm]
    projections: list[_Clipped]  # of queries, keys and values
    head_norms: list[Norm]
    output: _Clipped
    heads: Heads
    mlp: list[_Clipped]  # the gate, up and down
    activation: Activation

    def __call__(self, ops: Ops, x: Value, turns: Value) -> Value:
        heads, norms, (gate, up, down) = self.heads, self.norms, self.mlp
        normed = ops.norm(x, norms[0])
        queries, keys, values = map(
            ops.norm, [each(ops, normed) for each in self.projections], self.head_norms
        )
        queries, keys = (ops.rotate(each, turns, heads.dim) for each in (queries, keys))
        mixed = ops.attend(queries, keys, values, Bidirectional(heads.kv, heads.dim, 1.0))
        x = ops.add(x, ops.norm(self.output(ops, mixed), norms[1]))
        normed = ops.norm(x, norms[2])
        inner = ops.multiply(up(ops, normed), gate(ops, normed, self.activation))
        return ops.add(x, ops.norm(down(ops, inner), norms[3]))


class _Gemma4Images(Vision):
    written = token = "<|image|>"
    after = "<image|>"
    adjustable = ("max_soft_tokens",)
    usual_levels = 0, 1
    only_in_windows = True

    def read_common(self, own: Settings, width: int) -> None:
        text = self.config.section("text_config")
        self.processor.expect("max_soft_tokens", *_BUDGETS)
        self.budget = self.processor.size("max_soft_tokens", 280)
        self.epsilon = own.number("rms_norm_eps", own.number("layer_norm_eps", 1e-6))
        self.connector = self.weights.linear("embedding_projection", self.text.width, width)
        is_two_way = text.values.get("use_bidirectional_attention") == "vision"
        self.image_input = ImageInput(is_two_way=is_two_way, only_in_windows=self.only_in_windows)
        self.stand_in = text.get("pad_token_id", int, 0)
        if not 0 <= self.stand_in < self.text.vocab_size:
            raise text.wrong("pad_token_id", "one of the model's tokens")

    def connect(self, ops: Ops, x: Value) -> Value:
        return ops.linear(ops.norm(x, unweighted_norm(x.width, self.epsilon)), self.connector)

    def layout(self, width: int, height: int) -> list[Tile]:
        side = self.patch * self.merged
        growth = math.sqrt(self.budget * side**2 / (width * height))
        rows, columns = (math.floor(growth * each / side) for each in (height, width))
        if not rows:
            rows, columns = 1, min(width // height, self.budget)
        elif not columns:
            rows, columns = min(height // width, self.budget), 1
        return [Tile("<|image>", rows, columns)]

    def read_positions(self, name: str, shape: tuple[int, int, int], axis: int) -> None:
        """A table for x and one for y, of which only so much as a picture can reach is kept."""
        reach = self.budget * self.merged
        self.positions = np.moveaxis(self.weights.values(name, *shape), axis, 0)[:, :reach].copy()
        if self.positions.shape[1] < reach:
            raise self.weights.error(f"has too few positions for {self.budget} tokens of image")

    def positions_of(self, places: NDArray[np.intp]) -> Floats:
        return np.asarray(self.positions[0, places[:, 1]] + self.positions[1, places[:, 0]])


class Gemma4Vision(_Gemma4Images):
    def read(self, own: Settings) -> None:
        weights, own = self.weights, own.with_defaults({"hidden_activation": "gelu_pytorch_tanh"})
        own.expect("hidden_activation", "gelu_pytorch_tanh", "silu")
        self.width = width = own.size("hidden_size")
        self.read_common(own, width)
        self.patch, self.merged = own.size("patch_size", 16), own.size("pooling_kernel_size", 3)
        self.heads, self.base = (
            Heads.read(own),
            own.section("rope_parameters").number("rope_theta", 100),
        )
        if self.heads.dim % 4:
            raise own.wrong("head_dim", "a multiple of 4")
        self.projection = weights.exact_linear(
            "patch_embedder.input_proj", width, 3 * self.patch**2
        )
        table = "patch_embedder.position_embedding_table"
        self.read_positions(table, (2, (*weights.shape(table), 1, 1)[1], width), 0)
        self.layers = [
            self._layer(own, f"encoder.layers.{at}") for at in range(own.size("num_hidden_layers"))
        ]
        self.shift, self.scale = np.zeros(width, np.float32), np.ones(width, np.float32)
        if "std_bias" in weights:
            self.shift, self.scale = (
                weights.values(each, width) for each in ("std_bias", "std_scale")
            )
        self.towers = (
            Tower(self.budget * self.merged**2, self._look),
            Tower(self.budget, lambda ops: self.connect(ops, ops.given(range(width)))),
        )

    def embed(self, patches: Floats, places: NDArray[np.intp], towers: Towers) -> Floats:
        turns = axial_turns(places[:, ::-1], self.heads.dim, self.base)
        states = towers[0](np.hstack([2 * patches - 1, self.positions_of(places), turns]))
        pooled = states.reshape(-1, self.merged**2, self.width).mean(axis=1) * self.width**0.5
        return towers[1]((pooled - self.shift) * self.scale)

    def _look(self, ops: Ops) -> Value:
        size = self.projection.weight.columns
        turns_at = size + self.width
        x = ops.linear(ops.given(range(size)), self.projection, ops.given(range(size, turns_at)))
        turns = ops.given(range(turns_at, turns_at + self.heads.dim))
        for layer in self.layers:
            x = layer(ops, x, turns)
        return x

    def _layer(self, own: Settings, name: str) -> _Layer:
        weights, heads, width, inner = (
            self.weights,
            self.heads,
            self.width,
            own.size("intermediate_size"),
        )
        # It turns each half of a head as a head of its own. In this order, one RoPE does both.
        order = np.arange(heads.dim).reshape(2, 2, -1).swapaxes(0, 1).ravel()
        projections, head_norms = [], []
        for role, count in ("q", heads.queries), ("k", heads.kv):
            layer, bounds = self._clipped(f"{name}.self_attn.{role}_proj", count * heads.dim, width)
            rows = (np.arange(count)[:, None] * heads.dim + order).ravel()
            projections.append(_Clipped(replace(layer, weight=layer.weight.take(rows)), bounds))
            scales = weights.tensor(f"{name}.self_attn.{role}_norm.weight", heads.dim)
            head_norms.append(Norm(scales.take(order), self.epsilon))
        return _Layer(
            [
                Norm(weights.tensor(f"{name}.{role}_layernorm.weight", width), self.epsilon)
                for role in _NORMS
            ],
            [*projections, self._clipped(f"{name}.self_attn.v_proj", heads.kv * heads.dim, width)],
            [*head_norms, unweighted_norm(heads.dim, self.epsilon)],
            self._clipped(f"{name}.self_attn.o_proj", width, heads.queries * heads.dim),
            heads,
            [
                self._clipped(f"{name}.mlp.gate_proj", inner, width),
                self._clipped(f"{name}.mlp.up_proj", inner, width),
                self._clipped(f"{name}.mlp.down_proj", width, inner),
            ],
            read_activation(own, "hidden_activation"),
        )

    def _clipped(self, name: str, outputs: int, inputs: int) -> _Clipped:
        def bound(role: str) -> float:
            return float(self.weights.values(f"{name}.{role}", 1)[0])

        sides = ("input", "output") if f"{name}.input_min" in self.weights else ()
        bounds = [(bound(f"{side}_min"), bound(f"{side}_max")) for side in sides]
        return _Clipped(self.weights.linear(name, outputs, inputs), bounds)


class Gemma4Unified(_Gemma4Images):
    """Each token is one large patch, and the language model does the looking."""

    only_in_windows = False

    def read(self, own: Settings) -> None:
        weights, self.merged = self.weights, 1
        self.width = width = own.size("mm_embed_dim", own.values.get("hidden_size"))
        self.read_common(own, width)
        self.patch = own.size("patch_size", 16) * own.size("pooling_kernel_size", 3)
        size = 3 * self.patch**2
        self.projection = weights.exact_linear("patch_dense", width, size)
        self.norms = [
            Norm(
                weights.tensor(f"{name}.weight", count), 1e-5, weights.tensor(f"{name}.bias", count)
            )
            for name, count in (("patch_ln1", size), ("patch_ln2", width), ("pos_norm", width))
        ]
        self.read_positions("pos_embedding", ((*weights.shape("pos_embedding"), 1)[0], 2, width), 1)
        self.towers = [Tower(self.budget, self._look)]

    def embed(self, patches: Floats, places: NDArray[np.intp], towers: Towers) -> Floats:
        return towers[0](np.hstack([patches, self.positions_of(places)]))

    def _look(self, ops: Ops) -> Value:
        size, (first, second, third) = self.projection.weight.columns, self.norms
        x = ops.norm(ops.linear(ops.norm(ops.given(range(size)), first), self.projection), second)
        return self.connect(
            ops, ops.norm(ops.add(x, ops.given(range(size, size + self.width))), third)
        )
