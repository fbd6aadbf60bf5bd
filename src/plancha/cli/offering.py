"""From a command's models and flags to the models that it offers."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from plancha.cli.options import PROCESS_FIELDS, Command, with_parameters
from plancha.config import Config
from plancha.errors import PlanchaError, brief
from plancha.server.config import ServerConfig
from plancha.speech.names import is_voice, short_name, voice_files

if TYPE_CHECKING:
    from plancha.server.models import Models
    from plancha.server.offers import Offer
    from plancha.server.voices import VoiceOffer
    from plancha.weights.catalog import LocalModel

logger = logging.getLogger(__name__)

# Of the memory that is available at start-up. The machine has other work to do.
_BUDGET_SHARE = 0.8
# Those that are about one model, so that it is a mistake to give them to all that is on disk.
_PARTICULAR = (
    "served_model_name",
    "lora_modules",
    "revision",
    "tokenizer",
    "mmproj",
    "kv_peer_address",
)


def model_arguments(command: Command) -> Command:
    """`--entry` is how a config file's models arrive, each as a command line of its own."""
    entries = click.option("--entry", "entries", multiple=True, hidden=True)
    return with_parameters([click.argument("models", nargs=-1), entries], command)


def server_config(source: str, options: Mapping[str, Any]) -> ServerConfig:
    names = {each.name for each in fields(ServerConfig)}
    return ServerConfig(source=source, **{key: options[key] for key in names & options.keys()})


def use_download_dir(folder: str | None) -> None:
    if folder:
        os.environ["HF_HUB_CACHE"] = folder  # for adapters. The Hub's client reads it on import.


def local_model(name: str, folder: str | None) -> "LocalModel | None":
    """The model in the user's folder or in Ollama's store, if the name is no path."""
    from plancha.weights.catalog import matching, own_models

    if os.path.lexists(name) or name.startswith(("/", ".", "~")):
        return None
    known = {each.name: each for each in own_models(folder)[::-1]}
    return known.get(matching(name, known) or "")


def open_models(names: Sequence[str], entries: Sequence[str], options: dict[str, Any]) -> "Models":
    """Load those that are named, or offer all that are on disk, until the command ends."""
    use_download_dir(options["download_dir"])

    from plancha import machine
    from plancha.progress import format_bytes
    from plancha.runtime import Runtime
    from plancha.server.models import Models

    settings = server_config("", options)
    named = [(name, dict[str, Any]()) for name in names] + list(map(_parse_entry, entries))
    budget = settings.memory_budget
    if is_shared := len(named) != 1:
        share = options["gpu_memory_utilization"] or _BUDGET_SHARE
        budget = budget or int(machine.available_memory() * share)
        logger.info("Memory budget: %s", format_bytes(budget))
        options = options | {"gpu_memory_utilization": None}
    if named and settings.allow_downloads:
        raise PlanchaError("--allow-downloads is for a server that is given no models")
    runtime = click.get_current_context().with_resource(Runtime(is_budgeted=budget is not None))
    models = Models(
        settings, runtime, budget, None if named else _discovery(options), options["download_dir"]
    )
    models.preload(
        [
            _offer(
                name,
                options | own,
                local_model(name, settings.models_dir),
                is_shared and "max_model_len" not in own,
            )
            for name, own in named
            if not is_voice(name)
        ],
        [
            _voice(name, options | own, len(named) == 1 or "served_model_name" in own)
            for name, own in named
            if is_voice(name)
        ],
    )
    return models


def _parse_entry(entry: str) -> tuple[str, dict[str, Any]]:
    parent = click.get_current_context()
    command = copy(parent.command)
    command.params = [each for each in command.params if not each.required]
    context = command.make_context(parent.info_name, json.loads(entry), parent.parent)
    own = {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
    if len(names := own.pop("models", ())) != 1 or "entries" in own:
        raise PlanchaError("each item of models must name one model, as `model: NAME`")
    if shared := own.keys() & PROCESS_FIELDS:
        flag = min(shared).replace("_", "-")
        raise PlanchaError(
            f"{flag} is the whole process's, so it cannot be set for {brief(names[0])}"
        )
    return names[0], own


def _offer(
    name: str, options: dict[str, Any], local: "LocalModel | None", is_ceiling: bool
) -> "Offer":
    """A max_model_len that several models are given is only a ceiling."""
    from plancha.server.offers import Offer

    settings = server_config(name, options)
    if settings.keys_file and options["scheduling_policy"] == "slo":
        raise PlanchaError("--keys-file shares by weight, so it cannot go with the policy slo")
    own = {key: value for key, value in options.items() if not hasattr(settings, key)}
    template = {key: own.pop(key) for key in ("chat_template", "chat_template_date")}
    ceiling = own.pop("max_model_len") if is_ceiling else None
    return Offer(settings, Config.of(**own), local, context_ceiling=ceiling, **template)


def _voice(name: str, options: dict[str, Any], may_rename: bool) -> "VoiceOffer":
    from plancha import topology
    from plancha.server.voices import VoiceOffer
    from plancha.speech.voice import Voice

    files = voice_files(name, options["revision"], options["download_dir"])
    voice = Voice(*files, options["threads"] or topology.default_threads())
    logger.info("Voice: %s", short_name(name))
    names = options["served_model_name"] if may_rename else ()
    return VoiceOffer(names or [short_name(name), name], name, voice)


def _discovery(options: dict[str, Any]) -> Callable[[], list["Offer"]]:
    from plancha.survey import is_supported
    from plancha.weights.catalog import local_models

    if given := [name for name in _PARTICULAR if options[name]]:
        raise PlanchaError(f"--{given[0].replace('_', '-')} needs a model to be named")

    def discover() -> list["Offer"]:
        found = filter(is_supported, local_models(options["models_dir"], options["download_dir"]))
        return [_offer(each.name, options, each, is_ceiling=True) for each in found]

    _offer("", options, None, is_ceiling=True)  # so that a bad flag is refused now
    if count := len(discover()):
        logger.info("Models on disk: %d. Each is loaded when it is first asked for", count)
    else:
        logger.warning("There is no model on disk yet; `plancha pull MODEL` downloads one")
    return discover
