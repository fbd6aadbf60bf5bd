"""`plancha tune`."""

from typing import Any, cast

import click

from plancha import machine
from plancha.cli.bench import CASE_NAMES
from plancha.cli.loading import load_generator
from plancha.cli.options import running_flags
from plancha.errors import PlanchaError, first_line
from plancha.flags import json_object


@click.command()
@click.option("--rounds", default=5, type=click.IntRange(1), help="Rounds of the search.")
@click.option(
    "--proposals", default=6, type=click.IntRange(1, 64), help="Schedules to try in each."
)
@click.option(
    "--case",
    "cases",
    multiple=True,
    type=click.Choice(CASE_NAMES),
    default=["decode", "decode16", "deep", "prefill"],
    help="The steps to make faster.",
)
@click.option(
    "--start", type=json_object, default={}, metavar="JSON", help="Settings to start from."
)
@click.option(
    "--proposer-url", help="An OpenAI-compatible server, in place of the built-in search."
)
@click.option("--proposer-model", help="By default, the first that it lists.")
@click.option("--proposer-api-key", help="Its key.")
@click.argument("model")
@running_flags
def tune(
    rounds: int,
    proposals: int,
    cases: tuple[str, ...],
    start: dict[str, Any],
    proposer_url: str | None,
    proposer_model: str | None,
    proposer_api_key: str | None,
    **options: Any,
) -> None:
    """Find the fastest kernel schedule for MODEL on this machine, for `serve` to use."""
    from plancha.backends.cpu.backend import CpuBackend
    from plancha.backends.cpu.schedule import Schedule, save_schedule
    from plancha.toolkit.endpoint import Endpoint
    from plancha.tuning import tune as search
    from plancha.tuning.proposers import ModelProposer, SearchProposer

    Schedule().changed(start)
    endpoint = Endpoint(proposer_url, proposer_api_key, proposer_model) if proposer_url else None
    engine = load_generator(**options).engine
    backend = cast(CpuBackend, engine.backend)
    try:
        backend.schedule_path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PlanchaError(f"there is nowhere to save a schedule: {first_line(error)}") from error
    shapes = sorted({f"{each.weight.format.name} {each.weight.shape}" for each in backend.layers})
    context = f"The CPU is {machine.processor_name()}, and the matrices are {', '.join(shapes)}."
    proposer: search.Proposer = (
        ModelProposer(endpoint, context) if endpoint else SearchProposer(options["seed"] or 0)
    )

    first = backend.schedule.changed(start)
    best, winner = search.tune(
        search.BackendTimer(engine, cases), proposer, first, rounds, proposals
    )
    by_case = ", ".join(f"{name} {speedup:.2f}x" for name, speedup in best.speedups.items())
    click.echo(
        f"Timed again, the best is {best.speedup:.2f}x the defaults ({by_case}): {best.schedule}"
    )
    if winner:
        save_schedule(
            backend.schedule_path,
            winner.schedule,
            f"{options['model']} on {machine.processor_name()}",
        )
        click.echo(f"Saved in {backend.schedule_path}")
    else:
        backend.schedule_path.unlink(missing_ok=True)
        click.echo("That is no clear gain, so the defaults will be used.")
