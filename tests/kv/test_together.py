"""The formats, policies, disk and orderings keep a request's bits, or refuse each other."""

import tempfile
from concurrent.futures import wait
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plancha import LLM, ModelError, SamplingParams
from plancha.backends.cpu.schedule import Schedule
from plancha.backends.kv_layout import KV_POLICIES
from plancha.tuning.kv_compare import METHODS, method_options
from tests.engine.test_invariance import params, prompts
from tests.support.calibration import write_calibration
from tests.support.invariance import WatchedEngine, alone
from tests.support.logits import open_model
from tests.support.models import random_tokens, write_model

PAIRS = ["int4+prefix-sliding", "int4-kmeans+h2o", "int4-mean+infinigen"]


def options_for(method, calibration, folder):
    files = {"kv_calibration": calibration, "kv_disk_dir": Path(folder)}
    return {key: files.get(key, value) for key, value in method_options(method, 24, 9).items()}


@pytest.mark.parametrize("method", METHODS + PAIRS)
@settings(max_examples=8)
@given(
    jobs=st.lists(st.tuples(prompts, params), min_size=2, max_size=6),
    arrivals=st.lists(st.integers(0, 12), min_size=6, max_size=6),
    engine=st.fixed_dictionaries(
        {
            "threads": st.integers(1, 3),
            "pages": st.sampled_from([20, 24, 200]),
            "max_num_seqs": st.integers(2, 6),
            "max_num_batched_tokens": st.sampled_from([300, 64, 17]),
        }
    ),
    has_disk=st.booleans(),
)
def test_same_bits_in_any_company(
    deep_model, deep_calibration, method, jobs, arrivals, engine, has_disk
):
    model = open_model(deep_model)
    with tempfile.TemporaryDirectory() as folder:
        options = options_for(method, deep_calibration, folder)
        disk = {"kv_disk_dir": Path(folder)} if has_disk and "h2o" not in method else {}
        expected = [alone(model, job, **options) for job in jobs]
        for _ in range(2 if disk else 1):
            crowded = WatchedEngine(model, **options | disk | engine)
            assert crowded.answers(jobs, arrivals) == expected
            assert crowded.cache.pool.available == engine["pages"]
            if crowded.cache.tiers:
                crowded.cache.tiers.disk.flush()


@pytest.fixture(scope="module")
def long_heads(tmp_path_factory):
    """A model with few heads, of two and a half panels each, and its calibration."""
    heads = {"head_dim": 80, "num_attention_heads": 2, "num_key_value_heads": 2}
    folder = write_model(tmp_path_factory.mktemp("long"), num_hidden_layers=4, **heads)
    path = write_calibration(folder, tmp_path_factory.mktemp("calibration") / "file")
    return open_model(folder), path


@pytest.mark.parametrize("method", METHODS)
def test_same_bits_with_each_head_cut_up(long_heads, tmp_path, method):
    model, calibration = long_heads
    options = options_for(method, calibration, tmp_path)
    # It goes from one segment of keys to two.
    job = random_tokens(252), SamplingParams(seed=0, max_tokens=8)
    engine = WatchedEngine(model, threads=7, **options)
    engine.backend.use(Schedule(barrier_columns=0))
    assert engine.answers([job]) == [alone(model, job, **options)]


@pytest.mark.parametrize("policy", KV_POLICIES[1:])
def test_same_bits_after_preemption(deep_model, deep_calibration, tmp_path, policy):
    model = open_model(deep_model)
    options = options_for(f"int8+{policy}", deep_calibration, tmp_path) | {"kv_budget": 100}
    jobs = [(random_tokens(60, i), SamplingParams(seed=i, max_tokens=250)) for i in range(5)]
    engine = WatchedEngine(model, threads=2, pages=11, max_num_batched_tokens=90, **options)
    assert engine.answers(jobs) == [alone(model, job, **options) for job in jobs]
    assert engine.scheduler.preemptions > 0


def test_rotation_changes_no_bit_and_computes_nothing_twice(tiny_model, tmp_path):
    model, computed = open_model(tiny_model), []
    jobs = [
        ([3 + i, *random_tokens(100, i)], SamplingParams(seed=i, max_tokens=60)) for i in range(6)
    ]
    engine = WatchedEngine(
        model,
        pages=11,
        kv_disk_dir=tmp_path,
        scheduling_policy="slo",
        ttft_target=1e-9,
        tbt_target=1e-9,
    )
    run = engine.backend.run

    def run_when_loaded(batch):
        wait([load.future for load in engine.scheduler.loading.values()])
        computed.extend(batch.chunks)
        return run(batch)

    engine.backend.run = run_when_loaded
    assert engine.answers(jobs) == [alone(model, job) for job in jobs]
    assert engine.scheduler.preemptions > 20
    assert engine.cache.restored > 1000
    assert sum(len(chunk.tokens) for chunk in computed) == 6 * 160
    engine.cache.tiers.disk.flush()
    assert len(list(tmp_path.glob("*/*"))) == 6 * 5  # no part of a page is left behind


@pytest.mark.parametrize("method", ["int4", "prefix-sliding", "infinigen"])
def test_speculation_changes_no_bit(deep_model, deep_calibration, tmp_path, method):
    options = options_for(method, deep_calibration, tmp_path) | {"kv_disk_bytes": 1 << 24}
    guessing = LLM(deep_model, speculative_config={"method": "ngram"}, **options)
    job = (
        [5, 6] * 30,
        SamplingParams(temperature=0, max_tokens=200, logprobs=1, allowed_token_ids=[5, 6]),
    )
    assert guessing.generate(*job) == LLM(deep_model, **options).generate(*job)
    assert guessing._generator.engine.speculator.stats.drafted > 0


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"kv_cache_dtype": "int3"}, "kv_cache_dtype must be one of"),
        ({"kv_cache_dtype": "int4-kmeans"}, "int4-kmeans needs kv_calibration"),
        ({"kv_calibration": "file"}, "needs a format or a policy that uses it"),
        ({"kv_cache_dtype": "int4-mean", "kv_calibration": "none"}, "cannot read the calibration"),
        ({"kv_budget": 100}, "needs a kv_policy"),
        ({"kv_policy": "h2o", "kv_budget": 1.5}, "tokens or a share"),
        ({"kv_policy": "h2o", "kv_budget": 0}, "tokens or a share"),
        ({"kv_policy": "prefix-sliding", "kv_budget": 0.2}, "window's length"),
        (
            {"kv_policy": "h2o", "speculative_config": {"method": "ngram"}},
            "speculation cannot be used with kv_policy h2o",
        ),
        ({"kv_policy": "h2o", "kv_disk_dir": "x"}, "h2o, as it needs pages that requests share"),
        ({"kv_policy": "infinigen", "kv_disk_dir": "x"}, "infinigen needs kv_calibration"),
        ({"kv_policy": "infinigen", "kv_calibration": "x"}, "needs kv_disk_dir"),
        ({"kv_disk_dir": "x", "enable_prefix_caching": False}, "needs prefix caching"),
        ({"scheduling_policy": "slo"}, "needs kv_disk_dir"),
        ({"scheduling_policy": "slo", "kv_policy": "prefix-sliding"}, "cannot be used with"),
        ({"ttft_target": float("nan")}, "positive number of seconds"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(tiny_model, options, complaint):
    with pytest.raises(ModelError, match=complaint):
        LLM(tiny_model, **options)


def test_heads_cannot_choose_their_tokens_under_a_window(tmp_path):
    with pytest.raises(ModelError, match="sliding-window layers"):
        LLM(write_model(tmp_path, "mistral", sliding_window=40), kv_policy="h2o")
