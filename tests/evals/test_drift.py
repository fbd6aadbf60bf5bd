"""Recording, comparing and watching, through the command line."""

import json
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from plancha.evals.intervals import wilson
from plancha.evals.runs import Run
from plancha.evals.watch import Watch
from plancha.toolkit.endpoint import Endpoint
from tests.support.chat_server import chatting, run
from tests.support.loading import load_generator
from tests.support.servers import PLANCHA, free_port, running, serving, wait_until

FIXTURE = Path(__file__).parents[1] / "fixtures/run-v1.jsonl"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sums.csv").write_text("prompt,answer\n" + "".join(f"{n},{n}\n" for n in range(20)))


def record(name, respond, *flags, prompts="sums.csv"):
    with chatting(respond) as (url, _):
        return run("drift", "record", url, "--prompts", prompts, "--out", name, *flags)


def compare(*flags):
    status, output = run("drift", "compare", "a", "b", "--json", "report", *flags)
    return status, output, json.loads(Path("report").read_text())


def test_wilsons_interval_is_the_published_one():
    assert wilson(124, 520) == pytest.approx((0.204, 0.277), abs=5e-4)
    assert wilson(0, 381)[1] < 0.01 < wilson(0, 380)[1]


def test_opposite_flips_count_although_they_cancel():
    record("a", lambda n: "no" if n == "0" else n)
    record("b", lambda n: {"1": "<script>\0", "2": "It is 2"}.get(n, n))
    status, _, report = compare("--junit", "junit", "--html", "page")
    found = report["all"]
    assert (status, found["flip_rate"], found["net_change"], found["changed"]) == (1, 0.1, 0, 3)
    assert [each["flip"] for each in report["changes"]] == ["to right", "to wrong", None]
    assert "2 of 20 flipped" in ElementTree.parse("junit").find("*/failure").get("message")
    assert (
        "&lt;script&gt;" in Path("page").read_text() and "<script" not in Path("page").read_text()
    )
    status, output, _ = compare("--max-flip-rate", "10%")
    assert status == 0 and "within, but too few prompts to tell" in output
    assert compare("--max-flip-rate", "0.5")[2]["all"]["verdict"] == "within"


def test_a_failed_call_is_no_flip_and_is_asked_again():
    record("a", str)
    refusals = {"3": [400], "4": [429, 503]}
    with chatting(lambda n: refusals[n].pop() if refusals.get(n) else n) as (url, bodies):
        command = "drift", "record", url, "--prompts", "sums.csv", "--out", "b"
        assert (run(*command)[0], len(bodies)) == (2, 22)
        status, _, report = compare()
        assert (status, report["all"]["compared"], report["all"]["flip_rate"]) == (2, 19, 0)
        Path("b").write_bytes(Path("b").read_bytes()[:-9])  # as if it had been killed
        assert (run(*command)[0], len(bodies)) == (0, 24)
    assert compare()[0] == 0


def test_a_server_that_goes_down_is_left_alone():
    with chatting(lambda n: n if int(n) < 4 else 503) as (url, bodies):
        status, output = run("drift", "record", url, "--prompts", "sums.csv", "--out", "a")
    assert status == 2 and "answered 503" in output and len(bodies) <= 4 + 7 * 5
    assert len(Run.read(Path("a")).answers) == 4


def test_mistakes_are_named_and_lose_nothing():
    record("a", str)
    kept = Path("a").read_bytes(), Path("sums.csv").read_bytes()
    Path("other.csv").write_text(Path("sums.csv").read_text().replace("7,7", "7,8", 1))
    record("b", str, prompts="other.csv")
    for complaint, (status, output) in {
        "number 8's answer is '7' and '8'": run("drift", "compare", "a", "b"),
        "other settings": record("a", str, prompts="other.csv"),
        "not a plancha-run file": record("sums.csv", str),
        "cannot use": run("drift", "record", f"127.0.0.1:{free_port()}", "--out", "a"),
        "needs --judge": record("c", str, "--grader", "judge"),
        "written over a run": run("drift", "compare", "a", "a", "--json", "a"),
        "1% or 0.01": run("drift", "compare", "a", "a", "--max-flip-rate", 1),
    }.items():
        assert status == 2 and complaint in output, output
    assert kept == (Path("a").read_bytes(), Path("sums.csv").read_bytes())


