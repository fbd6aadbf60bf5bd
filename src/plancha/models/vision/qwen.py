"""The tower of Qwen3-VL and Qwen3.5, which sees a picture whole, at about its own size."""

import math
from dataclasses import replace
from functools import partial, reduce
from typing import cast

import numpy as np
from numpy.typing import NDArray

from plancha.errors import RequestError
from plancha.graph.images import ImageInput
from plancha.graph.layers import GELU
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention, Heads, PlainMlp, read_activation
from plancha.models.qwen3_5 import Qwen35
from plancha.models.rope import read_scaling
from plancha.models.tower import LayerNames, LayerReader, Tower
from plancha.models.vision.base import Tile, Towers, Vision, axial_turns
from plancha.weights.formats import Floats
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

_NAMES = LayerNames("norm1", "norm2", "mlp.linear_fc1", "mlp.linear_fc2", "attn", "proj")
# The model's own limit is eight times this, at which one photograph would take a CPU many minutes.
_USUAL_MOST_TOKENS = 2048
_MOST_ASPECT = 200


class QwenVision(Vision):
    written = "<|vision_start|><|image_pad|><|vision_end|>"
    token, after = "<|image_pad|>", "<|vision_end|>"
    adjustable = "min_pixels", "max_pixels"

    def read(self, own: Settings) -> None:
        given = {
            "num_attention_heads": own.values.get("num_heads"),
            "num_hidden_layers": own.values.get("depth"),
        }
        weights, own = self.weights, own.with_defaults(given | {"hidden_act": "gelu_pytorch_tanh"})
        self.patch, self.merged = own.size("patch_size", 16), own.size("spatial_merge_size", 2)
        self.width, self.heads = own.size("hidden_size"), Heads.read(own)
        self.base = own.section("rope_parameters").number("rope_theta", 10_000)
        self._read_embedding(own.size("temporal_patch_size", 2))
        sizes = self.width, own.size("intermediate_size"), self.heads
        reader = LayerReader(weights, _NAMES, *sizes, 1e-6, read_activation(own, "hidden_act"))
        count = own.size("num_hidden_layers")
        self.layers = [reader.layer(f"blocks.{index}") for index in range(count)]

        self.tapped = own.items("deepstack_visual_indexes", int, [])
        if sorted({*self.tapped} & {*range(count)}) != self.tapped or self.heads.dim % 4:
            raise own.wrong(
                "deepstack_visual_indexes", "layers, in order, with heads that RoPE fits"
            )
        joined = self.width * self.merged**2
        names = ["merger", *(f"deepstack_merger_list.{at}" for at in range(len(self.tapped)))]
        self.mergers = [
            (
                reader.norm(f"{name}.norm", self.width if name == "merger" else joined),
                PlainMlp(
                    weights.linear(f"{name}.linear_fc1", joined, joined),
                    weights.linear(f"{name}.linear_fc2", self.text.width, joined),
                    GELU,
                ),
            )
            for name in names
        ]
        self._read_limits()
        self.image_input = ImageInput(len(names), partial(_axis_of, self._sections()))

    def layout(self, width: int, height: int) -> list[Tile]:
        if max(width, height) > _MOST_ASPECT * min(width, height):
            raise RequestError(
                f"an image's sides may differ by at most {_MOST_ASPECT} times", "messages"
            )
        side, area = self.patch * self.merged, width * height
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.most_pixels:
            shrink = math.sqrt(area / self.most_pixels)
            rows, columns = (max(1, math.floor(each / shrink / side)) for each in (height, width))
        elif rows * columns * side**2 < self.least_pixels:
            growth = math.sqrt(self.least_pixels / area)
            rows, columns = (math.ceil(each * growth / side) for each in (height, width))
        # Rounding a thin picture up could pass the limit.
        most = self.towers[1].max_positions
        rows = min(rows, max(1, most // columns))
        return [Tile("<|vision_start|>", rows, min(columns, most // rows))]

    def embed(self, patches: Floats, places: NDArray[np.intp], towers: Towers) -> Floats:
        turns = axial_turns(places, self.heads.dim, self.base)
        states = towers[0](np.hstack([patches, self._positions(places), turns]))
        by_merger = states.reshape(-1, self.merged**2, len(self.mergers), self.width).swapaxes(1, 2)
        return towers[1](by_merger.reshape(len(by_merger), -1))

    def _look(self, ops: Ops) -> Value:
        size = self.projection.weight.columns
        turns_at, tapped = size + self.width, []
        x = ops.linear(ops.given(range(size)), self.projection, ops.given(range(size, turns_at)))
        turns = ops.given(range(turns_at, turns_at + self.heads.dim))
        for index, (attention, mlp) in enumerate(self.layers):
            x = mlp(
                ops,
                replace(attention, block=replace(cast(Attention, attention.block), turns=turns))(
                    ops, x
                ),
            )
            tapped += [x] * (index in self.tapped)
        return reduce(partial(ops.join, heads=1), [x, *tapped])

    def _merge(self, ops: Ops) -> Value:
        size = self.width * self.merged**2
        parts = [
            mlp(ops, ops.norm(ops.given(range(at * size, (at + 1) * size)), norm))
            for at, (norm, mlp) in enumerate(self.mergers)
        ]
        return reduce(partial(ops.join, heads=1), parts)

    def _positions(self, places: NDArray[np.intp]) -> Floats:
        """The learned grid, stretched so that its corners are the picture's."""
        grid = self.grid
        for axis, count in enumerate(places.max(axis=0) + 1):
            wanted = np.linspace(0, len(self.grid) - 1, count, dtype=np.float32)
            lower = wanted.astype(int)
            low, high = (grid.take(each, axis, mode="clip") for each in (lower, lower + 1))
            grid = low + (high - low) * (wanted % 1).reshape(-1, *[1] * (2 - axis))
        return grid[places[:, 0], places[:, 1]]

    def _read_embedding(self, times: int) -> None:
        weights, name, patch = self.weights, "patch_embed.proj", self.patch
        # It was made for video, and a picture is the same frame at each time.
        kernels = weights.values(f"{name}.weight", self.width, 3, times, patch, patch).sum(axis=2)
        weights.put(f"{name}.weight", Tensor.holding(name, kernels).flattened(2, 3, 1))
        self.projection = weights.exact_linear(name, self.width, 3 * patch**2)
        side = max(1, math.isqrt((*weights.shape("pos_embed.weight"), 1)[0]))
        self.grid = weights.values("pos_embed.weight", side**2, self.width).reshape(side, side, -1)

    def _read_limits(self) -> None:
        processor, size, area = (
            self.processor,
            self.processor.section("size"),
            (self.patch * self.merged) ** 2,
        )
        usual = min(size.size("longest_edge", 1 << 30), _USUAL_MOST_TOKENS * area)
        self.most_pixels = processor.size("max_pixels", usual)
        least = processor.size("min_pixels", size.size("shortest_edge", 64 * area))
        self.least_pixels, tokens = min(least, self.most_pixels), max(1, self.most_pixels // area)
        self.towers = Tower(tokens * self.merged**2, self._look), Tower(tokens, self._merge)

    def _sections(self) -> list[int]:
        scaling = read_scaling(self.text.config)
        scaling.expect("mrope_interleaved", True)
        sections: list[int] = scaling.items(
            "mrope_section", int, [11, 11, 10] if isinstance(self.text, Qwen35) else [24, 20, 20]
        )
        if len(sections) < 3:
            raise scaling.wrong("mrope_section", "three numbers")
        return sections


def _axis_of(sections: list[int], frequency: int) -> int:
    axis = frequency % 3
    return axis if frequency < 3 * sections[axis] else 0
