"""A request's logits are the same bits whatever else the engine is doing."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plancha import LLM, SamplingParams
from plancha.backends.kv_layout import KV_FORMATS, KvLayout
from plancha.kv.sequence import Client
from tests.support.architectures import write_architecture
from tests.support.backends import INSTRUCTION_SETS, native
from tests.support.invariance import WatchedEngine, alone
from tests.support.logits import all_logits, open_model
from tests.support.models import random_tokens

# Prompts share a stem for a length near the edge of a page or of an attention segment.
prompts = st.builds(
    lambda stem, shared, tail, seed: random_tokens(shared, stem) + random_tokens(tail, seed),
    st.integers(0, 1),
    st.sampled_from([1, 31, 32, 33, 100, 255, 256, 257, 511, 540]),
    st.integers(0, 40),
    st.integers(2, 5),
)
params = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0, 1]),
    top_p=st.sampled_from([1, 0.8]),
    repetition_penalty=st.sampled_from([1, 1.2]),
    seed=st.integers(0, 3),
    max_tokens=st.integers(1, 40),
    logprobs=st.just(2),
)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("quantization", [None, "q8", "q4"])
@settings(max_examples=15)
@given(
    jobs=st.lists(st.tuples(prompts, params), min_size=2, max_size=7),
    arrivals=st.lists(st.integers(0, 12), min_size=7, max_size=7),
    engine=st.fixed_dictionaries(
        {
            "threads": st.integers(1, 5),
            "pages": st.sampled_from([20, 24, 200]),
            "max_num_seqs": st.integers(2, 7),
            "max_num_batched_tokens": st.sampled_from([3, 17, 64, 300]),
            "enable_prefix_caching": st.booleans(),
        }
    ),
)
def test_same_bits_in_any_company(
    tiny_model, instruction_set, quantization, jobs, arrivals, engine
):
    model = open_model(tiny_model, quantization)
    together = WatchedEngine(model, instruction_set, **engine).answers(jobs, arrivals)
    assert together == [alone(model, job, instruction_set) for job in jobs]


@pytest.mark.parametrize("caching", [True, False])
def test_same_bits_after_preemption(tiny_model, caching):
    model = open_model(tiny_model, "q4")
    jobs = [(random_tokens(60, i), SamplingParams(seed=i, max_tokens=200)) for i in range(5)]
    engine = WatchedEngine(model, threads=2, pages=20, enable_prefix_caching=caching)
    assert engine.answers(jobs) == [alone(model, job) for job in jobs]
    assert engine.scheduler.preemptions > 0


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "lfm2"])
def test_same_bits_while_clients_take_each_other_s_pages(tmp_path, model_type):
    model = open_model(write_architecture(tmp_path, model_type))
    params = SamplingParams(seed=1, max_tokens=60)
    jobs = [(random_tokens(45, i % 2) + random_tokens(9 * i, i), params) for i in range(9)]
    clients = [Client(name, 1 + 2 * (name == "b")) for name in "aaaaabcbc"]
    engine = WatchedEngine(model, pages=16, max_num_seqs=4, max_num_batched_tokens=48)
    together = engine.answers(jobs, [0, 0, 0, 0, 0, 9, 14, 30, 31], clients)
    assert together == [alone(model, job) for job in jobs]
    assert engine.scheduler.preemptions and not engine.cache.pool.usage


def test_same_bits_when_many_attend_to_a_shared_prefix(tiny_model):
    model, greedy = open_model(tiny_model), SamplingParams(temperature=0)
    jobs = [(random_tokens(530) + random_tokens(i, i), greedy) for i in range(1, 20)]
    assert WatchedEngine(model, threads=2).answers(jobs) == [alone(model, job) for job in jobs]


def test_prompt_scores_are_the_bits_that_decoding_gave(tiny_model):
    llm, prompt = LLM(tiny_model, max_num_batched_tokens=50), random_tokens(250)
    [first] = llm.generate(
        prompt, SamplingParams(seed=1, max_tokens=40, logprobs=3, ignore_eos=True)
    )
    answer = first.outputs[0]
    [scored] = llm.generate(
        prompt + answer.token_ids, SamplingParams(max_tokens=0, prompt_logprobs=3)
    )
    assert scored.prompt_logprobs[250:] == answer.logprobs


@pytest.mark.parametrize("kv_format", ["auto", "int4"])
def test_same_bits_when_threads_outnumber_a_steps_heads(tmp_path, kv_format):
    folder = write_architecture(tmp_path, "gemma3_text", head_dim=64, num_hidden_layers=2)
    model, layout = open_model(folder), KvLayout(KV_FORMATS[kv_format])
    alone, shared = (
        all_logits(
            native(model, threads=threads, layout=layout), random_tokens(262), [256, 1, 2, 3]
        )
        for threads in (1, 24)
    )
    assert alone.tobytes() == shared.tobytes()
