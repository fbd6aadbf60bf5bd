"""The number formats that kernels read, and what their bits mean.

A matrix is an array of blocks, one row of them for each of its rows. Formats that GGUF has are laid
out as it has them. Codes are declared as 32-bit words, the unit in which kernels take them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Blocks = NDArray[Any]
Floats = NDArray[np.float32]


class Groups(NamedTuple):
    """Unpacked blocks. A weight is scale * (its code's level - zero) + offset.

    The last axis runs over a block's codes, or over the equal groups that they fall into.
    """

    coding: str  # a key of LEVELS
    codes: Blocks  # of one byte each
    scales: Blocks
    zeros: Blocks | None = None
    offsets: Blocks | None = None

    def values(self) -> Floats:
        codes = self.codes.view(np.uint8).reshape(*self.scales.shape, -1)
        levels: Floats = LEVELS[self.coding][codes]
        if self.zeros is not None:
            levels -= self.zeros[..., None]
        levels *= self.scales[..., None]
        return levels if self.offsets is None else levels + self.offsets[..., None]


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    block: np.dtype[Any]
    block_columns: int
    unpack: Callable[[Blocks], Blocks | Groups]

    @property
    def is_quantised(self) -> bool:
        return self.block_columns > 1

    def row_blocks(self, columns: int) -> int:
        """The number of blocks in a row. The last may be only partly used."""
        return -(-columns // self.block_columns)

    def row_bytes(self, columns: int) -> int:
        return self.row_blocks(columns) * self.block.itemsize

    def decode(self, blocks: Blocks) -> Floats:
        """The exact values of some rows."""
        unpacked = self.unpack(blocks)
        values = unpacked.values() if isinstance(unpacked, Groups) else unpacked
        return values.astype(np.float32, copy=False).reshape(len(blocks), -1)


E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
# An 8-bit float is 256 times the half that has the same sign, exponent and mantissa bits.
E4M3 = ((np.arange(256) & 127) << 7 | np.arange(256) >> 7 << 15).astype("<u2").view(
    "<f2"
) * np.float32(256)
E8M0 = np.exp2(np.arange(256).clip(max=254) - 127).astype(np.float32)
_NON_LINEAR = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8
)
LEVELS = {
    "uint4": np.arange(16, dtype=np.float32),
    "int4": np.arange(-8, 8, dtype=np.float32),
    "e2m1": E2M1,
    "int8": np.arange(256, dtype=np.uint8).view(np.int8).astype(np.float32),
    "e4m3": E4M3,
}


def join_nibbles(codes: Blocks) -> Blocks:
    """Pack 4-bit codes into words: of each 32, half go low in 16 bytes and half go high."""
    groups = codes.astype(np.uint8, copy=False).reshape(*codes.shape[:-1], -1, 2, 16)
    joined: Blocks = groups[..., 0, :] | groups[..., 1, :] << 4
    return np.ascontiguousarray(joined).reshape(*codes.shape[:-1], -1).view("<u4")


def _bytes(blocks: Blocks, field: str, *shape: int) -> Blocks:
    return np.ascontiguousarray(blocks[field]).view(np.uint8).reshape(*blocks.shape, *shape or [-1])


def _nibbles(blocks: Blocks, run: int = 16, field: str = "codes") -> Blocks:
    """Unpack 4-bit codes: the low halves of each run of bytes, then its high halves."""
    runs = _bytes(blocks, field, -1, run)
    return np.stack([runs & 15, runs >> 4], axis=-2).reshape(*blocks.shape, -1).view(np.int8)


def _bits(values: Blocks, bits: int) -> Blocks:
    """Unpack bytes into fields of `bits` bits, lowest first, along a new last axis."""
    pieces: Blocks = values[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return pieces.view(np.int8)


def _each(blocks: Blocks, field: str = "scale") -> Blocks:
    """A per-block field, with an axis added for the block's only group."""
    return blocks[field][..., None]


def _float(blocks: Blocks, field: str = "scale") -> Floats:
    return _each(blocks, field).astype(np.float32)


def _five_bits(blocks: Blocks) -> Blocks:
    fifth = _bits(_bytes(blocks, "fifth"), 1).reshape(*blocks.shape, 32)
    return np.asarray(_nibbles(blocks) | fifth << 4)


def _six_bit_scaled(blocks: Blocks, coding: str, codes: Blocks) -> Groups:
    packed = _bytes(blocks, "factors", 3, 4)
    own, shared = packed[..., :2, :], packed[..., 2, :]
    later = np.stack([shared & 15, shared >> 4], axis=-2) | own >> 6 << 4
    factors = np.concatenate([own & 63, later], axis=-1)
    depths = _float(blocks, "depth") * factors[..., 1, :]
    return Groups(coding, codes, _float(blocks) * factors[..., 0, :], offsets=-depths)


def _two_bits(blocks: Blocks) -> Blocks:
    return _bits(_bytes(blocks, "codes", 2, 32), 2).swapaxes(-1, -2).reshape(*blocks.shape, 256)


def _unpack_q2_k(blocks: Blocks) -> Groups:
    scales, depths = _float(blocks) * (blocks["factors"] & 15), _float(blocks, "depth")
    return Groups("int8", _two_bits(blocks), scales, offsets=-depths * (blocks["factors"] >> 4))


def _unpack_q3_k(blocks: Blocks) -> Groups:
    third = _bits(_bytes(blocks, "high"), 1).swapaxes(-1, -2).reshape(*blocks.shape, 256)
    high = _bits(blocks["high_factors"], 2).swapaxes(-1, -2).reshape(*blocks.shape, 16)
    factors = (_nibbles(blocks, 8, "low_factors") | high << 4) - 32
    return Groups("int8", (_two_bits(blocks) | third << 2) - 4, _float(blocks) * factors)


def _unpack_q5_k(blocks: Blocks) -> Groups:
    fifth = _bits(_bytes(blocks, "high"), 1).swapaxes(-1, -2).reshape(*blocks.shape, 256)
    return _six_bit_scaled(blocks, "int8", _nibbles(blocks, 32) | fifth << 4)


def _unpack_q6_k(blocks: Blocks) -> Groups:
    high = _bits(_bytes(blocks, "high", 2, 32), 2).swapaxes(-1, -2).reshape(*blocks.shape, 256)
    codes = _nibbles(blocks, 64, "low") | high << 4
    return Groups("int8", codes - 32, _float(blocks) * blocks["factors"])


def _unpack_iq4_xs(blocks: Blocks) -> Groups:
    high = _bits(blocks["high"], 2).reshape(*blocks.shape, 8)
    factors = (_nibbles(blocks, 1, "low") | high << 4) - 32
    return Groups("int8", _NON_LINEAR[_nibbles(blocks)], _float(blocks) * factors)


def _format(name: str, columns: int, unpack: Callable[[Blocks], Groups], **fields: str) -> Format:
    return Format(name, np.dtype(list(fields.items())), columns, unpack)


def _affine(bits: int, columns: int) -> Format:
    def unpack(blocks: Blocks) -> Groups:
        coded = ("uint4", _nibbles(blocks)) if bits == 4 else ("int8", _bytes(blocks, "codes"))
        return Groups(*coded, _each(blocks), zeros=_each(blocks, "zero"))

    words = f"{columns * bits // 32}u4"
    return _format(f"INT{bits}_{columns}", columns, unpack, scale="f4", zero="i1", codes=words)


def join_planes(codes: Blocks, bits: int) -> Blocks:
    """Pack codes into a word for each bit of each 32, as `Offset` in the kernels has them."""
    groups, planes = codes.reshape(*codes.shape[:-1], -1, 32), []
    for width, done in _planes(bits):
        steps = (groups >> done & (1 << width) - 1).reshape(*groups.shape[:-1], width, -1, 4)
        planes.append(reduce(or_, (steps[..., at, :] << at * width for at in range(8 // width))))
    return np.concatenate(planes, axis=-2).reshape(*codes.shape[:-1], -1).view("<u4")


def _planes(bits: int) -> list[tuple[int, int]]:
    """The width of each, and of all before it."""
    return [(width, bits & -2 * width) for width in (8, 4, 2, 1) if bits & width]


def _offset(bits: int, columns: int) -> Format:
    def unpack(blocks: Blocks) -> Groups:
        words = _bytes(blocks, "codes", -1, bits, 4)
        planes = (
            _bits(words[..., done : done + width, :], width)
            .swapaxes(-1, -2)
            .reshape(*blocks.shape, -1)
            << done
            for width, done in _planes(bits)
        )
        codes = reduce(or_, planes) - 32 * (bits == 6)
        coding = "uint4" if bits <= 4 else "int8"
        return Groups(coding, codes, _each(blocks), offsets=_each(blocks, "minimum"))

    words = f"{columns * bits // 32}u4"
    return _format(
        f"OFFSET{bits}_{columns}", columns, unpack, scale="f4", minimum="f4", codes=words
    )


def _grid(name: str, share: float, size: int, **fields: str) -> Format:
    """`size` weights have one index. Their scale is a share of the stored one, times a factor."""

    def unpack(blocks: Blocks) -> Groups:
        indices = blocks["indices"].astype(np.intp)
        if "high" in fields:
            indices |= _bits(blocks["high"], size // 4).reshape(indices.shape).astype(np.intp) << 8
        if "grid" in fields:
            indices |= (_each(blocks, "grid") & 1).astype(np.intp) << 10
        sizes = grid_sizes(name)[indices].reshape(*blocks.shape, 256)
        signs = _bits(_bytes(blocks, "signs"), 1).reshape(sizes.shape)
        factors = 2 * _nibbles(blocks, 1, "factors") + 1
        return Groups("int8", sizes * (1 - 2 * signs), _float(blocks) * share * factors)

    return _format(name, 256, unpack, scale="f2", **fields, signs="8u4")


@cache
def grid_sizes(name: str) -> Blocks:
    """A grid format's sizes for each index, from the tables of the GGUF types that it holds."""
    from gguf import quants

    tables: dict[str, list[Any]] = {
        "GRID2_SMALL": [quants.IQ2_XXS],
        "GRID2": [quants.IQ2_S, quants.IQ2_XS, quants.IQ2_XS],
        "GRID3_SMALL": [quants.IQ3_XXS],
        "GRID3": [quants.IQ3_S],
    }
    for kind in tables[name]:
        kind.init_grid()
    sizes = np.concatenate([np.asarray(kind.grid)[0, 0] for kind in tables[name]]).astype(np.int8)
    return sizes // 2 if name == "GRID3_SMALL" else sizes


F32 = Format("F32", np.dtype("<f4"), 1, np.asarray)
F16 = Format("F16", np.dtype("<f2"), 1, np.asarray)
BF16 = Format("BF16", np.dtype("<u2"), 1, lambda bits: (bits.astype("<u4") << 16).view("<f4"))
Q8_0 = _format(
    "Q8_0", 32, lambda b: Groups("int8", _bytes(b, "codes"), _each(b)), scale="f2", codes="8u4"
)
Q4_0 = _format("Q4_0", 32, lambda b: Groups("int4", _nibbles(b), _each(b)), scale="f2", codes="4u4")
MXFP4 = _format(
    "MXFP4",
    32,
    lambda b: Groups("e2m1", _nibbles(b), E8M0[_each(b, "exponent")]),
    exponent="u1",
    codes="4u4",
)
NVFP4 = _format(
    "NVFP4",
    128,
    lambda b: Groups("e2m1", _nibbles(b), _each(b) * E4M3[b["factors"]]),
    scale="f4",
    factors="8u1",
    codes="16u4",
)
FP8 = _format(
    "FP8", 128, lambda b: Groups("e4m3", b["values"], _each(b)), scale="f4", values="128u1"
)

_SUPER_BLOCK = {"scale": "f2", "depth": "f2", "factors": "3u4"}
GGUF_FORMATS = {
    each.name: each
    for each in (
        *(F32, F16, BF16, Q8_0, Q4_0, MXFP4),
        _format(
            "Q4_1",
            32,
            lambda b: Groups("uint4", _nibbles(b), _each(b), offsets=_each(b, "minimum")),
            scale="f2",
            minimum="f2",
            codes="4u4",
        ),
        _format(
            "Q5_0",
            32,
            lambda b: Groups("int8", _five_bits(b) - 16, _each(b)),
            scale="f2",
            fifth="u4",
            codes="4u4",
        ),
        _format(
            "Q5_1",
            32,
            lambda b: Groups("int8", _five_bits(b), _each(b), offsets=_each(b, "minimum")),
            scale="f2",
            minimum="f2",
            fifth="u4",
            codes="4u4",
        ),
        _format("Q2_K", 256, _unpack_q2_k, factors="16u1", codes="16u4", scale="f2", depth="f2"),
        _format(
            "Q3_K",
            256,
            _unpack_q3_k,
            high="8u4",
            codes="16u4",
            low_factors="8u1",
            high_factors="4u1",
            scale="f2",
        ),
        _format(
            "Q4_K",
            256,
            lambda b: _six_bit_scaled(b, "uint4", _nibbles(b, 32)),
            **_SUPER_BLOCK,
            codes="32u4",
        ),
        _format("Q5_K", 256, _unpack_q5_k, **_SUPER_BLOCK, high="8u4", codes="32u4"),
        _format("Q6_K", 256, _unpack_q6_k, low="32u4", high="16u4", factors="16i1", scale="f2"),
        _format(
            "IQ4_NL",
            32,
            lambda b: Groups("int8", _NON_LINEAR[_nibbles(b)], _each(b)),
            scale="f2",
            codes="4u4",
        ),
        _format("IQ4_XS", 256, _unpack_iq4_xs, scale="f2", high="2u1", low="4u1", codes="32u4"),
    )
}
# By bits and columns. Codes of 4 bits are unsigned, and those of 8 signed.
AFFINE = {(bits, columns): _affine(bits, columns) for bits in (4, 8) for columns in (32, 128)}
# Likewise. Codes of 6 bits count from 32, and those of 8 are signed.
OFFSET = {
    each: _offset(*each) for each in ((4, 32), (8, 32), *((bits, 64) for bits in (3, 4, 5, 6, 8)))
}
GRIDS = {
    each.name: each
    for each in (
        _grid("GRID3", 1, 4, factors="4u1", indices="64u1", high="8u1"),
        _grid("GRID3_SMALL", 1 / 2, 4, factors="4u1", indices="64u1"),
        _grid("GRID2_SMALL", 1 / 8, 8, factors="4u1", indices="32u1"),
        _grid("GRID2", 1 / 8, 8, factors="8u1", indices="32u1", high="8u1", grid="u1"),
    )
}
FORMATS = (
    GGUF_FORMATS
    | GRIDS
    | {each.name: each for each in (NVFP4, FP8, *AFFINE.values(), *OFFSET.values())}
)
