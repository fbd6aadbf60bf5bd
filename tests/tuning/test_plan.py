"""The planner. Its accuracy depends on timing, so benchmarks/plan.py measures that."""

import json
import statistics

import pytest
from click.testing import CliRunner

from plancha import PlanchaError
from plancha.cli import plancha
from plancha.tuning.planning import traffic
from plancha.tuning.planning.advice import Demand, Setup, advise
from plancha.tuning.planning.costs import StepModel
from plancha.tuning.planning.simulation import Job, Replica, cached_share, poisson, simulate
from plancha.tuning.planning.sizing import Targets, capacity
from tests.support.scripted import scripted_generator


def replica(step=0.01, token=0.001, **options):
    steps = StepModel([step + token * n for n in range(257)], [0] * 257, [0] * 4)
    return Replica(steps, **{"pages": 4000} | options)


def test_a_lone_request_takes_the_sum_of_its_steps():
    run = simulate(replica(), traffic.synthetic_jobs(1, 300, 11, 0), [5])
    assert (run.first_token, run.per_token) == (pytest.approx([0.32]), pytest.approx([0.011]))
    assert run.seconds == pytest.approx(5.43)


def test_one_at_a_time_is_the_textbook_queue():
    """In M/D/1 at half load, the mean wait is half of the service time."""
    jobs = traffic.synthetic_jobs(4000, 4, 1, 0)
    run = simulate(replica(0.1, 0, max_sequences=1), jobs, poisson(4000, 5))
    assert statistics.mean(run.first_token) == pytest.approx(0.15, rel=0.05)


def test_capacity_falls_with_the_targets_and_with_memory():
    jobs = traffic.synthetic_jobs(100, 100, 30, 0)
    loose, tight, impossible = (
        capacity(replica(), jobs, Targets(5, gap)).rate for gap in (1, 0.02, 0.01)
    )
    assert 1 / 0.129 > loose > tight > impossible == 0
    assert capacity(replica(pages=5), jobs, Targets(5, 1)).rate < loose / 2


def plan(jobs, targets, **size):
    setups = [Setup(None, "auto", 4, 1000, replica()), Setup("q4", "auto", 4, 1000, replica(0.005))]
    return advise(setups, Demand(jobs, targets, size.get("rate"), size.get("replicas"), 0.036, 1e9))


def test_a_fleet_covers_its_rate_and_is_priced_by_its_cores():
    result = plan(traffic.synthetic_jobs(64, 80, 20, 0), Targets(2, 0.03), rate=100)
    best = result["cheapest"]
    [count], each = best["fleet"]["replicas"], best["replica"]["rate"]
    assert (count - 1) * each < 100 <= count * each
    assert best["fleet"]["price_per_million"] == pytest.approx(4 * count * 1e-5 / 1e4 * 1e6)
    assert "q4" in best["flags"] and result["cheapest_lossless"]["flags"] == "--threads 4"


@pytest.mark.parametrize(("gap", "pays"), [(0.012, True), (1, False)])
def test_splitting_pays_only_when_prompts_would_disturb_streams(gap, pays):
    result = plan(traffic.synthetic_jobs(64, 1000, 20, 0), Targets(20, gap), replicas=1000)
    whole, split = result["cheapest"]["fleet"], result["split"]["fleet"]
    assert sum(split["replicas"]) == 1000
    assert (split["rate"] > 1.1 * whole["rate"]) == pays


