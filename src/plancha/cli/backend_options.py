"""The flags that choose between the CPU and a GPU. Commands without them measure the CPU."""

from collections.abc import Callable

import click

from plancha.cli.model_options import size, with_parameters
from plancha.engine.options import BACKENDS, DEVICES

_PARAMETERS = [
    click.option(
        "--backend",
        default="auto",
        type=click.Choice(BACKENDS, case_sensitive=False),
        help="auto takes torch if there is an NVIDIA GPU and the extra `gpu`.",
    ),
    click.option(
        "--device",
        default="auto",
        type=click.Choice(DEVICES, case_sensitive=False),
        help="For the torch back end.",
    ),
    click.option(
        "--dtype",
        default="auto",
        metavar="auto|bfloat16|float16|float32",
        help="Of weights and activations on the torch back end.",
    ),
    click.option("--enforce-eager/--no-enforce-eager", help="Use no CUDA graphs."),
    click.option("--kv-host-bytes", type=size, help="Keep a GPU's pages in this much RAM too."),
]


def backend_options(command: Callable[..., None]) -> Callable[..., None]:
    return with_parameters(_PARAMETERS, command)
