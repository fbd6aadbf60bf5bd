"""Reading a picture as the person who took it saw it."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from plancha.errors import RequestError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows many more, and starts another program for some.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_ORIENTATION = 0x112
_QUARTER_TURNS = (5, 6, 7, 8)


@dataclass(frozen=True)
class Picture:
    """It is kept as its file, which is far smaller than its pixels."""

    digest: bytes
    width: int  # once it is upright
    height: int
    content: bytes = field(repr=False, compare=False)

    @classmethod
    def read(cls, content: bytes, max_pixels: int) -> "Picture":
        with _opened(content) as image:
            if image.width * image.height > max_pixels:
                raise RequestError(
                    f"an image has {image.width} by {image.height} pixels, "
                    f"and --max-image-pixels is {max_pixels}",
                    "messages",
                )
            is_turned = image.getexif().get(_ORIENTATION) in _QUARTER_TURNS
            # Pillow gives a TIFF's size as it will be, and any other's as it is stored.
            width, height = image.size[::-1] if is_turned and image.format != "TIFF" else image.size
            # Damage is found while the request can still be refused. A JPEG's shows in a draft.
            image.draft(None, (1, 1))
            image.load()
        return cls(hashlib.sha256(content).digest(), width, height, content)

    def decode(self) -> "Image":
        with _opened(self.content) as image:
            return _upright_rgb(image)


def file_of(image: "Image") -> bytes:
    _upright_rgb(image).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def _upright_rgb(image: "Image") -> "Image":
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # as on a page, for what lies beneath is often black
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(content: bytes) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            yield image
    except RequestError:
        raise
    except UnidentifiedImageError as error:
        raise RequestError(f"an image must be one of {', '.join(_FORMATS)}", "messages") from error
    except Exception as error:  # its decoders raise all kinds
        raise RequestError(f"an image cannot be read: {first_line(error)}", "messages") from error