def test_round_robin_needs_more_replicas_for_conversations():
    jobs = [Job(traffic.random_ids(320 + 32 * (at % 4), at // 4), 4) for at in range(64)]
    result = plan(jobs, Targets(2, 1), rate=100)
    assert result["shared_prefix_share"] == pytest.approx((320 + 352 + 384) / 1472, abs=0.001)
    routing = result["routing"]
    assert routing["round_robin_hits"] < 0.01
    assert routing["fleet"]["cores"] > 2 * result["cheapest"]["fleet"]["cores"]


def read(path, content, encoding="utf-8"):
    path.write_bytes(content.encode(encoding))
    records = traffic.read_traffic(path)
    jobs = traffic.traced_jobs(records, scripted_generator([5]), 4096)
    return [(len(job.prompt), job.output) for job in jobs], traffic.mean_rate(records)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        "timestamp,prompt_tokens,output_tokens\n0,1200,5\n0.5,30,7\n",
        "```csv\ntimestamp,prompt_tokens,output_tokens\n0,1.200E+03,5\n0.5,30,7\n```\n",
        "May, 1;;\r\n;;\r\nTimestamp;Prompt Tokens;Output Tokens\r\n0;1.200;5\r\n\r\n0,5;30;7",
        'sep=,\nTIMESTAMP,ContextTokens,GeneratedTokens,\n2025-01-31 12:00:00,"1,200",5,\n'
        "2025-01-31 12:00:00.5000000,30.0,7,\n",
        "output_len\tinput_len\ttimestamp\r5\t1200\t1738324800000\r7\t30\t1738324800500\r",
        '{"timestamp": 0, "input_length": 1200, "output_length": 5, "hash_ids": [0, 1, 2]}\n\n'
        '{"timestamp": 500, "input_length": 30, "output_length": 7, "hash_ids": [0]}\n',
        f'prompt,max_tokens,timestamp\n"a,\r\n{"b" * 1196}",5,1\n{"c" * 29},7,1.5\n',
    ],
)
def test_traces_read_alike_however_they_were_saved(tmp_path, content, encoding):
    assert read(tmp_path / "trace", content, encoding) == ([(1200, 5), (30, 7)], 2)


def test_equal_hashes_are_equal_prefixes():
    records = [
        (str(at), {"input_length": 1024, "output_length": 1, "hash_ids": [0, at]}) for at in (1, 2)
    ]
    assert cached_share(traffic.traced_jobs(records, None, 4096)) == 0.25


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "no header"),
        ("a,b\n1,2\n", "no header"),
        ("prompt\n", "no requests"),
        ("prompt_tokens\n5\n", "line 2 has a prompt's length, but no output_tokens"),
        ("prompt_tokens,output_tokens\n5,1,200\n", "line 2 has more cells"),
        ("prompt_tokens,output_tokens\n5.5,1\n", "prompt_tokens must be a whole number"),
        ("prompt_tokens,output_tokens\n5000,1\n", "context is 4096"),
        ("prompt,Prompt\na,b\n", "two columns"),
        ('prompt,max_tokens\n"a,1\nb,2\n', "badly quoted"),
        ("prompt,timestamp\na,45688.5\nb,45688.6\n", "a spreadsheet's days"),
        ("prompt,timestamp\na,1/2/2025\n", "timestamp must be"),
        ('{"prompt": "a"}\n{', "line 2 is not valid JSON"),
    ],
)
def test_a_bad_trace_is_explained(tmp_path, content, complaint):
    with pytest.raises(PlanchaError, match=complaint):
        read(tmp_path / "trace", content)


def test_the_command_measures_and_advises(tiny_model, tmp_path):
    flags = "--rate 5 --requests 16 --prompt-tokens 64 --output-tokens 8 -q none -q q4 --threads 2"
    arguments = ["plan", str(tiny_model), *flags.split(), "--json", str(tmp_path / "plan")]
    result = CliRunner().invoke(plancha, arguments, catch_exceptions=False)
    assert "Simulated" in result.output and "Cheapest: " in result.output
    assert len(json.loads((tmp_path / "plan").read_text())["setups"]) == 8


def test_a_recurrent_state_takes_room_and_limits_reuse():
    shared = list(range(100))
    jobs = [Job([*shared, *[1000 + at] * 400], 200) for at in range(4)]
    assert cached_share(jobs) == 3 * 100 / 2000
    assert cached_share(jobs, state_pages=9) == 2 * 96 / 2000
    runs = (simulate(replica(pages=100, state_pages=pages), jobs, [0] * 4) for pages in (0, 60))
    together, in_turn = (run.first_token[-1] for run in runs)
    assert in_turn > 3 * 200 * 0.011 > together
