"""Images on their way from messages, through a chat template, to a prompt's tokens.

Each is replaced by a mark, so that all which works on a conversation's text can leave it be.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from plancha.cooperation import checkpoint
from plancha.engine.images import ImagePrompt, PlacedImage
from plancha.errors import RequestError, brief
from plancha.media.pictures import Picture, file_of
from plancha.media.sources import MediaSources
from plancha.models.vision.base import Vision
from plancha.progress import format_bytes
from plancha.text.messages import IMAGE_MARK, Message, image_mark, text_of

Pictures = dict[str, Picture]  # by their marks

_IMAGE_TYPES = ("image", "image_pil", "image_url", "input_image")
_MAX_BYTES = 256 << 20  # of one conversation's files


class ImageText(str):
    """A rendered conversation, with the pictures that its marks stand for."""

    pictures: Pictures


@dataclass(frozen=True)
class ImageReader:
    vision: Vision
    token: int
    sources: MediaSources
    max_images: int
    max_pixels: int

    def check_count(self, count: int) -> None:
        if count > self.max_images:
            raise RequestError(
                f"there are {count} images, and --limit-mm-per-prompt allows {self.max_images}",
                "messages",
            )

    def marked(self, message: Message, pictures: Pictures) -> Message:
        """The message with its images marked in its text. They are added to `pictures`."""
        if not count_images(message):
            return message
        text, follows_text = "", False
        for part in message["content"]:
            if is_image := _is_image(part):
                checkpoint()
                picture = Picture.read(self._content(part), self.max_pixels)
                text += (mark := image_mark(picture.digest))
                pictures[mark] = picture
                if sum(len(each.content) for each in pictures.values()) > _MAX_BYTES:
                    raise RequestError(
                        f"the images add up to over {format_bytes(_MAX_BYTES)}", "messages"
                    )
            else:
                text += "\n" * follows_text + text_of(part)
            follows_text = not is_image
        return {**message, "content": text}

    def encode(self, text: ImageText, encode: Callable[[str, bool], list[int]]) -> ImagePrompt:
        """`encode` takes a text, and whether that is the first."""
        pending, *rest = IMAGE_MARK.split(text)
        self.check_count(len(rest) // 2)
        tokens, images = list[int](), []
        for mark, following in zip(rest[::2], rest[1::2], strict=True):
            if not (picture := text.pictures.get(mark)):
                pending += mark + following
                continue
            tiles, spans = self.vision.layout(picture.width, picture.height), []
            for tile in tiles:
                tokens += encode(pending + tile.before, not tokens)
                spans.append(range(len(tokens), len(tokens) + tile.tokens))
                tokens += [self.token] * tile.tokens
                pending = ""
            images.append(PlacedImage(picture, tiles, spans))
            pending = self.vision.after + following
        return ImagePrompt(tokens + encode(pending, False), images, self.vision)

    def _content(self, part: Mapping[str, Any]) -> bytes:
        match (
            part.get("image_url") or part.get("image_pil") or part.get("image") or part.get("url")
        ):
            case str(url) | {"url": str(url)}:
                return self.sources.read(url)
            case image if image and hasattr(image, "getexif"):  # one of Pillow's
                return file_of(image)
        raise RequestError(f"an image must have a URL, unlike {brief(part)}", "messages")


def count_images(message: object) -> int:
    content = message.get("content") if isinstance(message, Mapping) else None
    return sum(map(_is_image, content)) if isinstance(content, list) else 0


def illustrated(text: str, pictures: Pictures) -> str:
    if not any(mark in text for mark in pictures):
        return text
    whole = ImageText(text)
    whole.pictures = pictures
    return whole


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES
