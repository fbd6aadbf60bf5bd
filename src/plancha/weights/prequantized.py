"""Quantised safetensors checkpoints, which spread a matrix over several tensors.

Each matrix is put together again, in a format that holds its values exactly. Only weights are
quantised here: scales that a checkpoint keeps for activations or for a KV cache are not used.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from plancha.errors import ModelError, brief
from plancha.weights.formats import AFFINE, E8M0, FP8, MXFP4, NVFP4, Blocks, Format, join_nibbles
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

logger = logging.getLogger(__name__)

_METHODS = ("awq", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4")
_CONTAINERS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
)
_UNUSED = (
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "k_scale",
    "v_scale",
    "q_scale",
    "kv_scale",
)
# AWQ keeps a word's even outputs in its low half. This is where each output is.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def check_method(config: Settings) -> None:
    if not config.values:
        return
    is_modelopt = "quant_algo" in config or "quant_algo" in config.section("quantization")
    config.section("quantization").expect("quant_algo", "FP8", "NVFP4")
    if (method := config.text("quant_method", "modelopt" if is_modelopt else None)) not in _METHODS:
        raise ModelError(
            f"{config.origin} has the unsupported method {brief(method)}; "
            f"supported: {', '.join(_METHODS)}"
        )
    config.expect("bits", 4, *[8] * (method == "gptq"))
    config.expect("checkpoint_format", "gptq", "gptq_v2")
    config.expect("dynamic", {})
    if method == "gptq":
        config.expect("format", "gptq", "gptq_v2")
    config.expect("transform_config", {})
    config.expect("quant_algo", "FP8", "NVFP4")
    config.section("sparsity_config").expect("format", "dense")
    if method == "awq":
        config.expect("version", "gemm", "GEMM")
    if method == "compressed-tensors":
        config.expect("format", *_CONTAINERS)


def assemble(config: Settings, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with the parts of each quantised matrix replaced by one `.weight`."""
    tensors = {name: each for name, each in stored.items() if name.split(".")[-1] not in _UNUSED}
    if len(tensors) < len(stored) or "activation_scheme" in config:
        logger.info("The checkpoint's quantisation of activations and KV is not applied")
    for name, part in stored.items():
        if name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            matrix = _stacked_mxfp4(_Layer(config, tensors, f"{stem}_"))
        else:
            stem, _, suffix = name.rpartition(".")
            if not (read := _READERS.get((suffix, part.format.name))):
                continue
            matrix = read(_Layer(config, tensors, f"{stem}."))
        tensors[f"{stem}.weight"] = replace(matrix, name=f"{stem}.weight")
    return tensors


