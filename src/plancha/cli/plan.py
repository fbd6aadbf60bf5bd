"""`plancha plan`."""

import json
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from plancha.backends.kv_layout import KV_FORMATS
from plancha.cli.loading import open_generator
from plancha.cli.outputs import output_file
from plancha.errors import PlanchaError
from plancha.files import write_atomically
from plancha.flags import size

if TYPE_CHECKING:
    from plancha.text.generator import Generator
    from plancha.tuning.planning.advice import Setup

_TOKENS = click.IntRange(1, 1 << 20)
_UNCALIBRATED = [name for name, each in KV_FORMATS.items() if not each.calibration]


def positive(text: str | float) -> float:
    if not 1e-9 <= (number := float(text)) <= 1e9:
        raise ValueError(f"{text} is not a number from 1e-9 to 1e9")
    return number


@click.command()
@click.argument("model")
@click.option(
    "--trace", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="CSV or JSONL."
)
@click.option("--prompt-tokens", default=512, type=_TOKENS, help="With no trace.")
@click.option("--output-tokens", default=128, type=_TOKENS, help="With no trace.")
@click.option(
    "--shared-tokens", default=0, type=click.IntRange(0), help="That all prompts begin with."
)
@click.option("--rate", type=positive, help="Requests a second. By default, the trace's mean.")
@click.option("--replicas", type=click.IntRange(1), help="Or find the rate that this many take.")
@click.option("--slo-ttft", default=5.0, type=positive, help="Seconds to the first token.")
@click.option("--slo-tpot", default=0.1, type=positive, help="Mean seconds for each one after it.")
@click.option("--core-hour-price", default=0.04, type=positive, help="In any currency.")
@click.option("--link-gbits", default=10.0, type=positive, help="Between prefill and decode.")
@click.option(
    "--memory", type=size, help="A replica's KV cache. By default, its share of this machine's."
)
@click.option(
    "--requests", default=200, type=click.IntRange(16, 100_000), help="How many to simulate."
)
@click.option(
    "--quantization",
    "-q",
    "quantizations",
    multiple=True,
    type=click.Choice(["none", "q8", "fp8", "q4", "mxfp4"]),
    help="One or more to try. By default none, q8 and q4.",
)
@click.option(
    "--kv-cache-dtype",
    "dtypes",
    multiple=True,
    default=["auto", "int8"],
    type=click.Choice(_UNCALIBRATED),
    help="One or more to try.",
)
@click.option("--threads", type=int, help="The most that a replica may have. By default, all here.")
@click.option("--revision", help="A branch, tag or commit on the Hub.")
@click.option("--download-dir", help="The Hub's cache, in place of HF_HUB_CACHE.")
@click.option(
    "--json", "json_path", type=output_file, metavar="FILE", help="Write the plan here too."
)
def plan(
    model: str,
    trace: Path | None,
    prompt_tokens: int,
    output_tokens: int,
    shared_tokens: int,
    rate: float | None,
    replicas: int | None,
    slo_ttft: float,
    slo_tpot: float,
    core_hour_price: float,
    link_gbits: float,
    memory: int | None,
    requests: int,
    quantizations: tuple[str, ...],
    dtypes: tuple[str, ...],
    json_path: Path | None,
    **loading: Any,
) -> None:
    """Measure this machine, and simulate the fleet that some traffic needs."""
    from plancha.backends.cpu.backend import CpuBackend
    from plancha.tuning.planning import traffic
    from plancha.tuning.planning.advice import Demand, advise, describe
    from plancha.tuning.planning.sizing import Targets

    records = traffic.read_traffic(trace) if trace else []
    if not (rate or replicas):
        rate = traffic.mean_rate(records)
    if bool(rate) == bool(replicas):
        raise click.UsageError(
            "Give one of --rate, --replicas, and a trace whose timestamps differ."
        )
    logging.getLogger("plancha").setLevel(logging.WARNING)
    with open_generator(model, **loading) as generator:
        context = generator.engine.max_model_len
        if records:
            jobs = traffic.repeated(
                traffic.traced_jobs(records[:requests], generator, context), requests
            )
            click.echo(f"Using {len(records[:requests])} of {len(records)} requests.", err=True)
        elif prompt_tokens + output_tokens > context:
            raise PlanchaError(f"a prompt and its output must fit the context of {context} tokens")
        else:
            jobs = traffic.synthetic_jobs(requests, prompt_tokens, output_tokens, shared_tokens)
        layers = cast(CpuBackend, generator.engine.backend).layers
        is_quantised = any(layer.weight.format.is_quantised for layer in layers)
    del generator, layers

    setups: list[Setup] = []
    for name in dict.fromkeys(quantizations or ["none"] + ["q8", "q4"] * (not is_quantised)):
        for dtype in dict.fromkeys(dtypes):
            click.echo(f"Measuring with --quantization {name} --kv-cache-dtype {dtype}", err=True)
            quantization = None if name == "none" else name
            options: dict[str, Any] = dict(loading, quantization=quantization, kv_cache_dtype=dtype)
            with open_generator(model, schedule="default", **options) as generator:
                setups += _measure(generator, options, memory)
            del generator  # so that the next has its memory
    longest = math.ceil(max(len(job.prompt) + job.output for job in jobs) / CpuBackend.page_tokens)
    if not (
        setups := [
            each for each in setups if each.replica.pages - each.replica.state_pages >= longest
        ]
    ):
        raise PlanchaError("the longest request does not fit a replica's KV cache; raise --memory")

    targets = Targets(slo_ttft, slo_tpot)
    result = advise(
        setups, Demand(jobs, targets, rate, replicas, core_hour_price, link_gbits * 1e9 / 8)
    )
    click.echo("\n".join(describe(result)))
    if json_path:
        write_atomically(json_path, json.dumps(result, indent=2).encode())


def _measure(
    generator: "Generator", options: dict[str, Any], memory: int | None
) -> "Iterator[Setup]":
    """A replica with all of the threads, with half, and with a quarter."""
    from plancha import topology
    from plancha.backends.cpu.backend import CpuBackend
    from plancha.tuning.planning.advice import Setup
    from plancha.tuning.planning.costs import StepModel
    from plancha.tuning.planning.simulation import Replica

    engine, backend = generator.engine, cast(CpuBackend, generator.engine.backend)
    allowed = options["threads"] or topology.default_threads()
    # The simulation has one page table, and so frees no sliding layer's pages.
    page_bytes = backend.page_bytes * len(backend.windows)
    state_pages = math.ceil(backend.state_pages / len(backend.windows))
    schedules = (replace(backend.schedule, thread_percent=percent) for percent in (100, 50, 25))
    for threads, schedule in {each.threads(allowed): each for each in schedules}.items():
        backend.use(schedule)
        pages = (memory or backend.kv_bytes * threads // allowed) // page_bytes
        replica = Replica(StepModel.measure(engine), pages, state_pages=state_pages)
        yield Setup(
            options["quantization"], options["kv_cache_dtype"], threads, page_bytes, replica
        )
