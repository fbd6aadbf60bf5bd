"""`plancha list`."""

from datetime import date

import click

from plancha.cli.options import store_flags
from plancha.progress import format_bytes


@click.command("list")
@store_flags
def list_models(download_dir: str | None, models_dir: str | None) -> None:
    """List the models on this machine that can be served."""
    from plancha.survey import is_supported
    from plancha.toolkit.display import print_table
    from plancha.weights.catalog import local_models

    rows = [
        [
            each.name,
            each.config.text("model_type"),
            each.quant,
            each.home,
            format_bytes(each.size),
            str(date.fromtimestamp(each.modified)),
        ]
        for each in filter(is_supported, local_models(models_dir, download_dir))
    ]
    if rows:
        print_table("", ["Name", "Architecture", "Weights", "From", "Size", "Modified"], rows, 4)
    else:
        click.echo("There is no model yet; `plancha pull MODEL` downloads one.", err=True)
