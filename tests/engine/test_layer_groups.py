"""Sliding layers give back the pages that their window has passed, which changes no bit."""

import pytest

from plancha import LLM, ModelError, SamplingParams
from plancha.config import Config
from plancha.graph.layer_groups import layer_groups
from plancha.graph.ops import record
from tests.support.architectures import write_architecture
from tests.support.backends import native
from tests.support.invariance import WatchedEngine, alone
from tests.support.loading import engine_on
from tests.support.logits import all_logits, answers, open_model
from tests.support.models import random_tokens
from tests.support.parts import LocalCluster

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Five sliding layers to each full one, with a window of 45."""
    return write_architecture(tmp_path_factory.mktemp("gemma"), "gemma3_text")


def test_groups_are_as_large_as_the_rarest_kind_of_layer(tmp_path):
    graph = record(open_model(write_architecture(tmp_path, "gemma3_text", num_hidden_layers=13)))
    full, *sliding = groups = layer_groups(graph)
    assert full == (None, [5, 11])
    assert [(each.window, len(each.layers)) for each in sliding] == [(45, 2)] * 5 + [(45, 1)]
    assert sorted(layer for each in groups for layer in each.layers) == list(range(13))


def test_eight_windows_take_two_fifths_of_the_bytes(tmp_path):
    shape = {"sliding_window": 256, "max_position_embeddings": 4096, "head_dim": 128}
    folder = write_architecture(tmp_path, "gemma3_text", **shape)
    model = open_model(folder)
    config = Config.of(max_num_batched_tokens=64)
    engine = engine_on(backend := native(model), config, model.vocab_size, 4096)
    prompt, pool, most = random_tokens(8 * 256 - 20), engine.cache.pool, 0
    [request] = engine.prepare(prompt, SamplingParams(max_tokens=20, **GREEDY))
    engine.add(request)
    rows = []
    while engine.has_work:
        rows += [backend.logits[0].tobytes() for _ in engine.step()]
        most = max(most, pool.pages - pool.available)
    every_key = 8 * 256 * 6 * 2 * 2 * 128 * 2  # in six layers of two heads, in 16 bits
    assert most * backend.page_bytes <= 0.4 * every_key

    turn = request.tokens + random_tokens(30, seed=1)
    kept = all_logits(native(model), turn)  # through tables that free nothing
    assert rows == [row.tobytes() for row in kept[len(prompt) - 1 : len(prompt) + 19]]
    [second] = engine.prepare(turn, SamplingParams(max_tokens=1))
    engine.add(second)
    engine.step()
    assert (second.cached, backend.logits[0].tobytes()) == (8 * 256 - 1, kept[-1].tobytes())


@pytest.mark.parametrize("caching", [True, False])
def test_same_bits_after_preemption(gemma, caching):
    model = open_model(gemma)
    jobs = [(random_tokens(100, i), SamplingParams(seed=i, max_tokens=200)) for i in range(5)]
    engine = WatchedEngine(model, pages=9, enable_prefix_caching=caching, max_num_batched_tokens=64)
    assert engine.answers(jobs) == [alone(model, job) for job in jobs]
    assert engine.scheduler.preemptions > 0


def test_same_bits_from_the_disk(gemma, tmp_path):
    params = SamplingParams(max_tokens=8, logprobs=3, **GREEDY)
    results = []
    for _ in range(2):
        with LLM(gemma, backend="cpu", kv_disk_dir=tmp_path) as llm:
            results += llm.generate(random_tokens(400), params)
    assert [each.num_cached_tokens >= 384 for each in results] == [False, True]
    assert results[0].outputs[0].logprobs == results[1].outputs[0].logprobs


def test_same_bits_from_a_peer(gemma):
    job = random_tokens(400), SamplingParams(max_tokens=8, logprobs=3, **GREEDY)
    options = {"backend": "cpu", "kv_peer_key": "sixteen letters!"}
    with LLM(gemma, kv_peer_address="127.0.0.1:0", **options) as giver:
        [expected] = giver.generate(*job)
        address = str(giver._generator.engine.cache.tiers.address)
        with LLM(gemma, kv_peers=[address], **options) as taker:
            [result] = taker.generate(*job)
    assert (result.num_cached_tokens, result.outputs) == (399, expected.outputs)


def test_same_bits_in_a_pipeline(gemma):
    model = open_model(gemma)
    cluster = LocalCluster(model, 9, pipeline_parallel_size=3, max_num_batched_tokens=64)
    engine = engine_on(cluster, cluster.config, model.vocab_size, 640)
    jobs = [(random_tokens(200, i), SamplingParams(seed=i, max_tokens=60)) for i in range(4)]
    assert answers(engine, jobs) == [alone(model, job) for job in jobs]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_context_needs_only_a_window_in_the_sliding_groups(gemma, backend):
    page_bytes = {"cpu": native(open_model(gemma)).page_bytes, "torch": 32 * 2 * 2 * 32 * 4}[
        backend
    ]
    pages = 1024 // 32 + 5 * 5  # 45 tokens of window and 64 of a step can touch five pages
    options = {"backend": backend, "device": "cpu", "max_num_batched_tokens": 64, "threads": 1}
    options |= {"max_model_len": 1024} | ({"dtype": "float32"} if backend == "torch" else {})
    job = random_tokens(1000), SamplingParams(max_tokens=24, logprobs=1, **GREEDY)
    results = []
    for count in (pages, 6 * 32):
        with LLM(gemma, kv_cache_memory_bytes=count * page_bytes, **options) as llm:
            results.append(llm.generate(*job)[0].outputs[0].logprobs)
    assert len(results[0]) == 24 and results[0] == results[1]
    with pytest.raises(ModelError, match="a context of 1024 tokens needs"):
        LLM(gemma, kv_cache_memory_bytes=(pages - 1) * page_bytes, **options)


def test_a_draft_model_may_slide_too(gemma):
    job = random_tokens(150), SamplingParams(max_tokens=100, seed=0, logprobs=1, ignore_eos=True)
    drafting = {"model": str(gemma), "num_speculative_tokens": 4}
    results = []
    for options in ({}, {"speculative_config": drafting}):
        with LLM(gemma, backend="cpu", **options) as llm:
            results.append(llm.generate(*job)[0].outputs[0].logprobs)
    assert results[0] == results[1]
