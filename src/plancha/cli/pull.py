"""`plancha pull`."""

from typing import Any

import click

from plancha.cli.options import pull_flags
from plancha.progress import format_bytes
from plancha.speech.names import is_voice, voice_files


@click.command()
@click.argument("models", nargs=-1, required=True)
@pull_flags
def pull(models: tuple[str, ...], download_dir: str | None, **options: Any) -> None:
    """Download MODELS from the Hub into its cache, with all that serving them takes.

    One that could not run here is refused first. `-q` says how it would be made to fit.
    """
    from plancha import survey

    for model in models:
        if is_voice(model):
            size = voice_files(model, options["revision"], download_dir)[1].stat().st_size
        else:
            size = survey.pull(model, download_dir, **options).weight_bytes
        click.echo(f"{model} is ready, with {format_bytes(size)} of weights")
