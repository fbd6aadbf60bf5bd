"""Pages past a miss are kept, and only the gaps are computed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plancha import SamplingParams
from plancha.engine.policies import ByPrefix, ByPriority
from tests.support.loading import load_generator
from tests.support.logits import answers
from tests.support.models import random_tokens
from tests.support.simulation import PAGE, Simulation, job


@settings(max_examples=25)
@given(
    lost=st.sets(st.integers(0, 13)),
    chunk=st.sampled_from([7, 256]),
    dtype=st.sampled_from(["auto", "int4"]),
)
def test_with_middle_pages_evicted_the_logits_are_the_same_bytes(tiny_model, lost, chunk, dtype):
    engine = load_generator(tiny_model, max_num_batched_tokens=chunk, kv_cache_dtype=dtype).engine
    prompt, backend, rows = random_tokens(15 * 32 + 20), engine.backend, []

    def logits():
        answers(engine, [(prompt, SamplingParams(max_tokens=1))])
        return backend.logits[0].tobytes()

    expected, pool = logits(), engine.cache.pool
    [[table]] = engine.cache.new_tables(prompt, b"", 1)
    for at in lost:
        pool.discard(pool.index.pages[table.hashes[at]])
    run = backend.run

    def note_and_run(batch):
        rows.extend(x.start + at for x in batch.chunks for at in range(len(x.tokens)))
        return run(batch)

    backend.run = note_and_run
    assert logits() == expected
    assert rows == [*(32 * page + at for page in sorted(lost) for at in range(32)), len(prompt) - 1]
    assert pool.usage == 0


def test_a_sequence_s_early_pages_go_first_but_not_those_that_others_share():
    simulation, shared = Simulation(pages=14), [9] * 2 * PAGE
    first = job(shared + [1] * 6 * PAGE + [0])
    simulation.finish(first)
    simulation.finish(job(shared + [2] * 5 * PAGE + [0]))
    match = simulation.cache.lookup(job(first.tokens))
    assert (match.length, list(match.later)) == (2 * PAGE, [3, 4, 5, 6, 7])


def test_with_sliding_layers_the_late_pages_go_first():
    simulation = Simulation(pages=24, windows=(None, 100))
    simulation.finish(first := job([1] * 8 * PAGE + [0]))
    simulation.finish(job([2] * 5 * PAGE + [0]))
    assert simulation.cached(first.tokens) == 6 * PAGE


def order_of_service(policy, jobs):
    simulation, served = Simulation(pages=2000, max_sequences=1, policy=policy), []
    simulation.finish(job([1] * 40))
    for each in jobs:
        simulation.scheduler.add(each)
    while simulation.scheduler.count:
        policy.arrange(simulation.scheduler, 0)
        served += simulation.step(1000).ends
    return [jobs.index(each) for each in served]


@pytest.mark.parametrize(
    ("policy", "order"), [(ByPriority, [0, 1, 2, 3]), (ByPrefix, [2, 1, 0, 3])]
)
def test_the_longest_cached_prefix_can_go_first(policy, order):
    jobs = [job([1] * shared + [2 + at] * 9) for at, shared in enumerate([0, 10, 30, 0])]
    assert order_of_service(policy(), jobs) == order


def test_under_lpm_nothing_starves():
    jobs = [job([2] * 9), *(job([1] * 30 + [at + 2]) for at in range(300))]
    assert 30 < order_of_service(ByPrefix(), jobs).index(0) < 64
