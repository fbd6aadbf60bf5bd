"""The scheduling policies, without a model and with a made-up clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plancha import LLM, RequestError, SamplingParams
from plancha.engine.policies import ByLag, ByPriority
from tests.support.simulation import Simulation, job, prompts


def ranked(tokens, output, priority):
    return job(tokens, output, priority=priority)


def run(simulation, jobs, budget=8):
    """Job i arrives before step i, and a step takes a second. Returns each one's tokens' times."""
    scheduler, times = simulation.scheduler, {each: [] for each in jobs}
    for now in range(2000):
        if now < len(jobs):
            jobs[now].arrived = now
            scheduler.add(jobs[now])
        elif not scheduler.count:
            return list(times.values())
        simulation.policy.arrange(scheduler, now)
        lengths = {each: len(each.tokens) for each in jobs}
        for each in simulation.step(budget).ends:
            times[each] += [now] * (len(each.tokens) > lengths[each])
    raise AssertionError("something has starved")


def test_virtual_lag():
    simulation = Simulation(
        max_sequences=1, policy=(policy := ByLag(ttft_target=5, tbt_target=100))
    )
    scheduler, first, second = simulation.scheduler, job([1], 9), job([2], 9)
    for each in (first, second):
        scheduler.add(each)
    policy.arrange(scheduler, 0)
    simulation.step(8)
    policy.arrange(scheduler, 1)
    assert (policy.lag(second, 2), policy.lag(second, 3), policy.lag(first, 3)) == (0, 0.5, -2)
    scheduler.preempt(first)
    assert policy.lag(first, 1.2) == pytest.approx(0.6)


def test_a_late_request_takes_the_longest_runner_s_place():
    jobs = [job([token] * 5, 11) for token in range(3)]
    oldest, other, late = run(Simulation(max_sequences=2, policy=ByLag(4, 1)), jobs)
    assert late[0] == 5  # three seconds after it came, and past half of its target
    assert (5 in oldest, 5 in other) == (False, True)


def test_nothing_rotates_while_everything_fits():
    simulation = Simulation(policy=ByLag(0.1, 0.1))
    run(simulation, [job([token] * 9, 9) for token in range(6)])
    assert simulation.scheduler.preemptions == 0


def test_a_lower_number_goes_first_and_takes_a_place():
    jobs = [ranked([token], 6, priority) for token, priority in enumerate([0, 0, 5, -1])]
    times = run(Simulation(max_sequences=1, policy=ByPriority()), jobs)
    assert times[3] == [3, 4, 5, 6, 7, 8]
    assert [each[-1] for each in times] == [11, 17, 23, 8]


def test_an_urgent_request_waits_for_no_long_prompt_and_its_own_holds_up_no_stream():
    jobs = [ranked([0], 30, 1), ranked(range(1, 100), 1, 1), ranked([7] * 20, 1, 0)]
    stream, _, urgent = run(simulation := Simulation(policy=ByPriority()), jobs)
    assert (urgent, stream) == ([4], list(range(30)))
    assert simulation.computed == 30 + 99 + 20


@given(
    st.lists(st.builds(ranked, prompts, st.integers(1, 12), st.integers(0, 2)), max_size=12),
    st.sampled_from([ByPriority, lambda: ByLag(1, 1)]),
    st.integers(8, 20),
    st.integers(1, 6),
    st.integers(1, 24),
    st.sampled_from([0, 50]),
)
def test_no_page_leaks_or_lies_and_no_request_starves(
    jobs, policy, pages, seats, budget, host_pages
):
    run(
        simulation := Simulation(pages, seats, policy=policy(), host_pages=host_pages), jobs, budget
    )
    assert all(len(each.tokens) == each.final_length for each in jobs)
    assert simulation.pool.available == pages


def test_llm_takes_priorities_only_under_that_policy(tiny_model):
    job = ["a", "b"], SamplingParams(seed=1)
    plain, ordered = LLM(tiny_model), LLM(tiny_model, scheduling_policy="priority", max_num_seqs=1)
    outputs = ordered.generate(*job, priority=[1, 0])
    assert [each.outputs for each in outputs] == [each.outputs for each in plain.generate(*job)]
    assert [each.num_cached_tokens for each in outputs] == [1, 0]  # so the second went first
    with pytest.raises(RequestError, match="needs --scheduling-policy priority"):
        plain.generate(*job, priority=[1, 0])
    with pytest.raises(RequestError, match="2 prompts but 1 priority"):
        ordered.generate(*job, priority=[1])
