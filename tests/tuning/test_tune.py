import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from plancha import LLM, ModelError
from plancha.backends.cpu.schedule import KNOBS, Schedule, read_schedule, save_schedule
from plancha.cli import plancha
from plancha.toolkit.endpoint import Endpoint
from plancha.tuning import tune
from plancha.tuning.proposers import ModelProposer, SearchProposer
from tests.support.architectures import write_architecture
from tests.support.backends import INSTRUCTION_SETS, native
from tests.support.loading import load_generator
from tests.support.logits import all_logits, open_model
from tests.support.models import random_tokens
from tests.support.servers import serving

FIXTURE = Path(__file__).parents[1] / "fixtures/schedule-v1.json"
POOR = Schedule(thread_percent=25, tile_tokens=1, prefetch_bytes=0, streams=3)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_architecture(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@settings(max_examples=25)
@given(
    values=st.fixed_dictionaries(
        {name: st.sampled_from(values) for name, (_, values) in KNOBS.items()}
    ),
    instruction_set=st.sampled_from(INSTRUCTION_SETS),
    quantization=st.sampled_from([None, "q4"]),
)
def test_no_schedule_changes_a_bit(mixture, values, instruction_set, quantization):
    backend, tokens = (
        native(open_model(mixture, quantization), instruction_set, 4),
        random_tokens(300),
    )
    expected = all_logits(backend, tokens).tobytes()
    backend.use(Schedule(**values))
    assert all_logits(backend, tokens, chunk=77).tobytes() == expected


class Landscape:
    """A machine on which 8 tasks a thread beat the default, and 128 are fastest but wrong."""

    def time(self, schedule, turns, seed):
        if schedule.tasks_per_thread == 128:
            return None
        speed = schedule.thread_percent / 100 * min(schedule.tile_tokens, 6) / 6
        speed *= (1.2 if schedule.tasks_per_thread == 8 else 1) * (
            1 if schedule.prefetch_bytes else 0.8
        )
        return tune.Trial(schedule, {"decode": speed})


class Scripted:
    def __init__(self, *changes):
        self.changes, self.most_lessons = changes, 0

    def propose(self, parent, lessons, count):
        self.most_lessons = max(self.most_lessons, len(lessons))
        return self.changes


def test_the_search_recovers_from_a_poor_start():
    best, winner = tune.tune(Landscape(), SearchProposer(0), POOR, rounds=24, proposals=9)
    assert best is winner and winner.speedup == pytest.approx(1.2)


def test_wrong_and_malformed_proposals_are_passed_over(caplog):
    proposer = Scripted(
        {"tasks_per_thread": 128}, {"tile_tokens": "rm -rf"}, {"code": 1}, {"tile_tokens": True}
    )
    best, winner = tune.tune(Landscape(), proposer, Schedule(), rounds=2, proposals=4)
    assert (best.schedule, winner) == (Schedule(), None)
    assert "changes the logits" in caplog.text and "no 'code'" in caplog.text


def test_the_memory_is_bounded():
    proposer = Scripted(*({name: value} for name, (_, values) in KNOBS.items() for value in values))
    tune.tune(Landscape(), proposer, POOR, rounds=4, proposals=4)
    assert proposer.most_lessons == tune.MEMORY


def test_a_gain_that_is_gone_when_timed_again_is_not_kept():
    class Lucky:
        def time(self, schedule, turns, seed):
            return tune.Trial(
                schedule, {"decode": 1.5 if turns == 1 and schedule != Schedule() else 1}
            )

    assert tune.tune(Lucky(), SearchProposer(0), Schedule(), rounds=2, proposals=4)[1] is None


def test_the_timer_rejects_a_schedule_that_changes_one_bit(tiny_model, monkeypatch):
    engine = LLM(tiny_model)._generator.engine
    backend, run = engine.backend, engine.backend.run

    def faulty(batch):
        results = run(batch)
        backend.logits.view("u4")[0, 5] ^= backend.schedule == POOR
        return results

    timer = tune.BackendTimer(engine, ["decode", "prefill"])
    assert timer.time(POOR, 1, 0)
    monkeypatch.setattr(backend, "run", faulty)
    assert timer.time(POOR, 1, 0) is None


def test_a_model_proposes_through_an_endpoint(tiny_model):
    parent = tune.Trial(Schedule(), {"decode": 1})
    with serving(load_generator(tiny_model, hf_overrides={"max_position_embeddings": 4096})) as url:
        changes = ModelProposer(Endpoint(url), "").propose(parent, [], 3)
    assert len([Schedule().changed(change) for change in changes]) == 3


@pytest.mark.parametrize("answer", ["import os", '{"changes": [{"setting": [], "value": 1}]}'])
def test_a_model_that_ignores_the_format_proposes_nothing(answer):
    class Chatty:
        def post(self, path, body):
            return {"choices": [{"message": {"content": answer}}]}

    assert ModelProposer(Chatty(), "").propose(tune.Trial(Schedule(), {"decode": 1}), [], 3) == []


def test_what_tune_saves_is_what_the_next_load_uses(tiny_model, tmp_path, monkeypatch, caplog):
    def loaded(**options):
        return LLM(tiny_model, **options)._generator.engine.backend

    monkeypatch.setenv("PLANCHA_CACHE", str(tmp_path))
    monkeypatch.setattr(tune, "BackendTimer", lambda engine, cases: Landscape())
    result = CliRunner().invoke(
        plancha, ["tune", str(tiny_model), "--start", '{"tasks_per_thread": 8}']
    )
    assert "Saved in" in result.output, result.output
    assert loaded().schedule.tasks_per_thread == 8
    assert loaded(schedule="default").schedule == loaded(quantization="q8").schedule == Schedule()

    loaded().schedule_path.write_text('{"version": 1, "sched')
    assert loaded().schedule == Schedule() and "Passing over" in caplog.text
    with pytest.raises(ModelError, match="not valid JSON"):
        loaded(schedule=str(loaded().schedule_path))


def test_the_stored_format(tmp_path):
    schedule = read_schedule(FIXTURE)
    assert schedule == Schedule(50, 4, 192, 8, 2048)
    assert read_schedule(FIXTURE.with_stem("schedule-v2")) == Schedule(50, 4, 192, 8, 1024, 2, 17)
    save_schedule(path := tmp_path / "saved.json", schedule, "a note")
    assert read_schedule(path) == schedule
    path.write_text(json.dumps({"version": 3, "schedule": {}}))
    with pytest.raises(ModelError, match="later release"):
        read_schedule(path)
