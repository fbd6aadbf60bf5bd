"""Random weights in any format, which take no time or memory until they are read."""

from functools import cache

import numpy as np

from plancha.graph.layers import Linear, Norm
from plancha.weights.formats import BF16, FORMATS, Blocks, Floats
from plancha.weights.tensor import Tensor


def numbers(*shape: int, seed: int = 0) -> Floats:
    """They are about as large as 1, and exact in every type."""
    codes = np.random.default_rng([seed, *shape]).normal(0, 32, shape).round().clip(-127, 127)
    return np.asarray(codes / 32, np.float32)


def held(values: Floats) -> Tensor:
    return Tensor.holding("values", values)


@cache
def sound_blocks(name: str) -> Blocks:
    """Random bits that make weights of the usual size."""
    form, rng = FORMATS[name], np.random.default_rng(0)
    if not form.is_quantised:
        values = numbers(1 << 16) / 8
        return (values.view("<u4") >> 16 if form is BF16 else values).astype(form.block)
    blocks = rng.integers(0, 256, (1 << 14, form.block.itemsize), np.uint8).view(form.block)
    with np.errstate(all="ignore"):
        peaks = np.abs(form.decode(blocks)).max(axis=1)
    return np.asarray(blocks[(peaks > 0.05) & (peaks < 0.3), 0])


@cache
def _rows(name: str, blocks: int, seed: int) -> Blocks:
    return np.random.default_rng(seed).choice(sound_blocks(name), (251, blocks))


def matrix(rows: int, columns: int, name: str = "BF16", seed: int = 0) -> Tensor:
    """Its rows repeat, so that billions of weights are quickly made."""
    form = FORMATS[name]

    def read(start: int, stop: int) -> Blocks:
        return _rows(name, form.row_blocks(columns), seed).take(range(start, stop), 0, mode="wrap")

    return Tensor(name, (rows, columns), form, read)


def layer(rows: int, columns: int, name: str = "BF16", seed: int = 0) -> Linear:
    return Linear(matrix(rows, columns, name, seed), held(numbers(rows, seed=seed)))


def norm(width: int, *, is_biased: bool = False) -> Norm:
    return Norm(held(numbers(width)), 1e-5, held(numbers(width, seed=1)) if is_biased else None)
