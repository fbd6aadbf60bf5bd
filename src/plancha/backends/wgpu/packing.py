"""Each weight format as shaders/weights.wgsl reads it: a row's codes, and its extras.

A block has 32 columns. Codes of 4 bits take 16 bytes: the first 16 columns low, and the rest high.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from operator import or_
from typing import NamedTuple, cast

import numpy as np

from plancha.weights.formats import LEVELS, Blocks, Format, Groups, join_nibbles

BLOCK_COLUMNS = 32
# Their codes lie from -8 to 7.
_SMALL_CODES = ("Q2_K", "Q3_K")


class Packing(NamedTuple):
    decoder: str  # a call in WGSL
    pack: Callable[[Blocks], tuple[Blocks, Blocks]]


def _bytes(array: Blocks, *shape: int) -> Blocks:
    """From [row, block, ...]."""
    return np.ascontiguousarray(array).view(np.uint8).reshape(*array.shape[:2], *shape or [-1])


def _floats(blocks: Blocks) -> tuple[Blocks, Blocks]:
    padded = np.pad(blocks, [(0, 0), (0, -blocks.shape[1] % BLOCK_COLUMNS)])
    return padded, blocks[:, :0]


def _fields(codes: str, extras: str) -> Callable[[Blocks], tuple[Blocks, Blocks]]:
    return lambda blocks: (blocks[codes], blocks[extras])


def _parted(codes: Blocks) -> Blocks:
    """K-quants keep two blocks in the nibbles of 32 bytes. This is [..., 2, 16] of our own."""
    first, second = codes[..., :16], codes[..., 16:]
    return np.stack([first & 15 | second << 4, first >> 4 | second & 0xF0], axis=-2)


def _high_bits(high: Blocks, bits: int) -> Blocks:
    """From 8 words, with a field for each block in every byte, `bits` words for each block.

    There, a byte has a field for each four columns.
    """
    fields, mask = 8 // bits, 0x01010101 * ((1 << bits) - 1)
    words = high.reshape(*high.shape[:2], -1, 1, bits, fields)
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[:, None]
    moved = ((words[..., at] >> shifts & mask) << at * bits for at in range(fields))
    return _bytes(reduce(or_, moved))


def _q4_k(blocks: Blocks) -> tuple[Blocks, Blocks]:
    """The extras are the scale and the depth, and then each block's two factors as bytes."""
    packed = _bytes(blocks["factors"], 3, 4)
    own, shared = packed[..., :2, :], packed[..., 2, :]
    later = np.stack([shared & 15, shared >> 4], axis=-2) | own >> 6 << 4
    factors = np.concatenate([own & 63, later], axis=-1).swapaxes(-1, -2)
    extras = np.dstack([_bytes(each) for each in (blocks["scale"], blocks["depth"], factors)])
    return _parted(_bytes(blocks["codes"], 4, 32)), extras


def _q5_k(blocks: Blocks) -> tuple[Blocks, Blocks]:
    codes, extras = _q4_k(blocks)
    return codes, np.dstack([extras, _high_bits(blocks["high"], 1)])


def _q6_k(blocks: Blocks) -> tuple[Blocks, Blocks]:
    """The extras are the scale, twice to fill a word, the factors and the high bits."""
    scale, factors = _bytes(blocks["scale"]), _bytes(blocks["factors"])
    codes = _parted(_bytes(blocks["low"], 2, 2, 32)).swapaxes(-2, -3)
    return codes, np.dstack([scale, scale, factors, _high_bits(blocks["high"], 2)])


def _widened(form: Format, bits: int, group: int, blocks: Blocks) -> tuple[Blocks, Blocks]:
    """Any other format: whole codes, and a float scale and offset for each `group` columns."""
    coding, codes, scales, zeros, offsets = cast(Groups, form.unpack(blocks))
    codes, scales = codes.view(np.int8).reshape(len(blocks), -1), scales.astype(np.float32)
    offsets = np.zeros_like(scales) if offsets is None else offsets
    offsets = offsets if zeros is None else offsets - zeros * scales
    if coding == "e2m1":
        codes, scales = (2 * LEVELS[coding]).astype(np.int8)[codes], scales / 2
    if form.name in _SMALL_CODES:
        codes, offsets = codes + 8, offsets - 8 * scales
    pairs = np.stack([scales, offsets], axis=-1, dtype=np.float32).reshape(len(blocks), -1, 2)
    extras = pairs.repeat(codes.shape[1] // pairs.shape[1] // group, axis=1)
    return join_nibbles(codes) if bits == 4 else codes, extras


_OWN = {
    "F32": Packing("float32(row, block)", _floats),
    "F16": Packing("float16(row, block)", _floats),
    "BF16": Packing("bfloat16(row, block)", _floats),
    "FP8": Packing("fp8(row, block)", _fields("values", "scale")),
    "Q8_0": Packing("q8_0(row, block)", _fields("codes", "scale")),
    "Q4_0": Packing("q4_0(row, block)", _fields("codes", "scale")),
    "MXFP4": Packing("mxfp4(row, block)", _fields("codes", "exponent")),
    "Q4_K": Packing("q4_k(row, block)", _q4_k),
    "Q5_K": Packing("q5_k(row, block)", _q5_k),
    "Q6_K": Packing("q6_k(row, block)", _q6_k),
}


@cache
def packing_of(form: Format) -> Packing:
    if form.name in _OWN:
        return _OWN[form.name]
    sample = cast(Groups, form.unpack(np.zeros((1, 1), form.block)))
    group = min(BLOCK_COLUMNS, sample.codes.size // sample.scales.size)
    is_small = sample.coding == "uint4" or form.name in _SMALL_CODES
    decoder = f"{'nibbles' if is_small else 'bytes'}(row, block, {BLOCK_COLUMNS // group})"
    return Packing(decoder, partial(_widened, form, 4 if is_small else 8, group))