class _Layer:
    """The stored parts of one matrix, which leave the checkpoint as they are taken."""

    def __init__(self, config: Settings, tensors: dict[str, Tensor], prefix: str) -> None:
        self.config = config
        self._tensors = tensors
        self._prefix = prefix

    def has(self, part: str) -> bool:
        return self._prefix + part in self._tensors

    def take(self, part: str, *shape: int | None, kinds: tuple[str, ...] = ()) -> Tensor:
        if not self.has(part):
            raise self.error(f"has no {part}")
        tensor = self._tensors.pop(self._prefix + part)
        fits = len(shape) == len(tensor.shape) and all(
            wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        )
        if (
            (shape and not fits)
            or not tensor.nbytes
            or tensor.format.name not in (kinds or [tensor.format.name])
        ):
            raise self.error(
                f"has a {part} of {tensor.format.name} {tensor.shape}, which does not fit"
            )
        return tensor

    def error(self, complaint: str) -> ModelError:
        return ModelError(f"the quantised layer {brief(self._prefix[:-1])} {complaint}")

    def tile(self, grid: tuple[int, ...], rows: int, columns: int) -> tuple[int, int]:
        """How many rows and columns each of a grid of scales covers."""
        grid = (*grid, 1, 1)[:2]
        for tile in [(rows, columns), (1, columns), *self._declared_tiles()]:
            if min(tile) > 0 and grid == (-(-rows // tile[0]), -(-columns // tile[1])):
                return tile
        raise self.error(f"has {grid} scales, which do not cover its shape {(rows, columns)}")

    def _declared_tiles(self) -> Iterator[tuple[int, int]]:
        groups = self.config.section("config_groups")
        for source in [self.config, *(groups.section(g).section("weights") for g in groups.values)]:
            yield 1, source.get("group_size", int, 0)
            for key in ("weight_block_size", "block_structure"):
                if len(sizes := source.items(key, int, [])) == 2:
                    yield sizes[0], sizes[1]


def _fields(words: Blocks, bits: int) -> Blocks:
    """Unpack words into unsigned bit fields along their last axis, lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], -1).reshape(len(words), -1)


def _whole(tensor: Tensor) -> Blocks:
    return tensor.read(0, tensor.rows)


def _in_blocks(values: Blocks, size: int) -> Blocks:
    """The values as [rows, blocks, size], each row padded with zeros."""
    return np.pad(values, ((0, 0), (0, -values.shape[1] % size))).reshape(len(values), -1, size)


def _matrix(format: Format, shape: tuple[int, ...], fill: Callable[[Blocks], None]) -> Tensor:
    def read(start: int, stop: int) -> Blocks:
        blocks = np.zeros((shape[0], format.row_blocks(shape[1])), format.block)
        fill(blocks)
        return blocks[start:stop]

    return Tensor("", shape, format, read, reads_whole=True)


def _per_block(grid: Blocks, tile: tuple[int, int], blocks: Blocks, block_columns: int) -> Blocks:
    grid = grid.reshape((*grid.shape, 1, 1)[:2])
    rows, starts = np.arange(len(blocks)), np.arange(blocks.shape[1]) * block_columns
    return grid[np.ix_(rows // tile[0], starts // tile[1])]


def _block_columns(layer: _Layer, tile: tuple[int, int], columns: int, *options: int) -> int:
    for size in options:
        if tile[1] % size == 0 or tile[1] >= columns:
            return size
    raise layer.error(
        f"has groups of {tile[1]} columns; only multiples of {options[-1]} are supported"
    )


def _integers(
    layer: _Layer,
    bits: int,
    shape: tuple[int, int],
    scales: Tensor,
    codes: Callable[[], Blocks],
    zeros: Callable[[], Blocks] | None,
) -> Tensor:
    """A matrix of unsigned codes and zero points. With no zero points, the middle code is 0."""
    tile = layer.tile(scales.shape, *shape)
    format = AFFINE[bits, _block_columns(layer, tile, shape[1], 128, 32)]
    size, middle = format.block_columns, 1 << bits - 1

    def fill(blocks: Blocks) -> None:
        grouped = _in_blocks(codes(), size)
        points = _per_block(zeros(), tile, blocks, size).astype(np.int16) if zeros else middle
        if np.max(points) > 255:
            raise layer.error("has a zero point outside the range of its codes")
        blocks["scale"] = _per_block(scales.values(), tile, blocks, size)
        blocks["zero"] = points if bits == 4 else points - 128
        blocks["codes"] = (
            join_nibbles(grouped) if bits == 4 else np.ascontiguousarray(grouped ^ 128).view("<u4")
        )

    return _matrix(format, shape, fill)


def _by_group(layer: _Layer, part: str, groups: int, columns: int) -> Blocks | None:
    """An order of the columns that puts each group's together, if they are not already."""
    if not layer.has(part):
        return None
    group_of = _whole(layer.take(part, columns, kinds=("I32", "I64")))[0]
    order = np.argsort(group_of, kind="stable").astype(np.int32)
    if not np.array_equal(
        group_of[order], np.arange(columns) // layer.tile((2, groups), 2, columns)[1]
    ):
        raise layer.error(f"has a {part} whose groups are not all of one size")
    return None if np.array_equal(order, np.arange(columns)) else order


def _reordered(codes: Blocks, order: Blocks | None) -> Blocks:
    return codes if order is None else codes[:, order]


def _awq_or_gptq(layer: _Layer) -> Tensor:
    bits, is_awq = layer.config.size("bits"), layer.config.text("quant_method") == "awq"
    per_word = 32 // bits
    scales = layer.take("scales", None, None).transposed()
    rows, groups = scales.shape
    words = layer.take("qweight", None, rows // per_word if is_awq else rows, kinds=("I32",))
    points = layer.take("qzeros", groups, rows // per_word, kinds=("I32",))
    columns = words.rows * (1 if is_awq else per_word)
    if rows % per_word:
        raise layer.error(f"has {rows} outputs, which do not fill whole words")
    order = _by_group(layer, "g_idx", groups, columns)

    def by_output(tensor: Tensor) -> Blocks:
        fields = _fields(_whole(tensor), bits).reshape(tensor.rows, -1, per_word)
        return (fields[..., _AWQ_PLACES] if is_awq else fields).reshape(tensor.rows, -1).T

    def codes() -> Blocks:
        return _reordered(by_output(words) if is_awq else _fields(_whole(words).T, bits), order)

    # GPTQ's first format stores each zero point less one.
    version = layer.config.text("checkpoint_format", layer.config.text("format", "gptq"))
    lowered = not is_awq and version == "gptq"
    matrix = _integers(
        layer,
        bits,
        (rows, columns),
        scales,
        codes,
        lambda: by_output(points).astype(np.int16) + lowered,
    )
    return replace(matrix, column_order=order)


def _packed_integers(layer: _Layer) -> Tensor:
    rows, columns = map(int, _whole(layer.take("weight_shape", 2, kinds=("I32", "I64")))[0])
    words, scales = layer.take("weight_packed", rows, None), layer.take("weight_scale")
    bits = next((b for b in (4, 8) if words.columns == -(-columns * b // 32)), None)
    if not bits:
        raise layer.error("has integers of neither 4 nor 8 bits, which is not supported")
    order, zeros = _by_group(layer, "weight_g_idx", scales.columns, columns), None
    if layer.has("weight_zero_point"):
        points = layer.take(
            "weight_zero_point", -(-rows * bits // 32), scales.columns, kinds=("I32",)
        )
        zeros = lambda: _fields(_whole(points).T, bits).T  # noqa: E731
    matrix = _integers(
        layer,
        bits,
        (rows, columns),
        scales,
        lambda: _reordered(_fields(_whole(words), bits)[:, :columns], order),
        zeros,
    )
    return replace(matrix, column_order=order)


def _plain_integers(layer: _Layer) -> Tensor:
    def unsigned(tensor: Tensor) -> Callable[[], Blocks]:
        return lambda: _whole(tensor).view(np.uint8) ^ 128

    codes, scales = layer.take("weight", None, None), layer.take("weight_scale")
    zeros = None
    if layer.has("weight_zero_point"):
        zeros = unsigned(layer.take("weight_zero_point", *scales.shape, kinds=("I8",)))
    return _integers(layer, 8, (codes.rows, codes.columns), scales, unsigned(codes), zeros)


def _fp8(layer: _Layer) -> Tensor:
    values = layer.take("weight", None, None)
    # Despite its name, weight_scale_inv multiplies too.
    scales = layer.take("weight_scale_inv" if layer.has("weight_scale_inv") else "weight_scale")
    tile = layer.tile(scales.shape, values.rows, values.columns)
    size = _block_columns(layer, tile, values.columns, FP8.block_columns)

    def fill(blocks: Blocks) -> None:
        grid = E8M0[_whole(scales)] if scales.format.name == "U8" else scales.values()
        blocks["scale"] = _per_block(grid, tile, blocks, size)
        blocks["values"] = _in_blocks(_whole(values), size)

    return _matrix(FP8, values.shape, fill)


def _fp4(layer: _Layer) -> Tensor:
    pairs = layer.take("weight_packed" if layer.has("weight_packed") else "weight", None, None)
    rows, columns = pairs.rows, 2 * pairs.columns
    if not (layer.has("weight_global_scale") or layer.has("weight_scale_2")):
        return _mxfp4(
            layer, pairs, layer.take("weight_scale", rows, columns // 32, kinds=("U8", "F8_E8M0"))
        )
    factors = layer.take("weight_scale", rows, -(-columns // 16), kinds=("F8_E4M3",))
    # compressed-tensors divides by its scale for the whole matrix, and ModelOpt multiplies.
    divides = layer.has("weight_global_scale")
    scale = layer.take("weight_global_scale" if divides else "weight_scale_2").values().ravel()
    if len(scale) != 1 or not scale[0] > 0:
        raise layer.error("must have one positive scale for the whole matrix")

    def fill(blocks: Blocks) -> None:
        blocks["scale"] = 1 / scale[0] if divides else scale[0]
        blocks["factors"] = _in_blocks(_whole(factors), 8)
        blocks["codes"] = join_nibbles(_in_blocks(_fields(_whole(pairs), 4), NVFP4.block_columns))

    return _matrix(NVFP4, (rows, columns), fill)


def _stacked_mxfp4(layer: _Layer) -> Tensor:
    pairs = layer.take("blocks", None, None, None, 16, kinds=("U8",))
    return _mxfp4(layer, pairs, layer.take("scales", *pairs.shape[:-1], kinds=("U8", "F8_E8M0")))


def _mxfp4(layer: _Layer, pairs: Tensor, exponents: Tensor) -> Tensor:
    if pairs.nbytes != 16 * exponents.nbytes:
        raise layer.error("has a width that is not a multiple of 32")
    per_row = pairs.rows // exponents.rows

    def read(start: int, stop: int) -> Blocks:
        blocks = np.empty((stop - start, exponents.columns), MXFP4.block)
        blocks["exponent"] = exponents.read(start, stop)
        codes = _fields(pairs.read(start * per_row, stop * per_row), 4)
        blocks["codes"] = join_nibbles(codes.reshape(*blocks.shape, 32))
        return blocks

    return Tensor("", (*exponents.shape[:-1], 32 * exponents.columns), MXFP4, read)


_READERS: dict[tuple[str, str], Callable[[_Layer], Tensor]] = {
    ("qweight", "I32"): _awq_or_gptq,
    ("weight_packed", "I32"): _packed_integers,
    ("weight_packed", "U8"): _fp4,
    ("weight", "U8"): _fp4,
    ("weight", "I8"): _plain_integers,
    ("weight", "F8_E4M3"): _fp8,
}
