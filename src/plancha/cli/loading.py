"""Loading the model that a command's flags describe."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from plancha.cli.offering import local_model, use_download_dir
from plancha.config import Config
from plancha.server.config import ServerConfig

if TYPE_CHECKING:
    from plancha.text.generator import Generator


def load_generator(model: str, **options: Any) -> "Generator":
    """It stays open until the command ends."""
    return click.get_current_context().with_resource(open_generator(model, **options))


@contextmanager
def open_generator(
    model: str,
    chat_template: str | None = None,
    chat_template_date: datetime | None = None,
    **options: Any,
) -> "Iterator[Generator]":
    use_download_dir(options.get("download_dir"))

    from plancha.runtime import Runtime
    from plancha.server.offers import Offer

    local = local_model(model, options.pop("models_dir", None))
    config = Config.of(**{"backend": "cpu"} | options)
    offer = Offer(ServerConfig(source=model), config, local, chat_template, chat_template_date)
    with Runtime() as runtime:
        yield offer.load(runtime)
