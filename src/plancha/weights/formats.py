"""The number formats that kernels read, and what their bits mean.

A matrix is an array of blocks, one row of them for each of its rows. Formats that GGUF has are laid
out as it has them. Codes are declared as 32-bit words, the unit in which kernels take them.
"""

from collections.abc import Callable
from dataclasses import dataclass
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
FORMATS = GGUF_FORMATS | {each.name: each for each in (NVFP4, FP8, *AFFINE.values())}
