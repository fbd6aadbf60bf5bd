"""`plancha pull`."""

from typing import Any

import click

from plancha.cli.options import pull_flags
from plancha.progress import format_bytes


@click.command()
@click.argument("models", nargs=-1, required=True)
@pull_flags
def pull(models: tuple[str, ...], download_dir: str | None, **options: Any) -> None:
    """Download MODELS from the Hub into its cache, with all that serving them takes.

    One that could not run here is refused first. `-q` says how it would be made to fit.
    """
    from plancha import survey

    for model in models:
        found = survey.pull(model, download_dir, **options)
        click.echo(f"{model} is ready, with {format_bytes(found.weight_bytes)} of weights")
