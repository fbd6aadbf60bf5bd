import json

import pytest
from click.testing import CliRunner

from plancha import PlanchaError
from plancha.bench.load import Outcome, run_load, summarise
from plancha.bench.workloads import WORKLOADS, read_trace
from plancha.cli import plancha
from plancha.cli.bench import CASE_NAMES, WORKLOAD_NAMES
from plancha.toolkit.endpoint import Endpoint
from plancha.tuning.cases import CASES
from plancha.tuning.critical_path import job_seconds
from tests.server.test_operations import scrape
from tests.support.scripted import scripted_generator
from tests.support.servers import serving

ASKED = {"messages": [{"role": "user", "content": "Hi\u2028é"}], "max_tokens": 3}


def run(*arguments):
    return CliRunner().invoke(plancha, ["bench", *map(str, arguments)])


def test_the_command_line_knows_every_case_and_workload():
    assert list(CASES) == CASE_NAMES and list(WORKLOADS) == WORKLOAD_NAMES


def test_two_servers_get_the_same_load(tmp_path):
    with (
        serving(scripted_generator([50])) as first,
        serving(scripted_generator([50]), api_key=["k"]) as second,
    ):
        files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.PNG"]
        chosen = ["--workload", "solo", "--workload", "agent16", "--rounds", 2, "--vocabulary", 259]
        result = run(
            "serve", first, f"{second}/v1/", *chosen, *files, "--api-key", "k", "--slo-ttft", 600
        )
        counts = [scrape(url) for url in (first, second)]
    assert result.exit_code == 0 and "agent16 (throughput)" in result.output, result.exception
    assert [each["generation_tokens_total"] for each in counts] == [2 * (2 + 128 + 2 + 16 * 64)] * 2
    assert counts[0]["prefix_cache_hits_total"] >= 33 * 2048
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(each["requests"], each["slo_attainment"]) for each in results] == [
        (2, 1),
        (2, 1),
        (32, 1),
        (32, 1),
    ]
    assert (tmp_path / "out.PNG").read_bytes().startswith(b"\x89PNG")


def test_the_figures_of_known_timings():
    quick = Outcome(0, [1, 1.5, 2], prompt_tokens=10, tokens=3)
    slow = Outcome(0, [3, 3.5, 4], prompt_tokens=90, tokens=3)
    summary = summarise([[quick, slow, Outcome(0, error="refused")]], slo_ttft=2, slo_tpot=0.6)
    assert (summary["throughput"], summary["prefill"], summary["decode"]) == (1.5, 20, 2)
    assert (summary["ttft"]["p50"], summary["inter_token"]["p99"]) == (2, 0.5)
    assert (summary["slo_attainment"], summary["failed"], summary["error"]) == (1 / 3, 1, "refused")


def test_poisson_arrivals_keep_their_rate_whatever_the_server_does():
    with serving(scripted_generator([50], 0.002, max_num_seqs=1)) as url:
        outcomes = run_load(Endpoint(url), [ASKED] * 100, 1, 1000, "seed", lambda count: None)
    assert 0.07 < outcomes[-1].sent - outcomes[0].sent < 0.13
    assert {(each.error, each.tokens, len(each.arrivals)) for each in outcomes} == {(None, 3, 3)}


def test_failures_are_reported_and_fail_the_command(tmp_path):
    (trace := tmp_path / "[red]trace.jsonl").write_text('{"prompt": "a"}\n{"prompt": [999]}')
    with serving(scripted_generator([50])) as url:
        result = run("serve", url, "--trace", trace)
    assert "[red]trace" in result.output and "1 of 2" in result.output
    assert "token id 999" in str(result.exception)
    assert "cannot use" in str(run("serve", url).exception)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("as_list", [False, True])
def test_traces_as_people_save_them(tmp_path, encoding, as_list):
    turns = [
        {"from": "gpt", "value": "Hello"},
        {"From": "Human", "value": "Hi\u2028é"},
        {"from": "gpt", "value": "x" * 8},
    ]
    records = [
        {"Prompt": "a", "output_len": 2.0},
        {"body": ASKED},
        {"conversations": turns},
        {"conversations": []},
    ]
    lines = "\n\n".join(json.dumps(each, ensure_ascii=False) for each in records)
    (path := tmp_path / "trace").write_text(
        json.dumps(records, indent=1) if as_list else lines, encoding, newline="\r\n"
    )
    assert read_trace(path) == [
        {"prompt": "a", "max_tokens": 2, "ignore_eos": False},
        ASKED | {"ignore_eos": False},
        ASKED | {"ignore_eos": True},
    ]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "has no requests"),
        ('My trace\n{"prompt": "a"}', "line 1 is not valid JSON"),
        ('{"prompt": "a"}\n{"text": "b"}', "line 2 has no prompt"),
        ('[{"prompt": "a", "max_tokens": "9"}]', "item 1: the output's length"),
        ("[3]", "should have a JSON object"),
        ('{"prompt": "a", "ignore_eos": "false"}', "line 1: ignore_eos must be true or false"),
    ],
)
def test_a_bad_trace_names_the_place(tmp_path, content, complaint):
    (path := tmp_path / "trace").write_text(content)
    with pytest.raises(PlanchaError, match=complaint):
        read_trace(path)


def test_a_job_takes_as_long_as_its_busiest_thread():
    assert job_seconds([1.0] * 8, 4) == pytest.approx(2, abs=1e-4)
    assert job_seconds([1.0] * 9, 4) == pytest.approx(3, abs=1e-4)
    assert job_seconds([1.0], 64) == pytest.approx(1, abs=1e-4)
    # The second thread is done early, and takes over the end of the first one's run.
    assert job_seconds([4.0, 1.0, 1.0, 0.5, 0.5, 0.5], 2) == pytest.approx(4, abs=1e-4)


def test_the_profile_simulates_more_threads(tiny_model, tmp_path):
    options = "--case", "prefill", "--seconds", 0, "--streams", 1, "--simulate-threads", 4
    result = run("profile", tiny_model, *options, "--json", path := tmp_path / "out.json")
    assert result.exit_code == 0 and "simulated" in result.output, result.exception
    [scaling] = json.loads(path.read_text())["simulated"]["prefill"]
    assert scaling["threads"] == 4 and scaling["fewest_tasks"] >= 2 and scaling["speed_up"] > 0


def test_the_profile_accounts_for_the_work(tiny_model, tmp_path):
    result = run(
        "profile",
        tiny_model,
        "-q",
        "q4",
        "--seconds",
        0,
        "--streams",
        40,
        "--json",
        path := tmp_path / "out.json",
    )
    assert result.exit_code == 0 and "matmul Q4_0 96 -> 320" in result.output, result.exception
    content = json.loads(path.read_text())
    ops = {op["name"]: op for op in content["steps"]["decode16"]}
    gated, ceilings = ops["matmul Q4_0 96 -> 320"], content["ceilings"]
    assert gated["seconds"] * gated["bandwidth_share"] * ceilings["bytes"] == pytest.approx(
        2 * 320 * 96 * 18 / 32
    )
    products = gated["seconds"] * gated["arithmetic_share"] * ceilings["integer_products"]
    assert products == pytest.approx(2 * 320 * 96 * 16)
    assert ops.pop("whole step")["seconds"] == pytest.approx(
        sum(op["seconds"] for op in ops.values())
    )
    assert content["python"][0]["streams"] == 40
