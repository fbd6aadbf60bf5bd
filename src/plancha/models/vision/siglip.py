"""SigLIP, which sees squares of one size, as SmolVLM and Gemma 3 use it."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from plancha.graph.images import ImageInput
from plancha.graph.layers import Norm
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Heads, read_activation
from plancha.models.tower import LayerNames, LayerReader, Tower
from plancha.models.vision.base import BILINEAR, LANCZOS, Tile, Towers, Vision
from plancha.weights.formats import Floats
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

_NAMES = LayerNames("layer_norm1", "layer_norm2", "mlp.fc1", "mlp.fc2")
_USUAL = {
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
}
_LONGEST_EDGE = 4096


class _Siglip(Vision):
    def read_tower(self, own: Settings) -> None:
        weights, own = self.weights, own.with_defaults(_USUAL)
        self.side, self.patch = own.size("image_size"), own.size("patch_size")
        self.width, self.epsilon = own.size("hidden_size"), own.number("layer_norm_eps")
        self.across, name = self.side // self.patch, "embeddings.patch_embedding"
        weights.flatten(name, (self.width, 3, self.patch, self.patch), 2, 3, 1)
        self.projection = weights.exact_linear(name, self.width, 3 * self.patch**2)
        shape = self.across**2, self.width
        self.positions = weights.values("embeddings.position_embedding.weight", *shape)
        sizes = self.width, own.size("intermediate_size"), Heads.read(own)
        reader = LayerReader(
            weights, _NAMES, *sizes, self.epsilon, read_activation(own, "hidden_act")
        )
        layers = (f"encoder.layers.{index}" for index in range(own.size("num_hidden_layers")))
        self.blocks = [block for layer in layers for block in reader.layer(layer)]
        self.final_norm = reader.norm("post_layernorm")

    def set_towers(self, merged: int) -> None:
        if not merged or self.side % (self.patch * merged):
            raise self.weights.error(
                "has patches that do not divide evenly among an image's tokens"
            )
        self.merged = merged
        self.towers = (
            Tower(self.across**2, self._look),
            Tower((self.across // merged) ** 2, self.connect),
        )

    @abstractmethod
    def connect(self, ops: Ops) -> Value: ...

    def states(self, patches: Floats, places: NDArray[np.intp], towers: Towers) -> Floats:
        """[token, patch, width]."""
        positions = self.positions[places[:, 0] * self.across + places[:, 1]]
        return towers[0](np.hstack([patches, positions])).reshape(-1, self.merged**2, self.width)

    def tile(self, before: str) -> Tile:
        return Tile(before, self.across // self.merged, self.across // self.merged)

    def _look(self, ops: Ops) -> Value:
        size = self.projection.weight.columns
        x = ops.linear(
            ops.given(range(size)), self.projection, ops.given(range(size, size + self.width))
        )
        for block in self.blocks:
            x = block(ops, x)
        return ops.norm(x, self.final_norm)


class SmolVlmVision(_Siglip):
    """It sees a picture in tiles, and then whole."""

    written = token = "<image>"
    after = "<fake_token_around_image>"
    adjustable = "size", "do_image_splitting"
    usual_filter = LANCZOS

    def read(self, own: Settings) -> None:
        usual = {
            "hidden_size": 1152,
            "num_attention_heads": 16,
            "image_size": 224,
            "patch_size": 32,
        }
        self.read_tower(own.with_defaults(usual))
        self.set_towers(self.config.size("scale_factor", 2))
        self.processor.section("max_image_size").expect("longest_edge", self.side)
        self.edge = min(
            _LONGEST_EDGE, self.processor.section("size").size("longest_edge", 4 * self.side)
        )
        self.splits = self.processor.flag("do_image_splitting", True)
        inputs = self.width * self.merged**2
        self.connector = self.weights.linear("modality_projection.proj", self.text.width, inputs)

    def connect(self, ops: Ops) -> Value:
        return ops.linear(ops.given(range(self.connector.weight.columns)), self.connector)

    def layout(self, width: int, height: int) -> list[Tile]:
        columns, rows = self._grid(*self._scaled(width, height))
        if rows * columns == 1:
            return [self.tile(f"{self.after}<global-img>")]
        tiles = [
            self.tile("\n" * (y > 0 and x == 0) + f"{self.after}<row_{y + 1}_col_{x + 1}>")
            for y, x in np.ndindex(rows, columns)
        ]
        return [*tiles, self.tile(f"\n\n{self.after}<global-img>")]

    def cut(self, image: "Image") -> list["Image"]:
        side, image = self.side, self.resized(image, *self._scaled(*image.size))
        columns, rows = self._grid(*image.size)
        image = self.resized(image, columns * side, rows * side)
        corners = [(x * side, y * side) for y, x in np.ndindex(rows, columns) if rows * columns > 1]
        tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
        return [*tiles, self.resized(image, side, side)]

    def embed(self, patches: Floats, places: NDArray[np.intp], towers: Towers) -> Floats:
        states = self.states(patches, places, towers)
        return towers[1](states.reshape(len(states), -1))

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        other = _shorter(self.edge, width, height)
        other = max(1, other + other % 2)
        return (self.edge, other) if width >= height else (other, self.edge)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        if not self.splits:
            return 1, 1
        along = -(-max(width, height) // self.side)
        other = max(1, -(-_shorter(along * self.side, width, height) // self.side))
        return (along, other) if width >= height else (other, along)


class Gemma3Vision(_Siglip):
    written, token, after = "<start_of_image>", "<image_soft_token>", "<end_of_image>\n\n"
    usual_filter = BILINEAR
    image_input = ImageInput(is_two_way=True)

    def read(self, own: Settings) -> None:
        self.processor.expect("do_pan_and_scan", False)
        usual = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 224, "patch_size": 16}
        self.read_tower(own.with_defaults(usual))
        self.set_towers(self.across // math.isqrt(self.config.size("mm_tokens_per_image", 256)))
        weights, name = self.weights, "mm_input_projection"
        scales = weights.values("mm_soft_emb_norm.weight", self.width) + 1
        self.norm = Norm(Tensor.holding("mm_soft_emb_norm", scales), self.epsilon)
        stored = weights.tensor(f"{name}_weight", self.width, self.text.width)
        weights.put(f"{name}.weight", stored.decoded().transposed())
        self.connector = weights.linear(name, self.text.width, self.width)

    def connect(self, ops: Ops) -> Value:
        return ops.linear(ops.norm(ops.given(range(self.width)), self.norm), self.connector)

    def layout(self, width: int, height: int) -> list[Tile]:
        return [self.tile(f"\n\n{self.written}")]

    def embed(self, patches: Floats, places: NDArray[np.intp], towers: Towers) -> Floats:
        return towers[1](self.states(patches, places, towers).mean(axis=1))


def _shorter(longer: int, width: int, height: int) -> int:
    """The other side, at the same aspect. It is rounded as in training."""
    aspect = width / height
    return int(longer / aspect if width >= height else longer * aspect)
