"""`plancha bench`."""

import json
import logging
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import click

from plancha.backends.config import STEP_TOKENS
from plancha.cli.loading import load_generator
from plancha.cli.options import running_flags
from plancha.cli.outputs import output_file, plot_file
from plancha.errors import PlanchaError
from plancha.files import write_atomically
from plancha.progress import progress

logger = logging.getLogger(__name__)

CASE_NAMES = ["decode", "decode4", "decode16", "shared16", "deep", "prefill"]
WORKLOAD_NAMES = ["solo", "prefill", "chat16", "agent16", "deep", "long"]
_POSITIVE = click.FloatRange(0, min_open=True)


@click.group()
def bench() -> None:
    """Measure servers under load, or this machine's kernels."""


@bench.command("serve")
@click.argument("urls", nargs=-1, required=True, metavar="URL...")
@click.option(
    "--workload",
    "names",
    multiple=True,
    type=click.Choice(WORKLOAD_NAMES),
    help="May be repeated. By default, all that fit the model.",
)
@click.option(
    "--trace", type=click.Path(path_type=Path), help="Requests as JSON Lines, or ShareGPT."
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 1024),
    help="Clients, each sending as soon as it is answered.",
)
@click.option("--rate", type=_POSITIVE, help="Or Poisson arrivals, at this many requests a second.")
@click.option(
    "--requests",
    type=click.IntRange(1, 1 << 20),
    help="In a round. By default one a client, or the whole trace.",
)
@click.option(
    "--rounds",
    type=click.IntRange(1),
    help="Turns for each server. By default 3, or 1 for a trace.",
)
@click.option("--slo-ttft", type=_POSITIVE, help="Seconds allowed until the first token.")
@click.option("--slo-tpot", type=_POSITIVE, help="Seconds allowed for each later one, on average.")
@click.option("--model", help="By default, the first that each server lists.")
@click.option("--api-key", help="Sent to every server.")
@click.option(
    "--vocabulary", default=30_000, type=click.IntRange(2), help="Random token ids stay below this."
)
@click.option("--seed", type=int, help="By default a new one, so that no prompt is already cached.")
@click.option(
    "--json", "json_path", type=output_file, metavar="FILE", help="Write the results here."
)
@click.option("--plot", type=plot_file, metavar="FILE", help="Draw them here.")
def serve(
    urls: tuple[str, ...],
    names: tuple[str, ...],
    trace: Path | None,
    concurrency: int | None,
    rate: float | None,
    requests: int | None,
    rounds: int | None,
    slo_ttft: float | None,
    slo_tpot: float | None,
    model: str | None,
    api_key: str | None,
    vocabulary: int,
    seed: int | None,
    json_path: Path | None,
    plot: Path | None,
) -> None:
    """Put the same load on OpenAI-compatible servers, in turns."""
    from plancha.bench import report
    from plancha.bench.load import Outcome, run_load, send, summarise
    from plancha.bench.workloads import WORKLOADS, read_trace
    from plancha.toolkit.endpoint import Endpoint

    if rate and concurrency:
        raise click.UsageError("give --concurrency or --rate, not both")
    if trace and names:
        raise click.UsageError("give --trace or --workload, not both")
    traced = read_trace(trace)[:requests] if trace else []
    endpoints = [Endpoint(url, api_key, model) for url in dict.fromkeys(urls)]
    context = min((each.context for each in endpoints if each.context), default=None)
    seed, results = time.time_ns() if seed is None else seed, []
    for name in [trace.name] if trace else names or WORKLOADS:
        workload = None if trace else WORKLOADS[name]
        if workload and not names and workload.length > (context or 8192):
            logger.info("Leaving out %s, which needs a context of %d tokens", name, workload.length)
            continue
        clients = concurrency or (workload.clients if workload else 16)
        count, turns = len(traced) or requests or clients, rounds or (1 if trace else 3)
        outcomes: dict[Endpoint, list[list[Outcome]]] = {each: [] for each in endpoints}
        logger.info("Running %s", name)
        with progress(name, count * turns * len(endpoints)) as advance:
            for turn in range(turns):
                own_seed, bodies = f"{seed} {name} {turn}", traced
                for endpoint in endpoints:
                    if workload:
                        warming, *bodies = workload.bodies(count, own_seed, vocabulary)
                        send(endpoint, warming)
                    outcomes[endpoint].append(
                        run_load(endpoint, bodies, clients, rate, own_seed, advance)
                    )
        score = workload.rate if workload and not (rate or concurrency) else "throughput"
        results += [
            {"workload": name, "server": endpoint.url, "model": endpoint.model, "score": score}
            | summarise(each, slo_ttft, slo_tpot)
            for endpoint, each in outcomes.items()
        ]
    if not results:
        raise PlanchaError("no workload fits the model's context; use --trace")

    report.print_results(results)
    if json_path:
        write_atomically(
            json_path,
            json.dumps({"version": 1, "seed": seed, "results": results}, indent=1).encode(),
        )
    if plot:
        report.plot_results(results, plot)
    if errors := [result["error"] for result in results if result["error"]]:
        raise PlanchaError(f"some requests failed, such as this: {errors[0]}")


