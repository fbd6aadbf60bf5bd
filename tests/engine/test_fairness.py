"""Clients that share an engine by weight, without a model."""

import itertools
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plancha.engine.encoder_scheduler import EncoderScheduler
from plancha.engine.fairness import CREDIT_TOKENS
from plancha.kv.manager import pages_needed
from plancha.kv.sequence import Client
from tests.support.simulation import PAGE, Simulation, job, prompts

LIGHT, HEAVY, OTHER = Client("light", 1), Client("heavy", 3), Client("other", 1)
# Every prompt begins differently, so that none is cached.
FIRST_TOKENS = itertools.count(10)


def fresh(length, output=1, **fields):
    return job([next(FIRST_TOKENS)] * length, output, **fields)


def closed_loop(scheduler, streams, make, steps, budget=256):
    """Each client keeps so many requests open. Returns the tokens that were computed for each."""
    computed = Counter()
    for client, count in streams.items():
        for _ in range(count):
            scheduler.add(make(client))
    for _ in range(steps):
        plan = scheduler.schedule(budget, scheduler.max_sequences)
        for each, end in plan.ends.items():
            computed[each.client] += end - each.computed
        scheduler.commit(plan)
        for each in [each for each, end in plan.ends.items() if end == len(each.tokens)]:
            each.tokens.append(0)
            if len(each.tokens) == each.final_length:
                scheduler.remove(each)
                scheduler.add(make(each.client))
    return computed


@settings(max_examples=150)
@given(
    script=st.lists(
        st.tuples(prompts, st.integers(1, 12), st.sampled_from([LIGHT, HEAVY, OTHER]))
        | st.integers(1, 24),
        min_size=20,
        max_size=60,
    ),
    spare_pages=st.integers(0, 12),
    seats=st.integers(1, 6),
    host_pages=st.sampled_from([0, 7]),
    windows=st.sampled_from([(None,), (None, 5, 5), (6,)]),
)
def test_no_page_leaks_or_lies_and_nobody_starves(script, spare_pages, seats, host_pages, windows):
    pages = pages_needed(windows, 32, 24, PAGE) + spare_pages
    simulation, jobs = Simulation(pages, seats, True, windows, host_pages=host_pages), []
    scheduler = simulation.scheduler
    for action in script:
        if isinstance(action, tuple):
            jobs.append(job(*action[:2], client=action[2]))
            scheduler.add(jobs[-1])
            simulation.clients.add(action[2])
        elif scheduler.count:
            assert simulation.step(action).ends or scheduler.loading
    simulation.finish(budget=5)
    assert all(len(each.tokens) == each.final_length for each in jobs)
    assert simulation.pool.available == pages


@pytest.mark.parametrize(
    ("seats", "streams", "prompt", "output"),
    [(128, 16, 30, 40), (8, 16, 30, 40), (2, 4, 5, 40), (128, 8, 4, 200), (128, 4, 900, 1)],
)
def test_two_that_saturate_it_get_tokens_by_weight(seats, streams, prompt, output):
    chance = random.Random(0)

    def make(client):
        return fresh(chance.randint(1, 2 * prompt), chance.randint(1, 2 * output), client=client)

    scheduler = Simulation(pages=8000, max_sequences=seats).scheduler
    computed = closed_loop(scheduler, {LIGHT: streams, HEAVY: streams}, make, 1200)
    assert computed[HEAVY] / computed[LIGHT] == pytest.approx(3, rel=0.07)


def test_an_encoder_is_shared_by_weight_and_a_query_goes_alone():
    scheduler = EncoderScheduler(Simulation().cache, 128)
    computed = closed_loop(scheduler, {LIGHT: 200, HEAVY: 40}, lambda x: fresh(50, client=x), 60)
    assert computed[HEAVY] / computed[LIGHT] == pytest.approx(3, rel=0.05)
    scheduler.add(query := fresh(12, client=OTHER))
    assert scheduler.schedule(256).ends == {query: 12}


def test_one_that_is_alone_gets_everything_and_owes_nothing_for_it():
    scheduler = Simulation(pages=8000, max_sequences=16).scheduler
    alone = closed_loop(scheduler, {LIGHT: 16}, lambda x: fresh(500, client=x), 50)
    assert alone == {LIGHT: 50 * 256}
    both = closed_loop(scheduler, {OTHER: 16}, lambda x: fresh(500, client=x), 20)
    assert 0 <= both[OTHER] - both[LIGHT] <= 2 * CREDIT_TOKENS


@pytest.mark.parametrize("pages", [4000, 80])
def test_a_question_passes_a_flood_that_holds_every_seat_or_page(pages):
    simulation = Simulation(pages=pages, max_sequences=8)
    closed_loop(simulation.scheduler, {HEAVY: 100}, lambda x: fresh(37, 200, client=x), 3)
    scheduler = simulation.scheduler
    assert len(scheduler.running) == 8 and (pages > 80 or not simulation.pool.available)
    scheduler.add(question := fresh(10, client=LIGHT))
    plan = scheduler.schedule(256, 8)
    assert plan.ends[question] == 10 and len(plan.ends) <= 2


def test_a_client_s_streams_all_go_on_when_it_has_fewer_tokens_than_streams():
    scheduler = Simulation(pages=4000, max_sequences=128).scheduler
    streams = [fresh(1, 999, client=LIGHT) for _ in range(40)]
    for each in streams:
        scheduler.add(each)
    closed_loop(scheduler, {HEAVY: 9}, lambda x: fresh(1, 999, client=x), 200)
    before = [len(each.tokens) for each in streams]
    closed_loop(scheduler, {}, None, 200)
    gains = {len(each.tokens) - length for each, length in zip(streams, before, strict=True)}
    assert gains <= {14, 15, 16}


def test_a_priority_takes_no_other_client_s_place():
    simulation = Simulation(pages=4000, max_sequences=2)
    scheduler, theirs = simulation.scheduler, fresh(4, 50, client=LIGHT)
    for each in theirs, *(fresh(4, 50, client=OTHER, priority=-9) for _ in range(4)):
        scheduler.add(each)
        simulation.policy.arrange(scheduler, 0)
        simulation.step(16)
    assert not theirs.preemptions and len(theirs.tokens) > 6
