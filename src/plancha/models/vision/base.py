"""What every image tower has: a way to size and cut a picture, and to write it in a prompt."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plancha.graph.images import ImageInput
from plancha.models.llama import Llama
from plancha.models.parameters import Parameters
from plancha.models.tower import Tower
from plancha.weights.formats import Floats
from plancha.weights.settings import Settings

if TYPE_CHECKING:
    from PIL.Image import Image

Towers = Sequence[Callable[[Floats], Floats]]

# Pillow's numbers for its filters.
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3


class Tile(NamedTuple):
    """A part of a picture that a tower takes at once, and its run of tokens."""

    before: str  # the prompt's text between the last tile and this
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class Vision(ABC):
    written: ClassVar[str]  # by chat templates, for a picture
    token: ClassVar[str]  # that holds the place of each row
    after: ClassVar[str]  # a picture's last tile
    adjustable: ClassVar[tuple[str, ...]] = ()  # the processor's settings that a user may change
    usual_filter = BICUBIC
    usual_levels = 0.5, 0.5  # the mean and the deviation

    patch: int  # pixels along one side
    merged: int  # patches along one side of a token
    towers: Sequence[Tower]
    image_input = ImageInput()
    stand_in: int | None = None  # the id by which an image's tokens look up any further table

    def __init__(
        self, config: Settings, processor: Settings, weights: Parameters, text: Llama
    ) -> None:
        self.config, self.processor, self.weights, self.text = config, processor, weights, text
        for key in ("do_resize", "do_rescale"):
            processor.expect(key, True)
        processor.expect("rescale_factor", 1 / 255)
        processor.expect("resample", *range(6))
        self._filter = processor.get("resample", int, self.usual_filter)
        self._mean, self._deviation = (
            self._levels(key, usual) if processor.flag("do_normalize", True) else neutral
            for key, usual, neutral in zip(
                ("image_mean", "image_std"), self.usual_levels, (0, 1), strict=True
            )
        )
        self.read(config.section("vision_config"))
        # Pages outlive a process, and the next may size images in another way.
        self.fingerprint = hashlib.sha256(ascii(processor.values).encode()).digest()

    @abstractmethod
    def read(self, own: Settings) -> None: ...

    @abstractmethod
    def layout(self, width: int, height: int) -> list[Tile]: ...

    @abstractmethod
    def embed(self, patches: Floats, places: NDArray[np.intp], towers: Towers) -> Floats:
        """A tile's rows. The patches come token by token, each with its y and x."""

    @property
    def longest_span(self) -> int:
        return self.towers[-1].max_positions * self.image_input.is_two_way

    def see(self, image: "Image", towers: Towers) -> Iterator[Floats]:
        patch, merged = self.patch, self.merged
        for tile in self.cut(image):
            pixels = (np.asarray(tile, np.float32) / 255 - self._mean) / self._deviation
            places = np.indices((tile.height // patch, tile.width // patch)).transpose(1, 2, 0)
            patches = _blocks(pixels, patch).reshape(*places.shape[:2], -1)
            yield self.embed(
                _blocks(patches, merged).reshape(-1, patches.shape[-1]),
                _blocks(places, merged).reshape(-1, 2),
                towers,
            )

    def cut(self, image: "Image") -> list["Image"]:
        [tile], side = self.layout(*image.size), self.patch * self.merged
        return [self.resized(image, tile.columns * side, tile.rows * side)]

    def resized(self, image: "Image", width: int, height: int) -> "Image":
        return image.resize((width, height), self._filter)

    def _levels(self, key: str, usual: float) -> Floats:
        levels = self.processor.items(key, float, [usual])
        if len(levels) not in (1, 3) or (key == "image_std" and not all(levels)):
            raise self.processor.wrong(key, "a number for each colour")
        return np.array(levels, np.float32)


def axial_turns(places: NDArray[np.intp], head_dim: int, base: float) -> Floats:
    """RoPE's cosines and then its sines: those of the first axis, and then of the second."""
    exponents = np.arange(0, head_dim // 2, 2, dtype=np.float32) / np.float32(head_dim // 2)
    angles = places[..., None].astype(np.float32) / np.float32(base) ** exponents
    return np.hstack([each(angles).reshape(len(places), -1) for each in (np.cos, np.sin)])


def _blocks(grid: NDArray[Any], side: int) -> NDArray[Any]:
    """[y, x, ...] as [block's y, block's x, y, x, ...]."""
    return grid.reshape(len(grid) // side, side, -1, side, grid.shape[-1]).swapaxes(1, 2)
