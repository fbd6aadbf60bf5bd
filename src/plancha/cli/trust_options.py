"""What `plancha drift`, `claims` and `critic` have in common."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from plancha.cli.options import with_parameters
from plancha.cli.outputs import output_file
from plancha.errors import PlanchaError

if TYPE_CHECKING:
    from plancha.toolkit.endpoint import Endpoint

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class Gate(click.Command):
    """Status 1 is kept for a finding, so that CI can tell one from an error."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PlanchaError as error:
            click.echo(f"Error: {error}", err=True)
        except KeyboardInterrupt:
            click.echo("Interrupted. What was recorded is kept.", err=True)
        sys.exit(2)


def server_options(command: Callable[..., None]) -> Callable[..., None]:
    parameters = [
        click.argument("url"),
        click.option("--model", help="By default, the first that the server lists."),
        click.option("--api-key", envvar="VLLM_API_KEY", show_envvar=True),
    ]
    return with_parameters(parameters, command)


def helper_option(name: str, meaning: str, **settings: Any) -> Callable[..., Any]:
    meaning += f" Its key is read from PLANCHA_{name.upper()}_KEY."
    return click.option(f"--{name}", metavar="URL[#MODEL]", help=meaning, **settings)


def helper(name: str, address: str) -> "Endpoint":
    """Each has a key of its own, so that none is sent to a server that it is not for."""
    from plancha.toolkit.endpoint import Endpoint

    url, _, model = address.partition("#")
    return Endpoint(url, os.environ.get(f"PLANCHA_{name.upper()}_KEY"), model or None)


def clients_option(default: int) -> Callable[..., Any]:
    return click.option(
        "--clients", default=default, type=click.IntRange(1, 1024), help="Requests at once."
    )


def report_option(name: str, meaning: str) -> Callable[..., Any]:
    return click.option(f"--{name}", f"{name}_path", type=output_file, metavar="FILE", help=meaning)
