"""Layer groups, and loads from the tiers, without a model."""

import threading

import pytest

from plancha.kv import page_table
from plancha.kv.host import HostStore
from plancha.kv.manager import pages_needed
from tests.support.simulation import PAGE, Simulation, job

WINDOWS = (None, *[32] * 5)


def test_sliding_groups_free_the_pages_that_their_window_has_passed():
    pages = pages_needed(WINDOWS, 8 * 32 + 20, 16, PAGE)
    simulation, first = Simulation(pages, windows=WINDOWS), job(range(240), output=17)
    simulation.scheduler.add(first)
    held = []
    while simulation.scheduler.count:
        simulation.step(16)
        held.append(len(simulation.held()))
    assert max(held) <= 0.3 * len(WINDOWS) * 256 / PAGE

    simulation.finish(second := job([*first.tokens, 5, 6]), budget=16)
    assert (second.cached, second.preemptions) == (256, 0)


def test_a_hit_falls_back_to_the_last_place_whose_window_is_whole():
    simulation, tokens = Simulation(windows=(None, 6)), list(range(40))
    simulation.finish(first := job(tokens))
    index = simulation.pool.index
    index.discard(index.pages[first.tables[1].hashes[2]])
    assert [simulation.cached(tokens[:length]) for length in (40, 21, 19, 9)] == [40, 21, 8, 8]


@pytest.mark.parametrize("windows", [(None,), (None, 9, 9), (9,)])
def test_a_tier_supplies_what_the_pool_has_lost(windows):
    simulation = Simulation(windows=windows, host_pages=100)
    simulation.finish(job(range(50)), budget=8)
    assert simulation.pool.forget()
    simulation.finish(again := job(range(43)), budget=8)
    assert again.cached == simulation.cache.restored == 40


def test_steps_go_on_while_a_tier_is_slow_and_an_abort_frees_the_pages(monkeypatch):
    simulation, gate = Simulation(host_pages=100), threading.Event()
    scheduler = simulation.scheduler
    monkeypatch.setattr(HostStore, "__contains__", lambda *_: not gate.wait(20))
    scheduler.add(slow := job(range(40)))
    scheduler.add(quick := job([7, 7]))
    assert scheduler.schedule(64).ends == {quick: 2}
    assert list(scheduler.loading) == [slow]
    scheduler.remove(slow)
    gate.set()
    assert simulation.pool.available == simulation.pool.pages - 1


def test_a_page_is_hashed_once_however_often_its_sequence_waits(monkeypatch):
    hashed, page_hash = [], page_table.page_hash
    monkeypatch.setattr(
        page_table, "page_hash", lambda *given: hashed.append(given) or page_hash(*given)
    )
    simulation = Simulation(pages=12)
    simulation.finish(*(job([token] * 16, output=24) for token in range(5, 9)))
    full = [(parent, tuple(tokens)) for parent, tokens in hashed if len(tokens) == PAGE]
    assert simulation.scheduler.preemptions and len(full) == len(set(full))
