"""RMS and layer norms."""

import torch
import triton
import triton.language as tl

from plancha.backends.torch.kernels import Scaling
from plancha.backends.torch.triton.common import launch

_PROGRAM_NUMBERS = 2048


def norm(x: torch.Tensor, scaling: Scaling) -> torch.Tensor:
    width, out = len(scaling.weight), x.new_empty(x.shape)
    block = triton.next_power_of_2(width)
    rows = max(1, _PROGRAM_NUMBERS // block)
    grid = triton.cdiv(len(x), rows), x.shape[1] // width
    launch(
        _norm,
        grid,
        *(
            x,
            x.stride(0),
            scaling.weight,
            scaling.bias,
            scaling.epsilon,
            out,
            out.stride(0),
            len(x),
            width,
        ),
        ROWS=rows,
        BLOCK=block,
        num_warps=8,
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    columns, is_there = tl.program_id(1) * width + dims, (rows < count) & (dims < width)
    runs = tl.load(x + rows * x_stride + columns, is_there, 0.0).to(tl.float32)
    if bias is not None:
        runs = tl.where(is_there, runs - tl.sum(runs, 1)[:, None] / width, 0.0)
    runs = scaled(runs, weight, dims, width, epsilon)
    if bias is not None:
        runs += tl.load(bias + dims, dims < width)
    tl.store(out + rows * out_stride + columns, runs, is_there)


@triton.jit
def scaled(
    runs: tl.tensor, weight: tl.tensor, dims: tl.tensor, width: tl.tensor, epsilon: tl.tensor
) -> tl.tensor:
    size = tl.sqrt(tl.sum(runs * runs, 1) / width + epsilon)[:, None]
    return runs / size * tl.load(weight + dims, dims < width, 0.0)
