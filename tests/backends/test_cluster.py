"""A model in parts gives the bits of the whole."""

import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plancha import LLM, ModelError, SamplingParams
from plancha.backends.cluster import loader as cluster_loader
from plancha.backends.cluster.process_group import ProcessGroup
from plancha.backends.cpu.plan import CpuPlan
from plancha.backends.loading import LoadedBackend
from plancha.graph.ops import record
from tests.engine.test_invariance import params, prompts
from tests.support.architectures import ARCHITECTURES, write_architecture
from tests.support.backends import native
from tests.support.engine_checks import engine_of
from tests.support.invariance import WatchedEngine, alone
from tests.support.loading import engine_on
from tests.support.logits import all_logits, open_model
from tests.support.models import random_tokens, write_model
from tests.support.parts import LocalCluster
from tests.support.speculation import FixedCosts

TOKENS = random_tokens(100)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_splits(tmp_path, name):
    model = open_model(write_architecture(tmp_path, name))
    if name == "gemma4_shared" or record(model).is_recurrent:
        with pytest.raises(ModelError, match="cannot be split over workers"):
            LLM(tmp_path, pipeline_parallel_size=2)
        return
    ranks = 1 if "moe" in name or name in ("gpt_oss", "deepseek_v3", "olmo3") else 2
    cluster = LocalCluster(model, 8, pipeline_parallel_size=2, tensor_parallel_size=ranks)
    assert all_logits(cluster, TOKENS, 37).tobytes() == all_logits(native(model), TOKENS).tobytes()


@pytest.mark.parametrize("quantization", [None, "q4", "fp8"])
def test_heads_need_not_divide_evenly(tmp_path, quantization):
    shape = {"num_attention_heads": 10, "num_key_value_heads": 5, "hidden_size": 160}
    model = open_model(write_model(tmp_path, **shape), quantization)
    cluster = LocalCluster(model, 8, tensor_parallel_size=3)
    assert all_logits(cluster, TOKENS).tobytes() == all_logits(native(model), TOKENS).tobytes()


@pytest.mark.parametrize("split", ["pipeline_parallel_size", "tensor_parallel_size"])
def test_each_part_holds_half_of_the_layers(tmp_path, split):
    shape = {"num_attention_heads": 8, "hidden_size": 128, "intermediate_size": 256}
    model = open_model(write_model(tmp_path, num_hidden_layers=4, head_dim=32, **shape))
    whole, cluster = CpuPlan(record(model)), LocalCluster(model, 8, **{split: 2})

    def layer_bytes(plan):
        return sum(each.nbytes for each in plan.matrices if each.rows != model.vocab_size)

    for part in (part for stage in cluster.stages for part in stage):
        assert layer_bytes(part.plan) == layer_bytes(whole) / 2
        assert part.plan.page_bytes < 0.6 * whole.page_bytes


KV_CHOICES = [
    {},
    {"kv_cache_dtype": "int4-mean", "kv_policy": "prefix-sliding", "kv_budget": 9},
    {"kv_policy": "h2o", "kv_budget": 24},
]


@pytest.mark.parametrize("kv", KV_CHOICES)
@settings(max_examples=6)
@given(
    jobs=st.lists(st.tuples(prompts, params), min_size=2, max_size=6),
    arrivals=st.lists(st.integers(0, 12), min_size=6, max_size=6),
    pages=st.sampled_from([20, 200]),
    shape=st.fixed_dictionaries(
        {
            "pipeline_parallel_size": st.integers(2, 4),
            "tensor_parallel_size": st.integers(1, 2),
            "max_num_batched_tokens": st.sampled_from([300, 64, 17]),
        }
    ),
)
def test_batches_in_flight_change_no_bit(
    deep_model, deep_calibration, kv, jobs, arrivals, pages, shape
):
    model = open_model(deep_model)
    kv = kv | ({"kv_calibration": deep_calibration} if "kv_cache_dtype" in kv else {})
    engine = pipelined(model, pages, **shape, **kv)
    assert WatchedEngine.answers(engine, jobs, arrivals) == [alone(model, j, **kv) for j in jobs]
    assert engine.cache.pool.available == pages


