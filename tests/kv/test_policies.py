"""Each retention policy's kernels against a plain statement of it, and its use of the pool."""

from dataclasses import replace

import numpy as np
import pytest

from plancha import SamplingParams
from plancha.backends.batch import Batch, Chunk, LogitsRequest
from plancha.backends.kv_layout import KvLayout
from plancha.kv.retention import Retention, retention_for
from plancha.kv.sequence import Sequence
from tests.support.backends import INSTRUCTION_SETS, native
from tests.support.invariance import WatchedEngine, alone
from tests.support.kv_statement import Layers
from tests.support.logits import all_logits, open_model
from tests.support.models import random_tokens

MODEL = Layers.random(32, tokens=640)
CASES = [
    ("prefix-sliding", 50, 37),
    ("prefix-sliding", 20, 256),
    ("prefix-sliding", 300, 3),
    ("h2o", 0.2, 400),
    ("h2o", 270, 5),
    ("h2o", 1, 33),
    ("infinigen", 0.2, 100),
    ("infinigen", 300, 1),
]


@pytest.fixture(scope="module")
def calibration():
    return MODEL.calibration()


def share_alike(actual, expected):
    return (np.abs(actual - expected).max(axis=(1, 2)) < 2e-3).mean()


@pytest.mark.parametrize("name", ["float16", "fp8", "k8v4", "int4-kmeans", "int4-hessian"])
@pytest.mark.parametrize(("policy", "budget", "prompt"), CASES)
def test_it_is_as_stated_in_any_chunks(policy, budget, prompt, name, calibration):
    settings = name, policy, retention_for(policy, budget, prompt), calibration
    expected = MODEL.stated(*settings)
    for instruction_set in INSTRUCTION_SETS if name == "float16" else INSTRUCTION_SETS[:1]:
        whole, *others = (MODEL.native(*settings, instruction_set, chunk) for chunk in (256, 1, 21))
        # Now and then an estimate is within rounding of InfiniGen's threshold.
        assert share_alike(whole, expected) >= (0.98 if policy == "infinigen" else 1)
        assert all(other.tobytes() == whole.tobytes() for other in others)
        assert share_alike(whole, MODEL.native(name, calibration=calibration)) < 0.8


def test_prefix_sliding_applies_within_a_layer_s_own_window():
    model, rule = replace(MODEL, window=100), retention_for("prefix-sliding", 30, 250)
    settings = "float16", "prefix-sliding", rule
    assert share_alike(model.native(*settings), model.stated(*settings)) == 1


@pytest.mark.parametrize(
    ("policy", "retention"),
    [
        ("prefix-sliding", Retention(40, recent=600)),
        ("h2o", Retention(40, recent=320, chosen=320)),
        ("infinigen", Retention(40, recent=1, share=1.0, margin=1e9)),
    ],
)
def test_a_budget_that_covers_everything_changes_no_bit(policy, retention, calibration):
    actual = MODEL.native("float16", policy, retention, calibration)
    assert actual.tobytes() == MODEL.native("float16").tobytes()


def test_without_heavy_hitters_h2o_is_a_window():
    actual = MODEL.native("float16", "h2o", Retention(1, recent=40))
    assert share_alike(actual, replace(MODEL, window=41).stated("float16")) == 1


def test_infinigen_reads_its_sketches_and_its_budget(calibration):
    backend = native(MODEL, layout=KvLayout(policy="infinigen", calibration=calibration))
    retention = replace(retention_for("infinigen", 0.2, 600), margin=1e9)
    all_logits(backend, list(range(639)), retention=retention)
    step = Batch([Chunk([639], 639, [range(79, 59, -1)], None, retention)], [LogitsRequest(0)])
    read = {op.bytes for op in backend.profile(step) if op.name == "attention"}
    token_bytes, sketch_bytes = 8 + 4 * 32, 8 + 16
    assert read == {2 * (128 * token_bytes + 640 * sketch_bytes)}


def held_at_each_step(engine, *requests):
    for request in requests:
        engine.add(request)
    pool = engine.cache.pool
    while engine.has_work:
        engine.step()
        yield pool.pages - pool.available
    assert pool.available == pool.pages


def test_prefix_sliding_needs_no_more_pages_as_it_goes_on(tiny_model):
    engine = WatchedEngine(
        open_model(tiny_model), pages=5, kv_policy="prefix-sliding", kv_budget=40
    )
    [request] = engine.prepare(random_tokens(50), SamplingParams(max_tokens=590))
    assert max(held_at_each_step(engine, request)) == 5
    assert (request.generated, engine.scheduler.preemptions) == (590, 0)


def test_h2o_gives_pages_back_so_that_more_requests_run(tiny_model):
    def most_running(**options):
        engine = WatchedEngine(open_model(tiny_model), pages=58, **options)
        params = SamplingParams(max_tokens=60)
        requests = [engine.prepare(random_tokens(540, seed), params)[0] for seed in range(12)]
        return max(len(engine.scheduler.running) for _ in held_at_each_step(engine, *requests))

    assert (most_running(), most_running(kv_policy="h2o")) == (3, 11)


@pytest.mark.parametrize("policy", ["prefix-sliding", "h2o", "infinigen"])
def test_what_a_policy_influenced_is_never_shared(deep_model, deep_calibration, tmp_path, policy):
    model, options = open_model(deep_model), {"kv_policy": policy, "kv_budget": 20}
    if policy == "infinigen":
        options |= {"kv_calibration": deep_calibration, "kv_disk_dir": tmp_path}
    engine, prompt = WatchedEngine(model, **options), random_tokens(50)
    [answer] = engine.answers([(prompt, SamplingParams(seed=1, max_tokens=150))])
    follow_up = (
        prompt + [sample.token for sample, _ in answer],
        SamplingParams(seed=1, max_tokens=1),
    )
    exact = {"prefix-sliding": 64, "h2o": 0, "infinigen": 50}[policy]
    assert engine.cache.lookup(Sequence(follow_up[0])).length == exact
    assert engine.answers([follow_up]) == [alone(model, follow_up)]
