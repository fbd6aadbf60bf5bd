"""The index of a safetensors file, and writing a small one.

The `safetensors` package maps the whole file and keeps its offsets to itself, while loading here
reads a few rows at a time from several threads.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from plancha.errors import ModelError, brief
from plancha.weights.extents import Extent, check_extents
from plancha.weights.formats import BF16, E4M3, E8M0, F16, F32, Floats, Format
from plancha.weights.settings import parse_settings
from plancha.weights.tensor import Tensor, stored_tensor

# No kernel reads these. They are the parts of quantised matrices.
_PARTS = [
    *(
        Format(name, np.dtype(kind), 1, np.asarray)
        for name, kind in [
            ("BOOL", "?"),
            ("U8", "u1"),
            ("I8", "i1"),
            ("I32", "<i4"),
            ("U32", "<u4"),
            ("I64", "<i8"),
        ]
    ),
    Format("F8_E4M3", np.dtype("u1"), 1, E4M3.take),
    Format("F8_E8M0", np.dtype("u1"), 1, E8M0.take),
]
_FORMATS = {each.name: each for each in (F32, F16, BF16, *_PARTS)}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_DIMENSIONS = 16


def read_safetensors(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        prefix = file.read(8)
        header_bytes = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise ModelError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        if header_bytes > _MAX_HEADER_BYTES:
            raise ModelError(f"{path} is not a safetensors file")
        content = file.read(header_bytes)
    if len(prefix) < 8 or len(content) < header_bytes:
        raise ModelError(f"{path} is cut off within its header")

    header = parse_settings(f"the header of {path}", content)
    tensors, extents = {}, []
    for name in header.values:
        if name == "__metadata__":
            continue
        entry = header.section(name)
        dtype, shape = entry.text("dtype"), tuple(entry.items("shape", int))
        if dtype not in _FORMATS:
            raise ModelError(
                f"{path}: {brief(name)} has the unsupported type {brief(dtype)}; "
                f"supported: {', '.join(_FORMATS)}"
            )
        offsets = entry.items("data_offsets", int)
        is_in_range = all(0 <= each < 1 << 63 for each in (*offsets, *shape))
        if len(offsets) != 2 or len(shape) > _MAX_DIMENSIONS or not is_in_range:
            raise ModelError(f"{path} is damaged: {brief(name)} has a bad shape or offset")
        start = 8 + header_bytes + offsets[0]
        tensors[name] = stored_tensor(name, shape, _FORMATS[dtype], path, start)
        if tensors[name].nbytes != offsets[1] - offsets[0]:
            raise ModelError(f"{path} is damaged: the size of {brief(name)} belies its shape")
        extents.append(Extent(offsets[0], tensors[name].nbytes, name))
    check_extents(path, extents, 8 + header_bytes)
    return tensors


def safetensors_bytes(arrays: Mapping[str, Floats]) -> bytes:
    index, content = {}, bytearray()
    for name, array in arrays.items():
        start = len(content)
        content += array.astype("<f4").tobytes()
        index[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [start, len(content)]}
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + content
