"""MLX's checkpoints: transformers' layout, with quantised matrices and a few names of their own."""

import re
from dataclasses import replace

import numpy as np

from plancha.errors import ModelError, brief
from plancha.weights.formats import MXFP4, OFFSET, Blocks, join_nibbles, join_planes
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

_BITS = (2, 3, 4, 5, 6, 8)
_STACKS = re.compile(r"\.(?:experts\.switch_glu|switch_mlp)\.")
_ROLES = {
    ".experts.fc1.": ".experts.up_proj.",
    ".experts.fc2.": ".experts.down_proj.",
    ".feed_forward.gate_proj.": ".feed_forward.w1.",
    ".feed_forward.up_proj.": ".feed_forward.w3.",
    ".feed_forward.down_proj.": ".feed_forward.w2.",
    ".block_sparse_moe.experts.": ".block_sparse_moe.",
    ".self_attn.embed_q.": ".self_attn.k_b_proj.",
    ".self_attn.unembed_out.": ".self_attn.v_b_proj.",
}


def is_mlx(quantization: Settings) -> bool:
    return (
        "bits" in quantization
        and "group_size" in quantization
        and "quant_method" not in quantization
    )


def check_mode(quantization: Settings) -> None:
    quantization.expect("mode", "affine", "mxfp4")
    quantization.expect("bits", *_BITS)


def assemble(quantization: Settings, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with the parts of each quantised matrix replaced by one `.weight`."""
    tensors = dict(stored)
    for layer in [name.removesuffix(".scales") for name in stored if name.endswith(".scales")]:
        own = quantization.values.get(layer)
        settings = quantization.section(layer) if isinstance(own, dict) else quantization
        check_mode(settings)
        words, scales = tensors.get(f"{layer}.weight"), tensors.pop(f"{layer}.scales")
        biases, bits = tensors.pop(f"{layer}.biases", None), settings.size("bits")
        group, is_affine = settings.size("group_size"), settings.text("mode", "affine") == "affine"
        fits = (
            words is not None
            and words.format.name == "U32"
            and words.nbytes
            and len(words.shape) > 1
            and scales.shape[:-1] == words.shape[:-1]
            and scales.columns * group * bits == 32 * words.columns
            and (
                biases is not None and biases.shape == scales.shape and group % 32 == 0
                if is_affine
                else (scales.format.name, group, bits) == ("U8", 32, 4)
            )
        )
        if not (words and fits):
            raise ModelError(f"the parts of the quantised layer {brief(layer)} do not fit together")
        matrix = _affine(words, scales, biases, bits) if biases else _mxfp4(words, scales)
        tensors[f"{layer}.weight"] = matrix
    return tensors


def usual_name(name: str) -> str:
    """Even an unquantised checkpoint has these names, for stacks of experts and of heads."""
    name = _STACKS.sub(".experts.", name)
    for theirs, ours in _ROLES.items():
        name = name.replace(theirs, ours)
    return name


def _codes(words: Blocks, bits: int) -> Blocks:
    """Each row is one stream of bits, the lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = [octets >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, -1).reshape(len(words), -1)
    eights = np.pad(octets.reshape(len(words), -1, bits), [(0, 0), (0, 0), (0, 8 - bits)]).view(
        "<u8"
    )
    codes = eights >> np.arange(0, 8 * bits, bits, dtype=np.uint64)
    return np.asarray(codes.astype(np.uint8) & (1 << bits) - 1).reshape(len(words), -1)


def _affine(words: Tensor, scales: Tensor, biases: Tensor, bits: int) -> Tensor:
    columns = words.columns * 32 // bits
    group = columns // scales.columns
    size = 32 if group % 64 else 64
    held = min(each for each, own in OFFSET if own == size and each >= bits)
    format, middle = OFFSET[held, size], {6: 32, 8: 128}.get(held, 0)

    def read(start: int, stop: int) -> Blocks:
        blocks = np.empty((stop - start, columns // size), format.block)
        scale, bias = (
            each.decode(start, stop).repeat(group // size, 1) for each in (scales, biases)
        )
        codes = _codes(words.read(start, stop), bits).reshape(*blocks.shape, size)
        blocks["scale"], blocks["minimum"] = scale, bias + middle * scale
        blocks["codes"] = join_planes(codes ^ 128 if held == 8 else codes, held)
        return blocks

    return replace(words, shape=(*words.shape[:-1], columns), format=format, read=read)


def _mxfp4(words: Tensor, exponents: Tensor) -> Tensor:
    def read(start: int, stop: int) -> Blocks:
        blocks = np.empty((stop - start, exponents.columns), MXFP4.block)
        blocks["exponent"] = exponents.read(start, stop)
        blocks["codes"] = join_nibbles(
            _codes(words.read(start, stop), 4).reshape(*blocks.shape, 32)
        )
        return blocks

    return replace(words, shape=(*words.shape[:-1], 8 * words.columns), format=MXFP4, read=read)
