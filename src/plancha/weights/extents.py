"""Checking that a file's index accounts for its bytes.

Neither GGUF nor safetensors has a checksum. But their tensors lie end to end, so a wrong offset or
type shows as a gap or an overlap, and bytes that were added show at the end.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from plancha.errors import ModelError, brief

_SAMPLED_BYTES = 4096


class Extent(NamedTuple):
    offset: int  # from the end of the header
    size: int
    name: str


def check_extents(path: Path, extents: Iterable[Extent], start: int, alignment: int = 1) -> None:
    """Refuse gaps, overlaps and trailing bytes other than zeros. The header ends at `start`."""
    end = 0
    for offset, size, name in sorted(extents):
        if offset != end:
            raise ModelError(
                f"{path} is damaged: {brief(name)} starts at offset {offset:,}, "
                f"but what comes before it ends at {end:,}"
            )
        end += size + -size % alignment
    with path.open("rb") as file:
        file.seek(start + end)
        if any(file.read(_SAMPLED_BYTES)):
            raise ModelError(
                f"{path} is damaged: it has {path.stat().st_size:,} bytes, "
                f"but its tensors end at byte {start + end:,}"
            )
