import json

import numpy as np
import pytest

from plancha import LLM, RequestError, SamplingParams
from plancha.kv.manager import pages_needed
from tests.support.architectures import ARCHITECTURES, write_architecture
from tests.support.backends import INSTRUCTION_SETS, native
from tests.support.invariance import WatchedEngine, alone
from tests.support.logits import all_logits, open_model, reference
from tests.support.models import edited_copy, load_transformers, random_tokens
from tests.support.parity import assert_matches_transformers

# The longest is far past every window, and into a second attention segment.
PROMPTS = [random_tokens(length, length) for length in (1, 40, 330)]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def folder(request, tmp_path_factory):
    return write_architecture(tmp_path_factory.mktemp(request.param), request.param)


def test_matches_transformers(folder):
    assert_matches_transformers(LLM(folder), load_transformers(folder), PROMPTS)


def test_every_instruction_set_matches_the_reference(folder):
    model = open_model(folder)
    expected = all_logits(reference(model), PROMPTS[-1])
    for instruction_set in INSTRUCTION_SETS:
        actual = all_logits(native(model, instruction_set), PROMPTS[-1])
        # A key may round to another half, and a router's near tie may then go the other way.
        assert np.quantile(np.abs(actual - expected).max(axis=1), 0.98) < 5e-3


@pytest.mark.parametrize("quantization", [None, "q4"])
def test_same_bits_in_company_from_the_cache_and_after_preemption(folder, quantization):
    model = open_model(folder, quantization)
    jobs = [
        (random_tokens(shared) + random_tokens(5, seed), SamplingParams(seed=seed, max_tokens=110))
        for seed, shared in enumerate([300, 290, 70, 256, 3, 300])
    ]
    windows = reference(model).windows
    pages = -(-pages_needed(windows, 640, 37, 32) // len(windows))  # for just one whole context
    engine = WatchedEngine(model, threads=3, pages=pages, max_num_batched_tokens=37)
    assert engine.answers(jobs, range(len(jobs))) == [alone(model, job) for job in jobs]
    assert engine.scheduler.preemptions > 0


def test_a_history_longer_than_the_window_is_reused(tmp_path):
    llm = LLM(write_architecture(tmp_path, "mistral"))
    llm.generate(PROMPTS[-1])
    assert llm.generate([*PROMPTS[-1], 2, 2])[0].num_cached_tokens >= len(PROMPTS[-1])


def test_the_context_length_chooses_longropes_factors(tmp_path):
    folder = write_architecture(tmp_path, "phi4_mini", original_max_position_embeddings=128)
    with pytest.raises(RequestError, match="context length is 128"):
        LLM(folder).generate(PROMPTS[-1])
    assert_matches_transformers(
        LLM(folder, max_model_len=1024), load_transformers(folder), PROMPTS[-1:]
    )


def test_gemmas_first_config_layout(tmp_path):
    folder = write_architecture(tmp_path / "new", "gemma3_text")
    old = edited_copy(folder, tmp_path / "old", rope_scaling={"rope_type": "linear", "factor": 8.0})
    config = json.loads((old / "config.json").read_text())
    left_out = (
        "layer_types",
        "rope_parameters",
        "rms_norm_eps",
        "hidden_activation",
        "tie_word_embeddings",
    )
    (old / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in left_out})
    )
    assert_matches_transformers(LLM(old), load_transformers(folder), PROMPTS)
