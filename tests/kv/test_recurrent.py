"""Recurrent state: what is reused, and that nothing changes a bit."""

import httpx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from plancha import LLM, LoRARequest, ModelError, SamplingParams
from plancha.engine.speculation.source import Source
from plancha.engine.speculation.speculator import Speculator
from tests.engine.test_invariance import params, prompts
from tests.engine.test_speculation import FREE, Oracle, full_texts, with_speculator
from tests.support import engine_checks
from tests.support.adapters import write_adapter
from tests.support.architectures import write_architecture
from tests.support.invariance import WatchedEngine, alone
from tests.support.loading import load_generator
from tests.support.logits import open_model
from tests.support.models import load_transformers, random_tokens
from tests.support.parity import assert_matches_transformers
from tests.support.servers import serving

KEY = "sixteen letters!"
END_OF_TURN = 1
SEEDED = SamplingParams(seed=1, max_tokens=70, logprobs=2, ignore_eos=True)
TORCH = {"backend": "torch", "device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="module", params=["qwen3_5_moe", "lfm3", "granite_hybrid"])
def folder(request, tmp_path_factory):
    """The delta rule, convolutions beside sliding layers, and Mamba."""
    path = tmp_path_factory.mktemp(request.param)
    return write_architecture(path, request.param, max_position_embeddings=8192)


def ask(llm, prompt, params=SEEDED, **options):
    [result] = llm.generate(prompt, params, **options)
    return result.outputs[0], result.num_cached_tokens


def uncached(folder, prompt, params=SEEDED, **options):
    llm = LLM(folder, enable_prefix_caching=False, speculation=False, **options)
    return ask(llm, prompt, params)[0].logprobs


@settings(max_examples=12)
@given(
    jobs=st.lists(st.tuples(prompts, params), min_size=2, max_size=6),
    arrivals=st.lists(st.integers(0, 12), min_size=6, max_size=6),
    engine=st.fixed_dictionaries(
        {
            "threads": st.integers(1, 5),
            "pages": st.sampled_from([20, 40, 300]),
            "max_num_seqs": st.integers(2, 6),
            "max_num_batched_tokens": st.sampled_from([3, 17, 64, 300]),
        }
    ),
)
def test_same_bits_in_any_company(folder, jobs, arrivals, engine):
    model = open_model(folder, "q4")
    crowded = WatchedEngine(model, **engine)
    assert crowded.answers(jobs, arrivals) == [alone(model, job) for job in jobs]
    assert crowded.cache.pool.available == crowded.cache.pool.pages


@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_a_second_turn_computes_little_more_than_what_is_new(folder, drops_reasoning):
    llm, history, header = LLM(folder), random_tokens(4000), random_tokens(6, 1)
    reply, _ = ask(llm, history + header)
    kept = history if drops_reasoning else history + header + reply.token_ids
    second = kept + random_tokens(30, 2)
    answer, cached = ask(llm, second)
    assert len(kept) - cached <= 64
    assert answer.logprobs == uncached(folder, second)


def test_clients_that_come_together_read_a_shared_prompt_once(folder):
    engine = WatchedEngine(open_model(folder), pages=600, max_num_batched_tokens=100)
    engine.inputs.max_model_len, computed = 4096, 0
    for client in range(16):
        prompt = random_tokens(2048) + random_tokens(300, client + 1)
        engine.add(engine.prepare(prompt, SamplingParams(max_tokens=1))[0])
    while engine.has_work:
        engine.step()
        computed += engine.step_tokens
    assert computed == 2048 + 16 * 300


def test_a_system_message_is_reused_by_the_very_next_request(folder):
    llm, system = LLM(folder), [*random_tokens(700), END_OF_TURN]
    ask(llm, system + random_tokens(500, 1))
    assert ask(llm, system + random_tokens(500, 2))[1] >= 700 - 32


def test_a_place_where_prompts_part_is_saved_once_it_shows(folder):
    llm, shared = LLM(folder), random_tokens(680)
    *_, cached = (ask(llm, shared + random_tokens(500, seed))[1] for seed in (1, 2, 3))
    assert cached == 672
    assert llm._generator.engine.cache.recomputed > 0


def test_a_preempted_reply_goes_on_from_its_last_page(folder):
    engine = WatchedEngine(model := open_model(folder), pages=100)
    [request], computed, outputs = engine.prepare(*(job := (random_tokens(100), SEEDED))), 0, []
    engine.add(request)
    while engine.has_work:
        outputs += engine.step()
        computed += engine.step_tokens
        if request.generated == 65 and not request.preemptions:
            engine.scheduler.preempt(request)
    assert [each.sample for each in outputs] == [sample for sample, _ in alone(model, job)]
    assert computed == 169 + 164 % 32


@pytest.mark.parametrize("options", [{}, TORCH], ids=["cpu", "torch"])
@pytest.mark.parametrize("errors", [0, 0.3])
def test_wrong_guesses_leave_no_trace(folder, errors, options):
    prompts = [random_tokens(length, length) for length in (5, 60, 90)]
    plain = LLM(folder, speculation=False, enable_prefix_caching=False, **options)
    expected, llm = plain.generate(prompts, SEEDED), LLM(folder, **options)
    stats = with_speculator(llm, Oracle(full_texts(expected), errors))
    assert [each.outputs for each in llm.generate(prompts, SEEDED)] == [
        each.outputs for each in expected
    ]
    assert sum(stats.accepted_at) > 60
    # Its checkpoints were saved in the midst of guesses.
    longer = [*full_texts(expected)[-1], 5]
    answer, cached = ask(llm, longer)
    assert cached == 128 and answer.logprobs == ask(plain, longer)[0].logprobs


def test_a_recurrent_model_drafts_for_itself_without_a_fault(folder):
    llm = LLM(folder, speculative_config={"model": str(folder), "num_speculative_tokens": 4})
    engine = llm._generator.engine
    engine.speculator = Speculator(Source(engine.speculator.sources[-1].drafter, 4))
    engine.speculator.costs = FREE
    assert ask(llm, random_tokens(90))[0].logprobs == uncached(folder, random_tokens(90))
    stats = engine.speculator.stats
    assert sum(stats.accepted_at) == stats.drafted and stats.accepted_at[3] > 3


def test_choices_share_their_prompt(folder):
    llm, prompt = LLM(folder), random_tokens(200)
    [result] = llm.generate(prompt, SamplingParams(n=3, seed=1, max_tokens=9, logprobs=2))
    for seed, choice in enumerate(result.outputs, 1):
        own = SamplingParams(seed=seed, max_tokens=9, logprobs=2)
        assert choice.logprobs == uncached(folder, prompt, own)
    assert llm._generator.engine.cache.recomputed == 2 * (199 - 192)


@pytest.mark.parametrize(
    "name", ["qwen3_5_moe", "qwen3_next", "lfm2", "nemotron_h", "gemma4_shared"]
)
def test_an_adapter_matches_peft_and_shares_no_state(tmp_path, name):
    folder = write_architecture(tmp_path / "model", name)
    layers = r".*\.(q_proj|in_proj\w*|per_layer_input_gate|(linear_attn|conv)\.out_proj)"
    theirs = write_adapter(folder, tmp_path / "adapter", target_modules=layers)
    llm, prompts = LLM(folder), [random_tokens(100)]
    llm.generate(prompts)
    adapter = LoRARequest("a", 1, str(tmp_path / "adapter"))
    assert_matches_transformers(llm, theirs, prompts, lora_request=adapter)


def test_the_disk_keeps_checkpoints_across_a_restart(folder, tmp_path):
    prompt = random_tokens(330)
    with LLM(folder, kv_disk_dir=tmp_path) as llm:
        reply, _ = ask(llm, prompt)
    for second, least in ((prompt, 288), ([*prompt, *reply.token_ids, 7], 384)):
        with LLM(folder, kv_disk_dir=tmp_path) as llm:
            answer, cached = ask(llm, second)
        assert cached >= least and answer.logprobs == uncached(folder, second)


def test_a_peer_lends_its_checkpoints(folder):
    prompt = random_tokens(330)
    with LLM(folder, kv_peer_address="127.0.0.1:0", kv_peer_key=KEY) as holder:
        expected, _ = ask(holder, prompt)
        address = str(holder._generator.engine.cache.tiers.address)
        with LLM(folder, kv_peers=[address], kv_peer_key=KEY) as asker:
            answer, cached = ask(asker, prompt)
    assert cached >= 288 and answer.logprobs == expected.logprobs


def test_the_torch_back_end_keeps_its_bits_through_preemption_and_the_host_tier(folder):
    engine_checks.check_invariance(folder, device="cpu", dtype="float32")


def test_a_model_with_no_attention_runs(tmp_path):
    folder = write_architecture(tmp_path, "granite_hybrid", layer_types=["mamba"] * 3)
    for options in ({}, TORCH):
        assert_matches_transformers(
            LLM(folder, **options), load_transformers(folder), [random_tokens(70)]
        )


@pytest.mark.parametrize("policy", ["prefix-sliding", "h2o"])
def test_a_lossy_policy_is_refused(folder, policy):
    with pytest.raises(ModelError, match=f"{policy} cannot be used with recurrent layers"):
        LLM(folder, kv_policy=policy)


def test_beams_find_what_transformers_does(folder):
    prompt, options = random_tokens(61), {"num_beams": 3, "num_return_sequences": 3}
    theirs = load_transformers(folder).generate(
        torch.tensor([prompt]), max_new_tokens=6, eos_token_id=None, use_cache=False, **options
    )
    body = {"prompt": prompt, "n": 3, "max_tokens": 6, "ignore_eos": True, "temperature": 0}
    with serving(load_generator(folder)) as url:
        body |= {"use_beam_search": True, "return_token_ids": True}
        ours = httpx.post(f"{url}/v1/completions", json=body).json()["choices"]
    assert [each["token_ids"] for each in ours] == theirs[:, 61:].tolist()
