import gguf
import numpy as np
import pytest
import torch

from plancha import ModelError
from plancha.weights.formats import FORMATS, GGUF_FORMATS
from plancha.weights.quantize import quantize
from plancha.weights.tensor import Tensor
from tests.support.gguf_files import Type, random_blocks
from tests.support.logits import open_model


@pytest.mark.parametrize("name", [name for name in GGUF_FORMATS if FORMATS[name].is_quantised])
def test_blocks_decode_as_the_gguf_package_does(name):
    data = random_blocks(name, 9, 512)
    ours = FORMATS[name].decode(data.view(FORMATS[name].block))
    np.testing.assert_array_equal(ours, gguf.dequantize(data, Type[name]))


@pytest.mark.parametrize(("method", "name"), [("q8", "Q8_0"), ("q4", "Q4_0"), ("mxfp4", "MXFP4")])
def test_quantising_loses_no_more_than_the_gguf_package(method, name):
    values = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    values[0], values[1] = 0, 1e-12
    ours = quantize(Tensor.holding("w", values), method, is_vocabulary=False)
    theirs = gguf.dequantize(gguf.quantize(values, Type[name]), Type[name])
    assert ours.format.name == name
    assert np.square(ours.values() - values).sum() <= np.square(theirs - values).sum()


def test_fp8_rounds_as_pytorch_does():
    values = (
        np.random.default_rng(0).standard_normal((64, 128)).astype(np.float16).astype(np.float32)
    )
    values[:, 0] = 448 / 64
    values[1, 1:] /= 4096  # subnormal
    ours = quantize(Tensor.holding("w", values), "fp8", is_vocabulary=False).values()
    theirs = (torch.tensor(values) * 64).to(torch.float8_e4m3fn).float().numpy() / 64
    np.testing.assert_array_equal(np.delete(ours, 1, 0), np.delete(theirs, 1, 0))
    np.testing.assert_allclose(ours[1], values[1], atol=2**-10 / 64 * 1.01, rtol=2**-4)


def test_q4_keeps_the_vocabulary_at_eight_bits(tiny_model):
    model = open_model(tiny_model, "q4")
    assert model.embedding.format.name == model.head.weight.format.name == "Q8_0"


@pytest.mark.parametrize("value", [np.nan, 1e9])
def test_weights_that_a_format_cannot_hold_are_refused(value):
    tensor = Tensor.holding("w", np.full((1, 32), value, np.float32))
    with pytest.raises(ModelError, match="too large for Q4_0, or NaNs"):
        quantize(tensor, "q4", is_vocabulary=False).values()
