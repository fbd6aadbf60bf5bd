"""What each step computes, without a model."""

import gc
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plancha.engine.policies import ByLag, ByPriority
from plancha.kv.manager import pages_needed
from tests.support.simulation import PAGE, Simulation, job, prompts

actions = st.one_of(
    st.tuples(st.just("add"), st.tuples(prompts, st.integers(1, 12))),
    st.tuples(st.just("step"), st.integers(1, 24)),
    st.tuples(st.just("abort"), st.integers(0, 100)),
)


@settings(max_examples=250)
@given(
    script=st.lists(actions, min_size=20, max_size=60),
    spare_pages=st.integers(0, 12),
    seats=st.integers(1, 6),
    cache=st.sampled_from([(False, 0), (True, 0), (True, 7), (True, 99)]),
    windows=st.sampled_from([(None,), (None,), (None, 5, 5), (6,), (None, None, 1), (3, 9)]),
)
def test_no_page_leaks_or_lies_and_no_request_starves(script, spare_pages, seats, cache, windows):
    pages = pages_needed(windows, 32, 24, PAGE) + spare_pages
    simulation, alive = Simulation(pages, seats, cache[0], windows, host_pages=cache[1]), []
    for action, argument in script:
        if action == "add":
            alive.append(job(*argument))
            simulation.scheduler.add(alive[-1])
        elif action == "abort" and alive:
            simulation.scheduler.remove(alive.pop(argument % len(alive)))
        elif alive:
            # The oldest never falls back, whatever arrives after it.
            oldest, before = alive[0], alive[0].preemptions
            assert simulation.step(argument).ends or simulation.scheduler.loading
            assert oldest.preemptions == before
            alive = [each for each in alive if len(each.tokens) < each.final_length]
    simulation.finish(budget=5)
    assert all(len(each.tokens) == each.final_length for each in alive)
    assert simulation.pool.available == pages


@given(st.lists(prompts, min_size=2, max_size=6), st.sampled_from([(None,), (None, 5), (2,)]))
def test_reuse_is_exact_to_the_token(history, windows):
    simulation, seen = Simulation(pages=128, windows=windows), [[]]
    for prompt in history:
        simulation.finish(latest := job(prompt, output=3))
        cached = max(n for old in seen for n in range(len(prompt)) if old[:n] == prompt[:n])
        assert latest.cached == cached
        seen.append(latest.tokens[:-1])


@pytest.mark.parametrize("host_pages", [0, 50])
@pytest.mark.parametrize("budget", [7, 1000])
def test_requests_that_arrive_together_compute_their_prefix_once(budget, host_pages):
    simulation, prefix = Simulation(host_pages=host_pages), list(range(23))
    simulation.finish(*(job([*prefix, 100 + i, *[7] * (5 - i)]) for i in range(5)), budget=budget)
    assert simulation.computed == len(prefix) + 6 + 5 + 4 + 3 + 2


def test_decoding_goes_before_a_long_prompt():
    simulation, talker, reader = Simulation(), job([1], output=50), job(range(2, 100))
    simulation.scheduler.add(talker)
    simulation.step(10)
    simulation.scheduler.add(reader)
    assert simulation.step(10).ends == {talker: 2, reader: 9}
    assert simulation.step(10).ends == {talker: 3, reader: 18}


def steps_to_read(simulation, prompt, arrivals=lambda step: (), budget=256):
    for step in range(1, 10_000):
        for each in arrivals(step):
            simulation.scheduler.add(each)
        simulation.scheduler.commit(plan := simulation.scheduler.schedule(budget))
        for each in [each for each in plan.ends if not each.remaining]:
            simulation.scheduler.remove(each)
            if each is prompt:
                return step
    raise AssertionError("it has starved")


@pytest.mark.parametrize("policy", [ByPriority, lambda: ByLag(5, 1)])
def test_a_short_prompt_passes_long_ones_and_costs_them_only_its_tokens(policy):
    simulation = Simulation(pages=30_000, policy=policy())
    first, *others = (job([token] * 30_000) for token in range(3))
    short = job([0, 9, 9])
    assert steps_to_read(simulation, short, lambda step: [first, *others, short] * (step == 1)) == 2
    assert 2 + steps_to_read(simulation, first) == -(-30_002 // 256)


def test_a_flood_of_short_prompts_takes_at_most_half_from_a_long_one():
    def arrivals(step):
        return [long] * (step == 1) + [job([100 * step + at] * 16) for at in range(20)]

    long = job([0] * 2560)
    assert steps_to_read(Simulation(pages=2000, max_sequences=64), long, arrivals) == 20


def test_short_prompts_cannot_keep_a_large_one_out_of_the_pool():
    def arrivals(step):
        return [job([0] * 30), large][step - 1 : step] + [job([step] * 9) for _ in range(2)]

    large = job([1] * 60)
    assert steps_to_read(Simulation(pages=16), large, arrivals, budget=8) < 30


@pytest.mark.parametrize("policy", [ByPriority, lambda: ByLag(5, 1e9)])
@pytest.mark.parametrize("limit", [{"max_sequences": 4}, {"pages": 1030}])
def test_a_step_s_work_does_not_grow_with_the_queue_or_the_context(policy, limit):
    def calls(waiting, length):
        simulation = Simulation(**{"pages": 2000} | limit, policy=policy())
        scheduler, count = simulation.scheduler, 0
        for token in range(4):
            scheduler.add(job([token] * length))
        scheduler.commit(scheduler.schedule(10_000))
        for token in range(waiting):  # each starts as a running one does, and none has room
            scheduler.add(job([0] * length + [token] * (4 if "max_sequences" in limit else 4000)))

        def count_call(*_):
            nonlocal count
            count += 1

        gc.collect()  # or other tests' finalisers could be counted
        for is_counted in (False, True):
            for each in scheduler.running:
                each.tokens.append(0)
            sys.setprofile(count_call if is_counted else None)
            simulation.policy.arrange(scheduler, 0)
            scheduler.commit(plan := scheduler.schedule(64))
            sys.setprofile(None)
        assert len(plan.ends) == 4
        return count

    assert calls(waiting=100, length=800) == calls(waiting=2, length=80)


def test_the_newest_is_preempted_and_resumes():
    simulation, old, new = Simulation(pages=4), job([1] * 7, output=8), job([2] * 7, output=8)
    simulation.finish(old, new)
    assert (old.preemptions, new.preemptions) == (0, 1)
    assert len(old.tokens) == len(new.tokens) == 15


def test_the_stalest_sequence_s_cheapest_page_is_evicted_first():
    simulation = Simulation(pages=4)
    simulation.finish(job([1] * 8))
    simulation.finish(job([2] * 8))
    simulation.finish(job([3] * 4))
    stalest = simulation.cache.lookup(job([1] * 9))
    assert (stalest.length, list(stalest.later), simulation.cached([2] * 8)) == (0, [1], 8)
