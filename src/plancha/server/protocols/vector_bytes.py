"""An embedding as bytes, in the number formats that vLLM offers."""

from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from plancha.errors import RequestError
from plancha.weights.formats import E4M3, Floats

Dtype = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
Endianness = Literal["native", "big", "little"]


def vector_bytes(vector: Floats, dtype: Dtype, endianness: Endianness) -> bytes:
    numbers = vector if dtype == "float32" else _rounded(vector, dtype)
    return numbers.astype(numbers.dtype.newbyteorder(endianness)).tobytes()


def _rounded(vector: Floats, dtype: Dtype) -> NDArray[Any]:
    """The codes of the nearest numbers in a format, with ties to even."""
    levels, sizes = _levels(dtype), np.abs(vector)
    if sizes.max() > levels[-1]:
        raise RequestError(
            f"the embedding reaches {sizes.max():.6g}, and {dtype} only {levels[-1]:.6g}",
            "embed_dtype",
        )
    above = np.searchsorted(levels, sizes).clip(min=1)
    middles = (levels[above - 1] + levels[above]) / 2
    codes = np.where((sizes < middles) | (sizes == middles) & (above % 2 == 1), above - 1, above)
    bits = 8 if dtype.startswith("fp8") else 16
    return np.asarray(codes | np.signbit(vector) << bits - 1, f"u{bits // 8}")


@cache
def _levels(dtype: Dtype) -> NDArray[np.float64]:
    """The format's finite numbers from zero up, each at the index that is its code."""
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    levels: dict[str, NDArray[Any]] = {
        "float16": halves,
        "bfloat16": (np.arange(0x7F80, dtype=np.uint32) << 16).view(np.float32),
        "fp8_e4m3": E4M3[:0x7F],
        "fp8_e5m2": halves[::256],
    }
    return levels[dtype].astype(np.float64)
