"""`plancha show`."""

import os
from typing import Any

import click

from plancha import machine
from plancha.cli.options import show_flags
from plancha.config import Config
from plancha.files import user_path
from plancha.progress import format_bytes, format_count


@click.command()
@click.argument("model")
@show_flags
def show(model: str, models_dir: str | None, **options: Any) -> None:
    """Say what MODEL is, what memory it needs, and whether it fits. No weights are downloaded."""
    from plancha.weights.catalog import local_models, matching

    known = {each.name: each for each in local_models(models_dir, options["download_dir"])}
    if os.path.lexists(model) or model.startswith(("/", ".", "~")):
        facts = _of_local(model, options)
    elif name := matching(model, known):
        facts = _of_local(str(known[name].path), options)
    else:
        facts = _of_remote(model, options)
    for heading, text in facts.items():
        click.echo(f"{heading:<13} {text}")


def _of_local(source: str, options: dict[str, Any]) -> dict[str, str]:
    from plancha.backends.sizing import OVERHEAD_BYTES
    from plancha.survey import survey

    found = survey(source, Config.of(backend="cpu", **options), must_fit=False)
    least, whole = (
        OVERHEAD_BYTES + found.total_bytes(kv)
        for kv in (found.least_kv_bytes, found.context_kv_bytes)
    )
    available = machine.available_memory()
    verdict = (
        "yes" if whole <= available else "with a shorter context" if least <= available else "no"
    )
    return {
        "Architecture": found.architecture,
        "Tasks": ", ".join(sorted(found.tasks)),
        "Parameters": format_count(found.parameters),
        "Weights": f"{format_bytes(found.weight_bytes)}, in {found.weight_format}",
        "Context": f"{found.context} tokens",
        "Memory": format_bytes(least)
        + f", or {format_bytes(whole)} for the whole context" * (whole > least),
        "Fits": f"{verdict}, in the {format_bytes(available)} that is available",
        "Path": source,
    }


def _of_remote(model: str, options: dict[str, Any]) -> dict[str, str]:
    from plancha.backends.sizing import OVERHEAD_BYTES
    from plancha.models import text_config
    from plancha.weights.checkpoint import FolderCheckpoint
    from plancha.weights.downloads import weight_sizes
    from plancha.weights.hub import HubFolder
    from plancha.weights.hub_address import HubAddress

    address, cache = HubAddress.parse(model, None), options["download_dir"]
    folder = HubFolder(address, user_path(cache) if cache else None)
    facts, room = {}, machine.available_memory() - OVERHEAD_BYTES
    if "config.json" in folder.files():
        config = text_config(folder.name, FolderCheckpoint(folder).config)
        facts["Architecture"] = config.text("model_type")
        if "max_position_embeddings" in config:
            facts["Context"] = f"{config.size('max_position_embeddings')} tokens"
    for name, size in weight_sizes(folder, address.tag).items():
        fit = "would fit" if size <= room else "would not fit"
        facts[name] = (
            f"{format_bytes(size)}, which {fit} as stored"
            if size
            else "of a size that the Hub does not give"
        )
    return facts | {"Path": f"none yet; `plancha pull {model}` downloads it"}
