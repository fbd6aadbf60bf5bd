"""Claims about logs that Inspect AI itself wrote, with scripted models."""

import json
import shutil
import subprocess
from pathlib import Path

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log, write_eval_log
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import match
from inspect_ai.solver import solver

from plancha import PlanchaError
from plancha.evals.readings import read_families
from tests.support.chat_server import chatting, run

# Every answer is 7. The best wins however it is read, and the other two trade places.
OUTPUTS = {
    "best": ["7", "7", "7", "7"],
    "reasons-first": ["3 + 4 = 7", "3 + 4 = 7", "1", "1"],
    "answers-first": ["7", "7, from 3 + 4", "7, from 3 + 4", "1"],
    "fails": ["7", "7", "7", None],
}


@solver
def scripted(name):
    async def solve(state, generate):
        if (text := OUTPUTS[name][state.sample_id - 1]) is None:
            raise RuntimeError("the call failed")
        state.output = ModelOutput.from_content(name, text)
        return state

    return solve


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    samples = [Sample(f"Question {n}", target="7", metadata={"category": n > 0}) for n in range(4)]
    for name in OUTPUTS:
        task = inspect_ai.Task(
            samples, solver=scripted(name), scorer=match(numeric=True), name="sums"
        )
        options = {"log_dir": str(folder / "raw"), "display": "none", "fail_on_error": False}
        [log] = inspect_ai.eval(task, model=f"mockllm/{name}", epochs=2, **options)
        shutil.copy(log.location, folder / f"{name}.eval")
    shutil.rmtree(folder / "raw")
    return folder


@pytest.fixture(autouse=True)
def logs(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "logs"))


def examine(*arguments):
    status, output = run("claims", *arguments, "--json", "../report")
    assert status != 2, output
    return status, output, json.loads(Path("../report").read_text())[0]


def claims(report, family):
    return {each["claim"]: each["answers"] for each in report["families"][family]["claims"]}


def test_a_winner_can_be_stable_while_the_order_is_not():
    files = "best.eval", "reasons-first.eval", "answers-first.eval"
    _, output, report = examine(*files)
    primary, review = claims(report, "primary"), claims(report, "review")
    assert review["winner"] == {"mockllm/best": "as reported"}
    assert list(primary["order"]) == [
        "mockllm/best > mockllm/reasons-first > mockllm/answers-first"
    ]
    swapped = "mockllm/best > mockllm/answers-first > mockllm/reasons-first"
    assert review["order"][swapped] == "extraction first-number"
    assert all(primary[claim].keys() <= review[claim].keys() for claim in primary)
    assert "order: not identified" in output


def test_failed_calls_can_decide_the_winner():
    status, _, report = examine("best.eval", "fails.eval", "--claim", "winner")
    assert (status, claims(report, "primary")["winner"]) == (
        1,
        {"mockllm/best = mockllm/fails": "as reported", "mockllm/best": "errors wrong"},
    )


def test_one_reading_identifies_everything():
    Path("../family").write_text("primary: {}")
    status, _, report = examine(
        ".", "--family", "../family", "--claim", "order", "--claim", "score"
    )
    assert (status, report["families"]["primary"]["readings"]) == (0, 1)


def test_groups_can_be_averaged_equally():
    Path("../family").write_text("review: {averaging: {macro: each matters}}")
    [answers] = claims(examine("reasons-first.eval", "--family", "../family")[2], "review").values()
    assert answers == {"50.0% (1/2)": "as reported", "66.7% (2/3)": "averaging macro"}


EDITS = {
    "no version": ("source binding", lambda log: log.eval.packages.clear()),
    "no metric": ("endpoint typing", lambda log: log.results.scores[0].metrics.clear()),
    "only totals": ("observation binding", lambda log: log.samples.clear()),
    "no verdict": ("observation binding", lambda log: log.samples[0].scores.clear()),
    "other sample": ("observation binding", lambda log: setattr(log.samples[0], "input", "?")),
    "own scorer": ("execution", lambda log: setattr(log.results.scores[0], "scorer", "sandbox")),
    "new output": ("verification", lambda log: setattr(log.samples[0].output, "completion", "8")),
}


@pytest.mark.parametrize("edit", EDITS)
def test_missing_evidence_stops_at_its_gate(edit):
    gate, change = EDITS[edit]
    change(log := read_eval_log("best.eval"))
    write_eval_log(log, "edited.json")
    assert examine("edited.json", "fails.eval")[2]["stop"]["gate"] == gate


@pytest.mark.parametrize(
    ("family", "flags", "gate"),
    [
        ("primary: {}", ["--claim", "winner"], "claim selection"),
        ("primary: {}", ["--model", "absent"], "claim selection"),
        ("primary: {errors: {wrong: ''}}", [], "family admission"),
        ("primary: {extraction: {any regex: why not}}", [], "enumeration"),
    ],
)
def test_an_unsound_question_stops_at_its_gate(family, flags, gate):
    Path("../family").write_text(family)
    assert examine("best.eval", "--family", "../family", *flags)[2]["stop"]["gate"] == gate


def test_frozen_logs_may_not_change():
    assert "stop" not in examine(".", "--frozen", "hashes")[2]
    subprocess.run(["sha256sum", "--check", "--strict", "hashes"], check=True)
    shutil.copy("fails.eval", "best.eval")
    stop = examine(".", "--frozen", "hashes")[2]["stop"]
    assert stop == {"gate": "source binding", "missing": "best.eval as it was frozen"}


def test_a_folder_gets_a_census_with_our_own_runs_in_it():
    Path("notes.json").write_text("{}")
    Path("sums.csv").write_text("prompt,answer\na,7\nb,7\n")
    for name, reply in (("bare", "7"), ("wordy", "7 or 8")):
        with chatting(lambda _, reply=reply: reply) as (url, _):
            run("drift", "record", url, "--prompts", "sums.csv", "--out", f"{name}.jsonl")
    output = examine(".")[1]
    assert "2 of 3 tasks were analysed.\n1 stopped at source binding." in output
    winners = claims(examine("bare.jsonl", "wordy.jsonl")[2], "review")["winner"]
    assert list(winners) == ["bare.jsonl", "bare.jsonl = wordy.jsonl"]


def test_an_axis_that_is_given_twice_is_not_dropped(tmp_path):
    (path := tmp_path / "family").write_text("primary:\n repeats: {max: a}\n repeats: {min: b}")
    with pytest.raises(PlanchaError, match="line 3 repeats 'repeats'"):
        read_families(path)