def test_a_judge_labels_and_is_not_given_the_servers_key():
    with chatting(lambda text: "No." if "rude" in text else "**Yes**") as (judge, bodies):
        flags = "--grader", "judge", "--judge", f"{judge}#big", "--api-key", "secret"
        record("a", str, *flags)
        record("b", lambda n: "rude" if n == "5" else f"{n}!", *flags)
    assert {(body["model"], body["key"]) for body in bodies} == {("big", None)}
    assert compare()[2]["all"]["to_wrong"]["count"] == 1


def test_unlabelled_text_flips_only_if_it_moves_far():
    Path("chat.txt").write_text("near\nfar\nsame\n")
    record("a", lambda text: "same", prompts="chat.txt")
    record("b", str, prompts="chat.txt")
    assert compare()[2]["all"]["reworded"]["count"] == 2
    with chatting({"same": [2, 0], "near": [4, 3], "far": [3, 4]}.get) as (url, _):
        changes = compare("--embeddings", url)[2]["changes"]
    assert [(round(each["shift"], 6), each["flip"]) for each in changes] == [
        (0.2, None),
        (0.4, "reworded"),
    ]


def test_plancha_drifts_with_its_weights_and_not_with_its_clients(tiny_model):
    def recorded(name, clients, **options):
        with serving(load_generator(tiny_model, **options)) as url:
            flags = "--prompts", "sums.csv", "--max-tokens", 24, "--clients", clients
            assert run("drift", "record", url, "--out", name, *flags)[0] == 0

    recorded("a", 1)
    recorded("b", 16)
    assert compare()[2]["changes"] == []
    Path("b").unlink()
    recorded("b", 16, quantization="q4")
    change, before, after = compare()[2]["changes"][0], Run.read(Path("a")), Run.read(Path("b"))
    ours, theirs = (each.answers[change["index"]].reply.tokens for each in (before, after))
    at = change["fork"]["position"]
    assert [token for token, _ in ours[:at]] == [token for token, _ in theirs[:at]]
    assert change["fork"]["gap"] == ours[at][1][ours[at][0]] - ours[at][1][theirs[at][0]] > 0


def test_the_watch_exports_flips():
    record("a", str)
    with chatting(lambda n: "oops" if n == "4" else n) as (url, _):
        command = *PLANCHA, "drift", "watch", url, "--baseline", "a", "--canaries", 5, "--port", 0
        with running(*command, stderr=subprocess.PIPE, text=True) as process:
            metrics = re.search(r"http\S+", process.stderr.readline())[0]
            wait_until(lambda: 'upper{workload="all"}' in httpx.get(metrics).text)
            families = text_string_to_metric_families(httpx.get(metrics).text)
            process.terminate()
            assert process.wait(10) == 0
    values = {sample.name: sample.value for each in families for sample in each.samples}
    assert (values["plancha_drift_compared"], values["plancha_drift_flip_rate"]) == (5, 0.2)


def test_an_outage_is_not_drift():
    record("a", str)
    watch = Watch(Run.read(Path("a")), 5)
    for respond in (str, lambda n: 503):
        with chatting(respond) as (url, _):
            watch.round(lambda url=url: (Endpoint(url), None, None))
    read = watch.registry.get_sample_value
    assert read("plancha_drift_flip_rate", {"workload": "all"}) == 0
    assert read("plancha_drift_failed_calls_total") == 1


def test_version_1_is_read():
    answers = Run.read(FIXTURE).answers.values()
    assert [(each.reply.text, each.is_right) for each in answers] == [("2", True), ("2", False)]
