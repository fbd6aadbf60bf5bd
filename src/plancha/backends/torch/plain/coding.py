"""Rotating and quantising keys and values, in plain ops. Arrays are [token, head, dim]."""

import numpy as np
import torch

_TOP_CODES = {"uint4": 15, "uint8": 255, "e4m3": 448}
_LEAST_RANGE = 1e-8


def hadamard(x: torch.Tensor, order: int) -> torch.Tensor:
    """It is its own inverse."""
    if order == 1:
        return x
    x, stride = x * float(1 / np.sqrt(np.float32(order))), 1
    while stride < order:
        first, second = x.unflatten(-1, (-1, 2 * stride)).chunk(2, -1)
        x, stride = torch.cat([first + second, first - second], -1).flatten(-2), 2 * stride
    return x


def encode(x: torch.Tensor, coding: str, codes: torch.Tensor, ranges: torch.Tensor) -> None:
    if coding == "dense":
        codes.copy_(x)
        return
    if coding == "e4m3":
        span = x.abs().amax(-1, keepdim=True)
        minimum = torch.zeros_like(span)
    else:
        minimum = x.amin(-1, keepdim=True)
        span = x.amax(-1, keepdim=True) - minimum
    # Given a plain number, CUDA would multiply by its rounded inverse.
    scale = span.clamp(min=_LEAST_RANGE) / torch.full_like(span, _TOP_CODES[coding])
    ranges.copy_(torch.cat([scale, minimum], -1))
    units = (x - minimum) / scale
    whole = _to_e4m3(units) if coding == "e4m3" else units.round().int()
    codes.copy_(whole[..., ::2] + 16 * whole[..., 1::2] if coding == "uint4" else whole)


def decode(codes: torch.Tensor, coding: str, ranges: torch.Tensor) -> torch.Tensor:
    if coding == "uint4":
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    levels = _from_e4m3(codes.int()) if coding == "e4m3" else codes.float()
    return levels if coding == "dense" else levels * ranges[..., :1] + ranges[..., 1:]


# Metal has no 8-bit floats, so these two work on the bits.
def _to_e4m3(x: torch.Tensor) -> torch.Tensor:
    size = x.abs()
    bits = size.view(torch.int32)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    return torch.where(size < 2**-6, (size * 2**9).round().int(), normal) + 128 * (x < 0)


def _from_e4m3(codes: torch.Tensor) -> torch.Tensor:
    low = codes & 127
    size = torch.where(low < 8, low.float() * 2**-9, (low + (120 << 3) << 20).view(torch.float32))
    return torch.where(codes > 127, -size, size)
