import pytest

from plancha.kv.eviction import Eviction
from tests.support.simulation import PAGE, Simulation, job

HOT = [1] * 4 * PAGE


def scan(simulation, first, count=12):
    for token in range(first, first + count):
        simulation.finish(job([token] * 2 * PAGE))


def test_a_prefix_used_twice_survives_a_scan_that_flushes_lru():
    def survivors(**settings):
        simulation = Simulation(pages=12)
        simulation.pool.eviction = Eviction(12, **settings)
        simulation.finish(job([*HOT, 2]))
        simulation.finish(job([*HOT, 3]))
        scan(simulation, 10)
        return simulation.cached(HOT)

    assert (survivors(), survivors(resists_scans=False)) == (len(HOT), 0)


def test_the_side_that_lost_a_page_too_soon_gets_more_room():
    eviction = Eviction(4)

    def cycle(name):
        eviction.add(0, name)
        eviction.rest(0, 1)
        assert eviction.evict() == 0
        return eviction.once_target

    # The second time, it was lately evicted as used once. The third time, as used again.
    assert [cycle(b"a"), cycle(b"a"), cycle(b"a")] == [0, 1, 0]


def test_prefixes_that_were_hot_give_way_to_those_that_are():
    simulation = Simulation(pages=12)
    for first in (10, 20):
        for _ in range(4):
            latest = [job([token] * 2 * PAGE + [0]) for token in range(first, first + 3)]
            for each in latest:
                simulation.finish(each)
        assert [each.cached for each in latest] == [2 * PAGE] * 3


def test_a_long_prompt_s_page_outlasts_a_slightly_newer_short_one_s():
    eviction = Eviction(100)
    for page, tokens in enumerate([4000, 100]):
        eviction.add(page, bytes([page]))
        eviction.rest(page, tokens)
    assert [eviction.evict(), eviction.evict()] == [1, 0]


def test_a_promised_page_goes_last_until_it_is_fetched_or_the_promise_lapses(monkeypatch):
    eviction = Eviction(100)
    for page in range(6):
        eviction.add(page, bytes([page]))
        if page < 3:
            eviction.promise(page)
            monkeypatch.setattr("plancha.kv.eviction._PROMISE_SECONDS", -1 if page == 2 else 999)
        eviction.rest(page, 1)
    eviction.lent.add(1)
    assert [eviction.evict() for _ in range(6)] == [3, 4, 5, 1, 2, 0]


def test_a_costly_page_goes_first_once_it_is_overdue():
    eviction = Eviction(8, resists_scans=False)
    eviction.add(0, b"costly")
    eviction.rest(0, 100_000)

    def churn(count):
        for turn in range(count):
            eviction.add(1, b"%d of %d" % (turn, count))
            eviction.rest(1, 0)
            yield eviction.evict()

    assert list(churn(9)) == [1] * 8 + [0]


@pytest.mark.parametrize("pause", [5, 150])
def test_the_lifespan_follows_the_time_that_pages_take_to_return(pause):
    eviction = Eviction(40)
    for page in range(pause):
        eviction.add(page, bytes([page]))
    for turn in range(6000):
        eviction.hold(page := turn % pause)
        eviction.hit(page)
        eviction.rest(page, 0)
    assert eviction.lifespan == pytest.approx(pause, rel=0.25)
