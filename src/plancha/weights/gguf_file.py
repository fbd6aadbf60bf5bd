"""The metadata and index of a GGUF file.

The `gguf` package's reader makes an array for each of a vocabulary's strings, which takes longer
than all the rest of start-up.
"""

import io
import logging
import re
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from plancha.errors import ModelError, brief
from plancha.weights.extents import Extent, check_extents
from plancha.weights.formats import FORMATS, GGUF_FORMATS, Q8_0, Format
from plancha.weights.grid_formats import in_grid_format
from plancha.weights.quantize import recode
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor, stored_tensor

logger = logging.getLogger(__name__)

MAGIC = b"GGUF"

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TENSOR_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K",
    11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 20: "IQ4_NL", 23: "IQ4_XS",
    30: "BF16", 39: "MXFP4",
}  # fmt: skip
# Several times what the largest vocabularies need. In a file of gigabytes, a damaged length or
# count would otherwise fill the memory before anything showed it to be wrong.
_MAX_HEADER_BYTES = 64 << 20
_MAX_HEADER_VALUES = 4 << 20
_MAX_NESTING = 4
_MAX_DIMENSIONS = 4
# An image tower, or layers that only draft tokens.
_SIDE_FILE = re.compile(r"mmproj|(^|/)mtp-", re.IGNORECASE)


def read_gguf(path: Path) -> tuple[Settings, dict[str, Tensor]]:
    with path.open("rb") as file:
        header = _Header(path, file, path.stat().st_size)
        if header.take(4) != MAGIC:
            raise ModelError(f"{path} is not a GGUF file")
        if (version := header.scalar("I")) not in (2, 3):
            raise ModelError(f"{path} is not little-endian GGUF 2 or 3 (its version is {version})")
        tensor_count, key_count = header.count(24), header.count(13)
        metadata = Settings(str(path), header.named(key_count, header.typed_value))
        entries = header.named(tensor_count, header.tensor_entry)
        alignment = metadata.size("general.alignment", 32)
        data_start = file.tell() + -file.tell() % alignment

    tensors, extents = {}, []
    for name, (shape, type_id, offset) in entries.items():
        if type_id in _TENSOR_TYPES:
            format = GGUF_FORMATS[_TENSOR_TYPES[type_id]]
        elif isinstance(format_or_name := _foreign_format(type_id), Format):
            format = format_or_name
        else:
            raise ModelError(f"{path}: {brief(name)} has the unsupported type {format_or_name}")
        tensors[name] = stored_tensor(name, shape, format, path, data_start + offset)
        extents.append(Extent(offset, tensors[name].nbytes, name))
    check_extents(path, extents, data_start, alignment)
    return metadata, tensors


def read_architecture(name: str, start: bytes) -> str | None:
    """From a file's first bytes, if they reach that far."""
    header = _Header(Path(name), io.BytesIO(start), len(start))
    with suppress(ModelError):
        header.take(24)  # the magic word, the version and two counts
        while header.string() != "general.architecture":
            header.typed_value()
        return str(header.typed_value())
    return None


def read_gguf_model(path: Path) -> tuple[Settings, dict[str, Tensor]]:
    """A model's metadata and tensors, given any of its parts, in formats that have kernels."""
    first, *rest = map(path.with_name, split_names(path.name))
    for part in (first, *rest):
        if not part.is_file():
            raise ModelError(f"{part} is missing; it is one of this model's {len(rest) + 1} parts")
    metadata, tensors = read_gguf(first)
    if (parts := metadata.get("split.count", int, 1) or 1) != len(rest) + 1:
        raise ModelError(f"{first} is one of {parts} parts, but is not named as such")
    for number, part in enumerate(rest, 1):
        own, more = read_gguf(part)
        if own.get("split.no", int, number) != number:
            raise ModelError(f"{part} is not part {number + 1} of the model, as its name says")
        tensors |= more
    if rest and (count := metadata.get("split.tensors.count", int, len(tensors))) != len(tensors):
        raise ModelError(
            f"{first} is of a model with {count} tensors, but there are {len(tensors)}"
        )

    tensors = {name: in_grid_format(tensor) for name, tensor in tensors.items()}
    foreign = {n: t for n, t in tensors.items() if t.format not in FORMATS.values()}
    if foreign:
        logger.warning(
            "There are no kernels for %s; %d tensors are rounded to Q8_0, which takes more memory",
            ", ".join(sorted({tensor.format.name for tensor in foreign.values()})),
            len(foreign),
        )
    return metadata, tensors | {name: recode(tensor, Q8_0) for name, tensor in foreign.items()}


