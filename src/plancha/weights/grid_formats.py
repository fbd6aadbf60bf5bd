"""Moving GGUF's IQ2 and IQ3 types, without loss, into the formats that the kernels read.

Those give every weight a bit for its sign, where GGUF may leave each eighth to be worked out.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from plancha.weights.formats import GRIDS, Blocks, grid_sizes
from plancha.weights.tensor import Tensor

# Seven signs, with an eighth that makes an even number of them negative.
_ALL_SIGNS = np.array([bits | bits.bit_count() % 2 << 7 for bits in range(128)], np.uint8)


def _signs_and_factors(words: Blocks, out: Blocks) -> None:
    """A group's word has four runs of seven signs, and then its factor."""
    sevens = words[..., None] >> np.arange(0, 28, 7, dtype=np.uint32) & 127
    out["signs"] = _ALL_SIGNS[sevens].view("<u4")[..., 0]
    out["factors"] = words[..., 0::2] >> 28 | words[..., 1::2] >> 28 << 4


def _iq2_xxs(stored: Blocks, out: Blocks) -> None:
    out["indices"] = stored["groups"]["indices"].reshape(*stored.shape, -1)
    _signs_and_factors(stored["groups"]["word"], out)


def _iq2_xs(stored: Blocks, out: Blocks) -> None:
    codes = stored["codes"]
    ninth = (codes >> 8 & 1).reshape(*stored.shape, -1, 4) << np.arange(0, 8, 2, dtype=np.uint16)
    out["indices"], out["high"], out["grid"] = codes & 255, ninth.sum(-1), 1
    out["signs"] = _ALL_SIGNS[codes >> 9].view("<u4")


_Fields = list[tuple[str, object]]
# For each type: its format, its fields after the scale, and how to move those that differ.
_TYPES: dict[str, tuple[str, _Fields, Callable[[Blocks, Blocks], None]]] = {
    "IQ2_XXS": ("GRID2_SMALL", [("groups", ([("indices", "4u1"), ("word", "<u4")], 8))], _iq2_xxs),
    "IQ2_XS": ("GRID2", [("codes", "32u2"), ("factors", "8u1")], _iq2_xs),
    "IQ2_S": (
        "GRID2",
        [("indices", "32u1"), ("signs", "8u4"), ("high", "8u1"), ("factors", "8u1")],
        lambda stored, out: None,
    ),
    "IQ3_XXS": (
        "GRID3_SMALL",
        [("indices", "64u1"), ("words", "8u4")],
        lambda stored, out: _signs_and_factors(stored["words"], out),
    ),
    "IQ3_S": (
        "GRID3",
        [("indices", "64u1"), ("high", "8u1"), ("signs", "8u4"), ("factors", "4u1")],
        lambda stored, out: None,
    ),
}


def in_grid_format(tensor: Tensor) -> Tensor:
    """Any other type stays as it is."""
    if tensor.format.name not in _TYPES:
        return tensor
    name, fields, move = _TYPES[tensor.format.name]
    layout, format = np.dtype([("scale", "f2"), *fields]), GRIDS[name]

    def read(start: int, stop: int) -> Blocks:
        stored = tensor.read(start, stop).view(layout)
        out = np.zeros(stored.shape, format.block)
        for field in set(layout.names or ()) & set(format.block.names or ()):
            out[field] = stored[field]
        move(stored, out)
        return out

    return replace(tensor, format=format, read=read)


def grid_words() -> NDArray[np.uint32]:
    """The tables of csrc/kernels/grid_formats.h, end to end."""
    tables = []
    for name in GRIDS:
        sizes = grid_sizes(name)
        levels = np.searchsorted(np.unique(sizes), sizes).astype(np.uint8)
        if name == "GRID3":
            levels = np.hstack([levels[:256], levels[256:]])
        tables.append(levels[:, :4] | levels[:, -4:] << 4)
    return np.concatenate(tables).view("<u4").ravel()
