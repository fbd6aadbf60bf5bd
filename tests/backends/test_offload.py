"""Experts and per-layer embeddings in a mapped file."""

import pytest

from plancha import LLM, ModelError, SamplingParams, machine
from plancha.backends.sizing import OVERHEAD_BYTES
from tests.support.architectures import write_architecture
from tests.support.models import random_tokens

SEEDED = SamplingParams(seed=1, max_tokens=9, logprobs=2)


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma4_shared"])
def test_mapped_weights_give_the_same_bits_and_leave_no_file(tmp_path, name):
    folder, prompt = write_architecture(tmp_path / "model", name), random_tokens(50)
    [expected] = LLM(folder).generate(prompt, SEEDED)
    with LLM(folder, offload_dir=tmp_path / "mapped") as llm:
        assert llm.generate(prompt, SEEDED)[0].outputs == expected.outputs
    assert not list((tmp_path / "mapped").iterdir())


def test_experts_that_are_larger_than_the_memory_run_only_when_asked(tmp_path, monkeypatch):
    folder = write_architecture(tmp_path / "m", "qwen3_moe", moe_intermediate_size=2048)
    room = OVERHEAD_BYTES + (folder / "model.safetensors").stat().st_size // 2
    monkeypatch.setattr(machine, "available_memory", lambda: room)
    options = {"max_num_batched_tokens": 16, "max_model_len": 64}
    with pytest.raises(ModelError, match="offload_dir"):
        LLM(folder, **options)
    [result] = LLM(folder, offload_dir=tmp_path, **options).generate([5], SEEDED)
    assert len(result.outputs[0].token_ids) == 9


def test_a_dense_model_is_refused(tmp_path):
    folder = write_architecture(tmp_path, "qwen3", tie_word_embeddings=True)
    with pytest.raises(ModelError, match="needs a model with experts"):
        LLM(folder, offload_dir=tmp_path)