def split_names(name: str) -> list[str]:
    """The names of all the parts of a file that may have been split."""
    if not (match := re.fullmatch(r"(.*)-\d{5}-of-(?!00000)(\d{5})(\.gguf)", name, re.IGNORECASE)):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{part:05}-of-{count}{suffix}" for part in range(1, int(count) + 1)]


def gguf_models(files: Sequence[str], tag: str) -> list[str]:
    """The first part of each model whose name ends in the tag, such as Q4_K_M."""
    if tag in files:
        return split_names(tag)[:1]
    ending = rf"(^|[-./]|(?<![a-z]\d)_){re.escape(tag)}" if tag else ""
    pattern = re.compile(
        rf"{ending}(-\d{{5}}-of-\d{{5}})?(\.gguf)$|{ending}$(?<=\.gguf)", re.IGNORECASE
    )
    models = (file for file in files if pattern.search(file) and not _SIDE_FILE.search(file))
    return sorted({split_names(file)[0] for file in models})


@cache
def _foreign_format(type_id: int) -> Format | str:
    """A type that the gguf package can decode, or else its name."""
    import gguf

    if type_id not in set(gguf.GGMLQuantizationType):
        return f"number {type_id}"
    kind = gguf.GGMLQuantizationType(type_id)
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    try:
        gguf.dequantize(np.zeros((1, size), np.uint8), kind)
    except NotImplementedError:
        return kind.name
    return Format(
        kind.name, np.dtype(f"V{size}"), columns, lambda b: gguf.dequantize(b.view(np.uint8), kind)
    )


class _Header:
    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self._path = path
        self._file = file
        self._left = min(size, _MAX_HEADER_BYTES)
        self._values_left = _MAX_HEADER_VALUES

    def take(self, size: int) -> bytes:
        self._expect(size)
        self._left -= size
        return self._file.read(size)

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, least_bytes_each: int) -> int:
        count = int.from_bytes(self.take(8), "little")
        self._expect(count * least_bytes_each)
        self._values_left -= count
        if self._values_left < 0:
            raise ModelError(f"{self._path} is damaged: its header has a list of {count:,} items")
        return count

    def named(self, count: int, read: Callable[[], Any]) -> dict[str, Any]:
        found = {}
        for _ in range(count):
            if (name := self.string()) in found:
                raise ModelError(f"{self._path} is damaged: it has {brief(name)} twice")
            found[name] = read()
        return found

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def typed_value(self) -> Any:
        return self.value(self.scalar("I"))

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY or depth == _MAX_NESTING:
            raise ModelError(f"{self._path} is damaged: its metadata has a value of no known type")
        kind = self.scalar("I")
        if kind in _SCALARS:
            dtype = np.dtype(f"<{_SCALARS[kind]}")
            return np.frombuffer(self.take(self.count(1) * dtype.itemsize), dtype).tolist()
        return [self.value(kind, depth + 1) for _ in range(self.count(8))]

    def tensor_entry(self) -> tuple[tuple[int, ...], int, int]:
        if (dimensions := self.scalar("I")) > _MAX_DIMENSIONS:
            raise ModelError(f"{self._path} is damaged: a tensor has {dimensions} dimensions")
        innermost_first = [self.scalar("Q") for _ in range(dimensions)]
        return tuple(reversed(innermost_first)), self.scalar("I"), self.scalar("Q")

    def _expect(self, size: int) -> None:
        if size > self._left:
            raise ModelError(f"{self._path} is cut off or damaged within its header")
