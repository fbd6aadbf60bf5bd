"""Drafters in the model's own pages. A wrong one changes no answer, so logits are compared."""

import pytest
import safetensors.torch

from plancha import LLM, LoRARequest, ModelError, SamplingParams, StructuredOutputsParams
from plancha.engine.speculation.costs import StepCosts
from tests.support.adapters import write_adapter
from tests.support.architectures import write_architecture
from tests.support.drafters import (
    WITH_MTP,
    assert_has_mtp,
    decoding_request,
    eager_generator,
    samples,
    stepwise_logits,
    write_with_mtp,
)
from tests.support.engine_checks import crowd
from tests.support.loading import load_generator
from tests.support.models import mean_kl, random_tokens
from tests.support.speculation import FixedCosts

SELF = {"speculative_config": {"method": "self"}}


@pytest.fixture(autouse=True)
def speculation_is_on(monkeypatch):
    monkeypatch.delenv("PLANCHA_NO_SPECULATION", raising=False)


@pytest.mark.parametrize("name", WITH_MTP)
def test_an_mtp_head_is_used_unasked_and_has_transformers_logits(tmp_path, name):
    assert_has_mtp(tmp_path, *write_with_mtp(tmp_path, name), max_num_batched_tokens=19)


def test_an_mtp_head_s_pages_come_back_from_the_disk(tmp_path):
    write_with_mtp(folder := tmp_path / "model", "glm4_moe_lite")

    def run():
        with LLM(folder, kv_disk_dir=tmp_path / "pages") as llm:
            engine = llm._generator.engine
            engine.speculator.costs = FixedCosts()
            logits = stepwise_logits(engine, decoding_request(engine), [5])
            return logits.tobytes(), engine.cache.restored > 0

    (first, _), second = run(), run()
    assert second == (first, True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", SELF),
        (
            "llama",
            SELF | {"kv_cache_dtype": "int4", "kv_policy": "prefix-sliding", "kv_budget": 40},
        ),
        ("gpt_oss", SELF),
        ("gemma4_shared", SELF),
        ("qwen4_moe", SELF),
        ("qwen3_5", {"kv_cache_dtype": "int8", "quantization": "q8"}),
        ("deepseek_v3", {"speculative_config": {"method": "deepseek_mtp"}}),
    ],
)
def test_no_bit_of_any_answer_changes(tmp_path, caplog, name, options):
    (write_architecture if "self" in str(options) else write_with_mtp)(tmp_path, name)
    plain = options | {"speculative_config": None, "speculation": False}
    engine, jobs = eager_generator(tmp_path, **options).engine, crowd()
    expected = samples(load_generator(tmp_path, **plain).engine, jobs)
    assert samples(engine, jobs) == expected
    assert engine.speculator.stats.drafted > 200 and engine.cache.pool.usage == 0
    assert "The drafter failed" not in caplog.text
    if "self" in str(options):
        assert engine.speculator.stats.accepted_at[0] > 0.4 * engine.speculator.stats.drafts


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_model_s_own_copy_follows_it_closely_and_reads_no_prompt(tmp_path, name):
    engine = eager_generator(write_architecture(tmp_path, name), **SELF).engine
    backend, rows = engine.speculator.sources[-1].drafter._backend, []
    run = backend.run
    backend.run = lambda batch: rows.append(len(batch.chunks[0].tokens)) or run(batch)
    request = decoding_request(engine)
    ours = stepwise_logits(engine, request, [])
    engine.speculator = None
    engine.step()
    true = engine.backend.logits[:1].copy()
    engine.step()
    assert 0 < 4 * mean_kl(true, ours) < mean_kl(engine.backend.logits[:1], ours)
    assert max(rows) <= 8


def test_a_copy_drafts_with_the_request_s_adapter(tiny_model, tmp_path):
    write_adapter(tiny_model, tmp_path)
    llm = LLM(tiny_model, **SELF)
    speculator = llm._generator.engine.speculator
    speculator.costs, speculator.sources[-1].drafter.costs = FixedCosts(), StepCosts(0, 0, 0)
    job = [[5, 6]], SamplingParams(seed=1, max_tokens=100, ignore_eos=True)
    adapter = {"lora_request": LoRARequest("a", 1, str(tmp_path))}
    assert (
        llm.generate(*job, **adapter)[0].outputs
        == LLM(tiny_model).generate(*job, **adapter)[0].outputs
    )
    assert sum(speculator.stats.accepted_at) > 60


def test_a_model_is_not_run_while_lookup_promises_more(tiny_model):
    engine = eager_generator(tiny_model, **SELF).engine
    drafter, asked = engine.speculator.sources[-1].drafter, []
    propose = drafter.propose
    drafter.propose = lambda offers: asked.extend(offers) or propose(offers)
    samples(engine, [([5, 6], SamplingParams(max_tokens=300, allowed_token_ids=[7]))])
    assert len(asked) < 5 and sum(engine.speculator.stats.accepted_at) > 250


def test_what_a_grammar_forces_is_drafted(tiny_model):
    form = StructuredOutputsParams(regex=r"[ab]: the quick brown fox, [cd]: jumps over my lazy dog")
    params = SamplingParams(seed=1, max_tokens=80, logprobs=1, structured_outputs=form)
    llm = LLM(tiny_model)
    speculator = llm._generator.engine.speculator
    speculator.costs = FixedCosts()
    expected = LLM(tiny_model, speculation=False).generate([5], params)[0].outputs
    assert llm.generate([5], params)[0].outputs == expected
    assert sum(speculator.stats.accepted_at) > 30


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (SELF | {"quantization": "q4"}, "8 bits or more"),
        (SELF | {"backend": "torch"}, "needs the cpu back end"),
        (SELF | {"kv_policy": "h2o"}, "take back a wrong guess"),
        ({"speculative_config": {"method": "mtp"}}, "has no MTP head"),
        ({"speculative_config": {"method": "eagle3"}}, "has no model"),
    ],
)
def test_what_cannot_draft_is_refused(tiny_model, options, complaint):
    with pytest.raises(ModelError, match=complaint):
        LLM(tiny_model, **options)


def test_a_damaged_head_stops_only_a_server_that_asked_for_it(tmp_path, caplog):
    write_with_mtp(tmp_path, "qwen3_5")
    tensors = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    del tensors["mtp.fc.weight"]
    safetensors.torch.save_file({name: x.clone() for name, x in tensors.items()}, path)
    assert LLM(tmp_path).generate(random_tokens(5)) and "The MTP head is not used" in caplog.text
    with pytest.raises(ModelError, match=r"has no tensor mtp\.fc"):
        LLM(tmp_path, speculative_config={"method": "mtp"})