@bench.command()
@click.option(
    "--case",
    "cases",
    multiple=True,
    type=click.Choice(CASE_NAMES),
    help="May be repeated. By default, all.",
)
@click.option("--seconds", default=1.0, type=click.FloatRange(0), help="To spend on each case.")
@click.option(
    "--streams",
    multiple=True,
    default=[1, 16, 64, 256],
    type=click.IntRange(1, 4096),
    help="At which to time Python.",
)
@click.option(
    "--simulate-threads",
    "simulated",
    multiple=True,
    type=click.IntRange(2, 1024),
    help="Also model each step's critical path on this many threads. May be repeated.",
)
@click.option(
    "--json", "json_path", type=output_file, metavar="FILE", help="Write the results here."
)
@click.argument("model")
@running_flags
def profile(
    cases: tuple[str, ...],
    seconds: float,
    streams: tuple[int, ...],
    simulated: tuple[int, ...],
    json_path: Path | None,
    **options: Any,
) -> None:
    """Time each op of MODEL's steps, against this machine's limits."""
    from plancha.backends.cpu.backend import CpuBackend
    from plancha.toolkit.display import print_table
    from plancha.tuning.cases import CASES, build_batch
    from plancha.tuning.critical_path import model_scaling
    from plancha.tuning.profile import profile_ops, profile_python

    for name in ("max_num_seqs", "max_num_batched_tokens"):
        options[name] = max(options[name] or STEP_TOKENS, *streams)
    generator = load_generator(**options)
    backend = cast(CpuBackend, generator.engine.backend)
    generator.engine.speculator = None  # or a step's rows would vary
    ceilings = backend.ceilings()
    click.echo(
        f"This machine reads {ceilings.bytes / 1e9:.1f} GB/s, and does "
        f"{ceilings.integer_products / 1e9:.0f} G "
        f"int8 or {ceilings.float_products / 1e9:.0f} G float multiply-adds a second.\n"
    )
    steps, scalings = {}, {}
    for name in cases or CASES:
        steps[name] = ops = profile_ops(generator, CASES[name], ceilings, seconds)
        rows = [
            [
                op.name,
                f"{1000 * op.seconds:.2f}",
                *(
                    f"{share:.0%}" if share else ""
                    for share in (
                        op.seconds / ops[-1].seconds,
                        op.bandwidth_share,
                        op.arithmetic_share,
                    )
                ),
            ]
            for op in ops
        ]
        print_table(name, ["Op", "ms", "Of the step", "Of bandwidth", "Of arithmetic"], rows)
        if simulated:
            batch = build_batch(generator.engine, CASES[name])
            scalings[name] = [model_scaling(backend, batch, threads) for threads in simulated]
            print_table(
                f"{name}, simulated, with no limit on bandwidth",
                ["Threads", "Speed-up", "Serial", "Fewest tasks in a job"],
                [
                    [
                        str(s.threads),
                        f"{s.speed_up:.1f}",
                        f"{s.serial_share:.0%}",
                        str(s.fewest_tasks),
                    ]
                    for s in scalings[name]
                ],
                labels=0,
            )

    python = [profile_python(generator, count) for count in streams]
    rows = [
        [
            str(each.streams),
            f"{1000 * each.step_seconds:.1f}",
            f"{each.python_seconds / each.step_seconds:.1%}",
            f"{1e6 * each.python_seconds / max(1, each.streams):.0f}",
        ]
        for each in python
    ]
    print_table(
        "Python in a decoding step",
        ["Streams", "Step, ms", "In Python", "For each stream, µs"],
        rows,
        labels=0,
    )
    if json_path:
        content = {"version": 1, "ceilings": ceilings._asdict(), "steps": steps, "python": python}
        content["simulated"] = scalings
        write_atomically(json_path, json.dumps(content, indent=1, default=asdict).encode())
