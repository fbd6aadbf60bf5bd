"""CritICL, with scripted models."""

import json
from pathlib import Path

import pytest

from plancha import Critic, PlanchaError
from plancha.evals.bank import Bank, Mistake
from tests.support.chat_server import chatting, run

BANK = Path(__file__).parents[1] / "fixtures/bank-v1.json"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train", "test"):
        Path(name).write_text("prompt,answer\n" + "".join(f"{name} {n},{n}\n" for n in range(6)))


def test_the_bank_has_only_wrong_answers_and_merges_its_labels():
    notes = {"train 1": 400, "train 2": "not JSON", "train 3": ["Sign error!", "units"]}

    def annotate(text):
        note = next((note for key, note in notes.items() if key in text), ["sign error made"])
        return json.dumps({"critique": "No.", "labels": note}) if isinstance(note, list) else note

    with chatting(lambda _: "0", "tiny") as (weak, asked), chatting(annotate, "big") as (big, _):
        flags = (
            "--weak",
            weak,
            "--annotator",
            big,
            "--prompts",
            "train",
            "--samples",
            2,
            "--out",
            "bank",
        )
        status, output = run("critic", "build", *flags)
        assert status == 2 and "2 calls are left" in output
        del notes["train 1"]
        assert "8 model-labelled mistakes are in bank; 2 more" in run("critic", "build", *flags)[1]
    assert len({body["seed"] for body in asked}) == len(asked) == 12
    bank = Bank.read("bank")
    assert {each.question[-1] for each in bank.mistakes} == set("1345")
    assert bank.profile == ["sign error made", "units"]
    assert json.loads(Path("bank").read_text())["labels"] == "model-labelled"


def test_selection_covers_the_modes_before_it_repeats_one():
    labels = ["ab", "abx", "c", "a", "z"]
    bank = Bank("", [], [Mistake(each, "", "", tuple(each), "") for each in labels])
    assert [each.question for each in bank.select("abc", 3)] == ["ab", "c", "abx"]


@pytest.mark.parametrize(
    ("selection", "foreseen", "calls", "shown"),
    [
        ("static", "", 1, "2 + 2"),
        ("dynamic", '{"modes": ["wrong unit", "unknown"]}', 2, "an hour"),
        ("dynamic", '{"modes": ["unknown"]}', 2, "2 + 2"),
    ],
)
def test_examples_follow_the_modes(selection, foreseen, calls, shown):
    with chatting(lambda text: foreseen if "JSON" in text else text) as (url, bodies):
        answer = Critic(url, BANK, examples=1).ask("Why?", selection)
        assert answer.calls == len(bodies) == calls
        flags = "--bank", BANK, "--examples", 1, "--selection", selection
        assert run("critic", "ask", url, "Why?", *flags) == (0, f"{answer.text}\n")
    assert shown in answer.text and answer.text.count("Critique:") == 1


def test_the_evaluation_compares_five_methods():
    votes = {}

    def target(text):
        number = text.rpartition("test ")[2][0]
        votes[text] = votes.get(text, 0) + 1
        # Greedy is wrong without examples, and then two of three samples are right.
        return number if "Critique" in text or votes[text] > 2 else "9"

    with chatting(target) as (url, _):
        flags = (
            "--bank",
            BANK,
            "--prompts",
            "test",
            "--votes",
            3,
            "--out",
            "work",
            "--json",
            "report",
        )
        assert run("critic", "eval", url, *flags)[0] == 0
    report = {each["method"]: each for each in json.loads(Path("report").read_text())}
    assert {name: (each["accuracy"], each["calls"]) for name, each in report.items()} == {
        "zero-shot": (0, 1),
        "random": (1, 1),
        "vote": (1, 3),
        "static": (1, 1),
        "dynamic": (1, 2),
    }
    assert report["static"]["p"] == 2 / 2**6
    assert report["vote"]["prompt_tokens"] == 3 * report["zero-shot"]["prompt_tokens"]


def test_the_banks_own_questions_are_no_test():
    Path("test").write_text("prompt,answer\nwhat is 2+2,4\n")
    with chatting(str) as (url, bodies):
        status, output = run(
            "critic", "eval", url, "--bank", BANK, "--prompts", "test", "--out", "work"
        )
    assert (status, bodies) == (2, []) and "built from 1 of these" in output


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"format": "plancha-bank", "version": 1}'])
def test_another_file_is_not_taken_for_a_bank(content):
    Path("bank").write_text(content)
    with pytest.raises(PlanchaError, match="is not a bank"):
        Bank.read("bank")
