"""Each weight format's kernels, against float64 arithmetic on its decoded values."""

from dataclasses import dataclass

import gguf
import numpy as np
import pytest

from plancha.graph.layers import Linear
from plancha.weights.formats import FORMATS
from plancha.weights.tensor import Tensor
from tests.support.backends import INSTRUCTION_SETS, native
from tests.support.gguf_files import Type, random_blocks
from tests.support.logits import all_logits

ROWS = 77  # two panels and part of a third


@dataclass
class Product:
    """Token i's logits are layer(row i of the table)."""

    table: Tensor
    layer: Linear

    def forward(self, ops):
        return ops.linear(ops.select(ops.embed(self.table)), self.layer)


def matrix(name, data):
    blocks = data.view(FORMATS[name].block)
    values = FORMATS[name].decode(blocks)
    return Tensor(name, values.shape, FORMATS[name], lambda a, b: blocks[a:b]), values


def random_matrix(name, columns):
    if FORMATS[name].is_quantised:
        return matrix(name, random_blocks(name, ROWS, columns))
    values = np.random.default_rng(1).standard_normal((ROWS, columns), np.float32)
    values[:, 0] *= 1e-6  # subnormal in f16
    return matrix(name, gguf.quantize(values, Type[name]))


def width_for(name):
    return 3 * FORMATS[name].block_columns if FORMATS[name].is_quantised else 101


def exact_in_int8(columns, instruction_set):
    """Inputs that lose nothing when scaled to int8 in groups, the extremes included."""
    rng = np.random.default_rng(2)
    codes = rng.integers(-127, 128, (ROWS, columns))
    codes[:, ::16] = codes[:, 2::16] = 127
    codes[0], codes[1], codes[2] = 127, -127, 0
    scales = np.exp2(rng.integers(-9, 3, (ROWS, columns // 32 + 1))).repeat(32, axis=1)
    second_half = np.arange(columns) & (
        16 if instruction_set.endswith(("vnni", "neon", "i8mm")) else 2
    )
    codes[3::2, second_half > 0] *= 8  # so that a group's two scales differ
    return (codes * scales[:, :columns]).astype(np.float32)


def multiply(inputs, weights, instruction_set, chunk=256, threads=2):
    model = Product(Tensor.holding("inputs", inputs), Linear(weights))
    return all_logits(native(model, instruction_set, threads), list(range(ROWS)), chunk)


def assert_is_product(actual, inputs, values):
    inputs, values = inputs.astype(np.float64), values.astype(np.float64)
    # A few roundings of terms as large as the largest weight, which covers zero points too.
    bound = 16 * np.finfo(np.float32).eps * np.abs(inputs).sum(1)[:, None] * np.abs(values).max(1)
    assert (np.abs(actual - inputs @ values.T) <= bound).all()


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("name", FORMATS)
class TestEveryFormat:
    def test_product_is_right(self, name, instruction_set):
        weights, values = random_matrix(name, width_for(name))
        inputs = exact_in_int8(weights.columns, instruction_set)
        assert_is_product(multiply(inputs, weights, instruction_set), inputs, values)

    def test_every_tile_shape_gives_the_same_bits(self, name, instruction_set):
        weights, _ = random_matrix(name, width_for(name))
        inputs = np.random.default_rng(3).standard_normal((ROWS, weights.columns), np.float32)
        whole = multiply(inputs, weights, instruction_set)
        for chunk in range(1, 18):
            pieces = multiply(inputs, weights, instruction_set, chunk, threads=1 + chunk % 3)
            assert pieces.tobytes() == whole.tobytes()

    def test_embedding_reads_exact_values(self, name, instruction_set):
        table, values = random_matrix(name, width_for(name))
        for first in range(0, table.columns, ROWS):
            picker = np.eye(ROWS, table.columns, first, np.float32)
            model = Product(table, Linear(Tensor.holding("picker", picker)))
            rows = all_logits(native(model, instruction_set), list(range(ROWS)))
            np.testing.assert_array_equal(rows, values @ picker.T)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("name", [name for name in FORMATS if FORMATS[name].is_quantised])
def test_extreme_codes_do_not_saturate(name, byte, instruction_set):
    data = random_blocks(name, ROWS, width_for(name))
    blocks = data.view(FORMATS[name].block)
    for field in blocks.dtype.names:
        if blocks.dtype[field].base == np.uint32 and field != "factors":
            blocks[field] = byte * 0x01010101
    weights, values = matrix(name, data)
    inputs = exact_in_int8(weights.columns, instruction_set)
    assert_is_product(multiply(inputs, weights, instruction_set), inputs, values)