def pipelined(model, pages, **options):
    cluster = LocalCluster(model, pages, **options)
    return engine_on(cluster, cluster.config, model.vocab_size, 640)


def test_a_sequence_in_flight_may_be_preempted(deep_model):
    model = open_model(deep_model)
    jobs = [(random_tokens(60, i), SamplingParams(seed=i, max_tokens=200)) for i in range(5)]
    engine = pipelined(model, 11, pipeline_parallel_size=3)
    assert WatchedEngine.answers(engine, jobs) == [alone(model, job) for job in jobs]
    assert engine.scheduler.preemptions > 0
    assert engine.backend.most_in_flight == 3


def test_one_long_prompt_fills_the_stages_and_may_be_aborted(deep_model):
    engine = pipelined(
        open_model(deep_model), 20, pipeline_parallel_size=2, max_num_batched_tokens=64
    )
    [request] = engine.prepare(random_tokens(100), SamplingParams())
    engine.add(request)
    assert (engine.step(), engine.backend.most_in_flight) == ([], 2)
    engine.abort(request)
    assert (engine.step(), engine.has_work, engine.cache.pool.available) == ([], False, 20)


@pytest.mark.parametrize(
    ("split", "method"),
    [
        ({"pipeline_parallel_size": 3}, "ngram"),
        ({"pipeline_parallel_size": 2, "tensor_parallel_size": 2}, "draft_model"),
        ({"tensor_parallel_size": 2}, "draft_model"),
    ],
)
def test_a_split_model_speculates_and_changes_no_bit(deep_model, monkeypatch, split, method):
    def load_here(model, workload, neighbours):
        return LoadedBackend(LocalCluster(model.network, 64, **split), 640, 256, 1 << 22, 0)

    monkeypatch.setattr(cluster_loader, "load", load_here)
    monkeypatch.setattr("plancha.engine.speculation.speculator.GuessCosts", FixedCosts)
    # With few tokens to choose from, lookups find matches. A rounded draft model is often right.
    jobs = [random_tokens(20 + 50 * at, at) for at in range(5)]
    few = {"allowed_token_ids": [5, 6]} if method == "ngram" else {}
    asked = SamplingParams(seed=1, max_tokens=60, ignore_eos=True, logprobs=2, **few)
    draft = {"model": str(deep_model), "quantization": "q4"} if method == "draft_model" else {}
    with (
        LLM(deep_model) as whole,
        LLM(deep_model, speculative_config={"method": method} | draft, **split) as parts,
    ):
        expected, found = (
            [each.outputs for each in llm.generate(jobs, asked)] for llm in (whole, parts)
        )
        engine = engine_of(parts)
    assert found == expected
    assert 0 < sum(engine.speculator.stats.accepted_at) < engine.speculator.stats.drafted
    assert engine.backend.most_in_flight == engine.backend.depth


def test_a_stranger_cannot_join_a_stage():
    first, second = ProcessGroup("127.0.0.1", 0), ProcessGroup("127.0.0.1", 1)
    addresses = [first.address, second.address]
    with socket.create_connection(first.address) as stranger:
        stranger.sendall(bytes(32) + b"\1")
        for group in (second, first):
            group.join(addresses, b"k" * 32)
        assert stranger.recv(1) == b""


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"pipeline_parallel_size": 3}, "there are 2 layers"),
        ({"tensor_parallel_size": 3}, "there are 2 KV heads"),
        (
            {"tensor_parallel_size": 2, "kv_disk_dir": "x"},
            "kv_disk_dir cannot be used with a model that is split",
        ),
        ({"ray_address": "auto"}, "above 1"),
    ],
)
def test_what_cannot_be_split_is_refused_before_ray_starts(tiny_model, options, complaint):
    with pytest.raises(ModelError, match=complaint):
        LLM(tiny_model, **options)


def test_experts_are_not_split_by_tensor(tmp_path):
    with pytest.raises(ModelError, match="use pipeline_parallel_size"):
        LLM(write_architecture(tmp_path, "qwen3_moe"), tensor_parallel_size=2)
