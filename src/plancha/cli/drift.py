"""`plancha drift`."""

import json
import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from plancha.cli.outputs import output_file
from plancha.cli.trust_options import (
    EXISTING_FILE,
    Gate,
    clients_option,
    helper,
    helper_option,
    report_option,
    server_options,
)
from plancha.errors import PlanchaError
from plancha.files import write_atomically

if TYPE_CHECKING:
    from plancha.evals.drift import Shift

_GRADERS = click.Choice(["number", "exact", "f1", "regex", "json", "judge"], case_sensitive=False)
_JUDGE = helper_option("judge", "The server for the grader judge.")
_EMBEDDINGS = helper_option("embeddings", "A server that measures how far a text has moved.")


def share(text: str) -> float:
    """A bare 1 could be 1% or all, so it is refused."""
    value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= value < 1:
        raise ValueError("give a share such as 1% or 0.01")
    return value


@click.group()
def drift() -> None:
    """Find out whether a change of engine, hardware or precision changes the answers."""


@drift.command(cls=Gate)
@server_options
@click.option(
    "--out",
    required=True,
    type=output_file,
    metavar="RUN.jsonl",
    help="If it exists, it is resumed.",
)
@click.option("--prompts", "path", type=EXISTING_FILE, help="CSV, TSV, JSONL or text.")
@click.option(
    "--set",
    "name",
    type=click.Choice(["quick", "full"]),
    help="Or a built-in set. By default, quick.",
)
@click.option("--grader", type=_GRADERS, help="For a file's rows that name none.")
@click.option("--max-tokens", type=click.IntRange(1), help="Likewise. By default, 512.")
@click.option(
    "--logprobs/--no-logprobs", default=True, help="Ask for them, to find diverging tokens."
)
@_JUDGE
@clients_option(1)
def record(
    url: str,
    model: str | None,
    api_key: str | None,
    out: Path,
    path: Path | None,
    name: str | None,
    grader: str | None,
    max_tokens: int | None,
    logprobs: bool,
    judge: str | None,
    clients: int,
) -> None:
    """Record and grade the greedy answers of the server at URL."""
    from plancha.evals import runs
    from plancha.evals.generated import built_in
    from plancha.evals.graders import check_grader
    from plancha.evals.prompts import read_prompts
    from plancha.toolkit.endpoint import Endpoint

    if name if path else grader or max_tokens:
        raise click.UsageError("--grader and --max-tokens go with --prompts, and --set without it.")
    prompts = read_prompts(path, grader, max_tokens or 512) if path else built_in(name or "quick")
    for prompt in {each.grader: each for each in prompts}.values():
        check_grader(prompt.grader, prompt.answer)
    endpoint, judging = Endpoint(url, api_key, model), helper("judge", judge) if judge else None
    run = runs.record(endpoint, prompts, out, judge=judging, clients=clients, logprobs=logprobs)
    answers = run.answers.values()
    labels = [each.is_right for each in answers if each.is_right is not None]
    click.echo(
        f"{len(answers)} of {len(prompts)} answered; {sum(labels)} of {len(labels)} graded right; "
        f"{sum(each.reply.is_cut for each in answers)} reached max_tokens."
    )
    if run.errors:
        raise PlanchaError(f"run this again to ask the rest. One call failed: {run.errors[0]}")


@drift.command(cls=Gate)
@click.argument("baseline", type=EXISTING_FILE)
@click.argument("candidate", type=EXISTING_FILE)
@click.option("--max-flip-rate", "limit", default="1%", type=share, help="For each workload.")
@_EMBEDDINGS
@report_option("json", "Write the figures and every change here.")
@report_option("junit", "Write a test case for each workload here.")
@report_option("html", "Write a page of the changed answers here.")
def compare(
    baseline: Path,
    candidate: Path,
    limit: float,
    embeddings: str | None,
    json_path: Path | None,
    junit_path: Path | None,
    html_path: Path | None,
) -> None:
    """Compare two runs. The status is 0 within the limit, 1 over it, and 2 for an error."""
    from plancha.evals import drift_report
    from plancha.evals.drift import compare
    from plancha.evals.runs import Run

    if {each.resolve() for each in (json_path, junit_path, html_path) if each} & {
        baseline.resolve(),
        candidate.resolve(),
    }:
        raise PlanchaError("a report would be written over a run")
    drifts = compare(Run.read(baseline), Run.read(candidate), _shift(embeddings))
    drift_report.print_drifts(drifts, limit)
    if json_path:
        write_atomically(
            json_path, json.dumps(drift_report.as_json(drifts, limit), indent=2).encode()
        )
    if junit_path:
        write_atomically(junit_path, drift_report.as_junit(drifts, limit))
    if html_path:
        write_atomically(
            html_path, drift_report.as_html(drifts, limit, [str(baseline), str(candidate)])
        )
    if missing := drifts[-1].unanswered:
        click.echo(f"{missing} prompts are left out, as a run has no answer; resume it.", err=True)
    sys.exit(1 if any(each.rate > limit for each in drifts) else 2 * bool(missing))


@drift.command(cls=Gate)
@server_options
@click.option("--baseline", required=True, type=EXISTING_FILE, help="A run, to take canaries from.")
@click.option(
    "--canaries", default=40, type=click.IntRange(1), help="How many, sent one at a time."
)
@click.option(
    "--interval", default=600.0, type=click.FloatRange(0.01, 1e7), help="Seconds between rounds."
)
@click.option("--host", default="127.0.0.1", help="For the metrics.")
@click.option("--port", default=9400, type=click.IntRange(0, 65535))
@_JUDGE
@_EMBEDDINGS
def watch(
    url: str,
    model: str | None,
    api_key: str | None,
    baseline: Path,
    canaries: int,
    interval: float,
    host: str,
    port: int,
    judge: str | None,
    embeddings: str | None,
) -> None:
    """Keep replaying canaries against the server at URL, and export Prometheus metrics."""
    from prometheus_client import start_http_server

    from plancha.evals.graders import JUDGE
    from plancha.evals.runs import Run
    from plancha.evals.watch import Watch
    from plancha.toolkit.endpoint import Endpoint

    watching = Watch(Run.read(baseline), canaries)
    if not judge and any(prompt.grader == JUDGE for prompt in watching.baseline.prompts):
        raise PlanchaError("the baseline was judged, so this needs --judge URL")
    try:
        server, _ = start_http_server(port, host, watching.registry)
    except OSError as error:
        raise PlanchaError(f"cannot listen on {host}, port {port}: {error}") from error
    click.echo(f"Metrics at http://{host}:{server.server_port}/metrics", err=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # it is how a watch ends, so no failure
    while True:
        watching.round(
            lambda: (
                Endpoint(url, api_key, model),
                helper("judge", judge) if judge else None,
                _shift(embeddings),
            )
        )
        time.sleep(interval)


def _shift(address: str | None) -> "Shift | None":
    from plancha.evals.client import embedding_shift

    return partial(embedding_shift, helper("embeddings", address)) if address else None
