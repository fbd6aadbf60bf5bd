"""`plancha devices`."""

import click

from plancha.errors import PlanchaError


@click.command()
def devices() -> None:
    """List the devices that each back end finds, by the names that `--device` takes."""
    from plancha.backends.choice import hardware_of, name_of, usable_loaders
    from plancha.backends.config import DeviceConfig
    from plancha.toolkit.display import print_table

    rows = []
    for backend in ("cpu", "torch", "wgpu"):
        try:
            found = hardware_of(backend).devices() or {"": "none; is a Vulkan driver installed?"}
        except PlanchaError as error:
            found = {"": str(error)}
        rows += [[backend, *each] for each in found.items()]
    print_table("", ["Back end", "Device", "What it is"], rows, 3)
    click.echo(f"--backend auto takes {name_of(usable_loaders(DeviceConfig(), [])[0])}.")
