"""`plancha check`."""

import sys
from collections.abc import Sequence
from typing import Any

import click

from plancha.backends.config import DeviceConfig
from plancha.cli.options import device_flags


@click.command()
@click.option(
    "--shape",
    type=click.Choice(["tiny", "0.6B", "8B"], case_sensitive=False),
    default="0.6B",
    help="Of the model with random weights that is timed.",
)
@click.option(
    "--weights",
    type=click.Choice(["BF16", "Q4_K_M"], case_sensitive=False),
    multiple=True,
    default=["BF16", "Q4_K_M"],
    help="Its formats.",
)
@device_flags
def check(shape: str, weights: Sequence[str], **options: Any) -> None:
    """Test and time a back end on this machine, and print a report for a bug. It needs no model."""
    from plancha.tuning.check.report import Report

    has_failed = False
    for heading, text, is_fault in Report(DeviceConfig(**options)).lines(shape, weights):
        click.echo(f"{heading:<13} {'FAILED: ' * is_fault}{text}")
        has_failed |= is_fault
    click.echo(f"{'Result':<13} {'FAILED' if has_failed else 'passed'}")
    sys.exit(int(has_failed))
