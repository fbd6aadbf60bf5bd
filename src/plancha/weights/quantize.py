"""Quantising a checkpoint as it loads."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from plancha.errors import ModelError
from plancha.weights.formats import (
    E2M1,
    FP8,
    MXFP4,
    Q4_0,
    Q8_0,
    Blocks,
    Floats,
    Format,
    join_nibbles,
)
from plancha.weights.tensor import Tensor

# The formats of the layers, and of the embedding and head, where errors cost the most.
METHODS = {"q8": (Q8_0, Q8_0), "q4": (Q4_0, Q8_0), "mxfp4": (MXFP4, Q8_0), "fp8": (FP8, Q8_0)}

# The nearest 4-bit float to each multiple of a quarter, a little over it.
_NEAREST_E2M1 = np.abs((np.arange(33)[:, None] + 0.5) / 4 - E2M1[:8]).argmin(1).astype(np.uint8)

_PIECE_VALUES = 1 << 18  # that stay in the cache through all the passes over them


def check_unquantised(tensor: Tensor) -> None:
    if tensor.format.is_quantised:
        raise ModelError(
            f"the model is already quantised ({tensor.format.name}); leave out --quantization"
        )


def quantize(tensor: Tensor, method: str, *, is_vocabulary: bool) -> Tensor:
    check_unquantised(tensor)
    return recode(tensor, METHODS[method][is_vocabulary])


def recode(tensor: Tensor, format: Format) -> Tensor:
    """The tensor, rounded to a format as its rows are read."""

    def read(start: int, stop: int) -> Blocks:
        step = stop - start if tensor.reads_whole else max(1, _PIECE_VALUES // tensor.columns)
        return np.concatenate([encode(at, min(at + step, stop)) for at in range(start, stop, step)])

    def encode(start: int, stop: int) -> Blocks:
        values = tensor.decode(start, stop)
        if spare := -tensor.columns % format.block_columns:
            values = np.pad(values, ((0, 0), (0, spare)))
        # An f16 scale overflows just above this, and no sound weight comes near it.
        if not max(values.max(), -values.min()) < 4e5:
            raise ModelError(f"{tensor.name} has values too large for {format.name}, or NaNs")
        groups = values.reshape(len(values), -1, format.block_columns)
        blocks = np.empty(groups.shape[:2], format.block)
        _ENCODERS[format](groups, blocks)
        return blocks

    return replace(tensor, format=format, read=read)


def _in_units(groups: Floats, scales: Blocks) -> Floats:
    """The weights divided by their scales, as those were stored."""
    stored = scales.astype(np.float32)
    inverses = np.divide(1, stored, out=np.zeros_like(stored), where=np.abs(stored) > 1e-30)
    return np.asarray(groups * inverses[..., None])


def _encode_q8_0(groups: Floats, blocks: Blocks) -> None:
    blocks["scale"] = np.abs(groups).max(axis=-1) / 127
    codes = np.rint(_in_units(groups, blocks["scale"])).clip(-127, 127)
    blocks["codes"] = codes.astype(np.int8).view("<u4")


def _encode_q4_0(groups: Floats, blocks: Blocks) -> None:
    from plancha._native import search_q4_scales  # the rest runs from a checkout with no build

    scales = np.empty(blocks.size, np.float32)
    search_q4_scales(np.ascontiguousarray(groups).reshape(blocks.size, -1), scales)
    blocks["scale"] = scales.reshape(blocks.shape)
    blocks["codes"] = join_nibbles(np.rint(_in_units(groups, blocks["scale"])).clip(-8, 7) + 8)


def _encode_mxfp4(groups: Floats, blocks: Blocks) -> None:
    # The peak comes to lie from 3.5 to 7. The largest code is 6, and 7 is halfway to the next.
    _, powers = np.frexp(np.abs(groups).max(axis=-1).clip(min=1e-25) / 7)
    blocks["exponent"] = powers + 127
    units = _in_units(groups, np.ldexp(np.float32(1), powers))
    sizes = _NEAREST_E2M1[(np.abs(units) * 4).astype(np.uint8)]
    blocks["codes"] = join_nibbles(sizes | np.signbit(units).view(np.uint8) << 3)


def _encode_fp8(groups: Floats, blocks: Blocks) -> None:
    blocks["scale"] = np.abs(groups).max(axis=-1) / 448
    halves = (_in_units(groups, blocks["scale"]) / 256).astype("<f2").view("<u2")
    nearest_even = ((halves & 0x7FFF) + 63 + (halves >> 7 & 1)) >> 7
    blocks["values"] = nearest_even | halves >> 15 << 7


_ENCODERS: dict[Format, Callable[[Floats, Blocks], None]] = {
    Q8_0: _encode_q8_0,
    Q4_0: _encode_q4_0,
    MXFP4: _encode_mxfp4,
    FP8: _encode_fp8,
}
