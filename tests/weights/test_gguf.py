import gguf
import numpy as np
import pytest

from plancha import LLM, ModelError, SamplingParams
from plancha.weights.checkpoint import open_checkpoint
from plancha.weights.tensor import Tensor
from tests.models.test_llama import LLAMA3
from tests.support.backends import native
from tests.support.gguf_files import Type, random_blocks, write_gguf
from tests.support.logits import all_logits, open_model, reference
from tests.support.models import mean_kl, random_tokens, write_model

CONVERSATION = [{"role": "user", "content": "héllo"}]


def test_a_lone_file_answers_with_the_same_bits_as_its_folder(tmp_path):
    folder = write_model(tmp_path / "model", attention_bias=True)
    path = write_gguf(folder, tmp_path / "model.GGUF")
    params = SamplingParams(seed=1, logprobs=3)
    assert LLM(path).chat(CONVERSATION, params) == LLM(folder).chat(CONVERSATION, params)
    assert LLM(tmp_path).generate("hi", params) == LLM(folder).generate("hi", params)


@pytest.mark.parametrize(
    ("matrices", "vocabulary"),
    [("F16", "F16"), ("BF16", "BF16"), ("Q8_0", "Q8_0"), ("Q4_0", "Q6_K"), ("MXFP4", "Q5_0")],
)
def test_each_type_runs_close_to_the_reference(tmp_path, matrices, vocabulary):
    folder = write_model(tmp_path / "model", hidden_size=256, num_attention_heads=8)
    model = open_model(write_gguf(folder, tmp_path / "model.gguf", matrices, vocabulary))
    assert model.head.weight.format.name == vocabulary
    tokens = random_tokens(100)
    assert mean_kl(all_logits(reference(model), tokens), all_logits(native(model), tokens)) <= 0.002


def test_rope_divisors_stand_for_llama3_scaling(tmp_path):
    folder = write_model(tmp_path / "model", rope_parameters=LLAMA3 | {"rope_theta": 1e4})
    expected = open_model(folder).rope.frequencies
    divisors = (1e4 ** -(np.arange(8) / 8) / expected).astype(np.float32)
    path = write_gguf(
        folder, tmp_path / "m.gguf", edit=lambda w: w.add_tensor("rope_freqs.weight", divisors)
    )
    np.testing.assert_allclose(open_model(path).rope.frequencies, expected, rtol=1e-6)


def test_the_end_of_turn_token_stops(tiny_model, tmp_path):
    path = write_gguf(
        tiny_model, tmp_path / "m.gguf", edit=lambda writer: writer.add_eot_token_id(7)
    )
    assert LLM(path).generate("hi", SamplingParams(logit_bias={7: 100}))[0].outputs[
        0
    ].token_ids == [7]


def test_a_split_file_opens_by_any_part_and_names_a_missing_one(tiny_model, tmp_path):
    write_gguf(tiny_model, tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    expected = LLM(tiny_model).generate("hi", SamplingParams(seed=1, logprobs=1))
    for model in (first, second, tmp_path):
        assert LLM(model).generate("hi", SamplingParams(seed=1, logprobs=1)) == expected
    third.unlink()
    with pytest.raises(ModelError, match=r"m-00003-of-00003\.gguf is missing"):
        LLM(first)
    with pytest.raises(ModelError, match="one of 3 parts"):
        LLM(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("name", ["IQ1_S", "TQ2_0"])
def test_other_types_load_through_q8_with_a_notice(tiny_model, tmp_path, name, caplog):
    data = random_blocks(name, 3, 256)
    path = write_gguf(
        tiny_model,
        tmp_path / "m.gguf",
        edit=lambda w: w.add_tensor("x", data, raw_dtype=Type[name]),
    )
    tensor = open_checkpoint(str(path)).tensors()["x"]
    assert f"no kernels for {name}" in caplog.text and tensor.format.name == "Q8_0"
    np.testing.assert_allclose(tensor.values(), gguf.dequantize(data, Type[name]), atol=0.3 / 250)


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_small_types_keep_their_values_and_about_their_size(tiny_model, tmp_path, name):
    data = random_blocks(name, 9, 512)
    path = write_gguf(
        tiny_model,
        tmp_path / "m.gguf",
        edit=lambda w: w.add_tensor("x", data, raw_dtype=Type[name]),
    )
    tensor = open_checkpoint(str(path)).tensors()["x"]
    np.testing.assert_array_equal(tensor.values(), gguf.dequantize(data, Type[name]))
    assert tensor.nbytes <= 1.15 * data.nbytes


def test_a_quantised_file_is_not_quantised_again(tiny_model, tmp_path):
    with pytest.raises(ModelError, match="already quantised"):
        LLM(write_gguf(tiny_model, tmp_path / "m.gguf", "Q8_0"), quantization="q4")


def test_rows_can_be_taken_in_any_order():
    values, order = np.arange(12, dtype=np.float32).reshape(6, 2), np.array([4, 1, 5, 0])
    np.testing.assert_array_equal(
        Tensor.holding("w", values).take(order).read(1, 3), values[[1, 5]]
    )
