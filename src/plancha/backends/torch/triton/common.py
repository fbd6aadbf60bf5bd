"""What the kernels share."""

from typing import Any

import triton
import triton.language as tl


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **settings: object) -> None:
    """The compiler may fuse a multiply and an add in one variant of a kernel and not in another."""
    if all(grid):
        kernel[grid](*arguments, **settings, enable_fp_fusion=False)


@triton.jit
def as_halves(words: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """Turn the codes at the top of each half of a word into the bits of a float16, both at once.

    Ampere cannot convert small floats, and any GPU is slow to convert integers.
    """
    if CODING == "e4m3":
        halves = words & 0x80008000 | words >> 1 & 0x3F803F80
    elif CODING == "e2m1":
        halves = words & 0x80008000 | words >> 3 & 0x0E000E00
    elif CODING == "int8":
        halves = words >> 8 & 0x00FF00FF ^ 0x64806480
    elif CODING == "uint8":
        halves = words >> 8 & 0x00FF00FF | 0x64006400
    else:
        halves = words >> 12 & 0x000F000F | 0x64006400
    return halves


@triton.jit
def levels(half: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """A code's exact value, from such a half. An integer was made the last bits of 1024."""
    found = half.to(tl.uint16).to(tl.float16, bitcast=True)
    if CODING == "e4m3":
        found *= 256.0
    elif CODING == "e2m1":
        found *= 16384.0
    else:
        found -= 1152.0 if CODING == "int8" else 1032.0 if CODING == "int4" else 1024.0
    return found
