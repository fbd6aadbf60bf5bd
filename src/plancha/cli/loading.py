"""Loading the model that a command's flags describe."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from plancha.config import Config
from plancha.errors import ModelError
from plancha.files import user_path

if TYPE_CHECKING:
    from plancha.text.generator import Generator


def load_generator(model: str, **options: Any) -> "Generator":
    """It stays open until the command ends."""
    return click.get_current_context().with_resource(open_generator(model, **options))


@contextmanager
def open_generator(
    model: str,
    download_dir: str | None,
    chat_template: str | None = None,
    chat_template_date: datetime | None = None,
    **options: Any,
) -> "Iterator[Generator]":
    if download_dir:
        os.environ["HF_HUB_CACHE"] = download_dir  # read when the Hub's client is first imported

    from plancha.runtime import Runtime
    from plancha.weights.settings import read_text

    if chat_template and "{" not in chat_template:
        try:
            chat_template = read_text(user_path(chat_template))
        except OSError as error:
            raise ModelError(f"cannot read the chat template: {error}") from error
    with Runtime() as runtime:
        generator = runtime.load(model, Config.of(**{"backend": "cpu"} | options))
        if chat_template:
            generator.use_template(chat_template)
        generator.template = replace(generator.template, date=chat_template_date)
        yield generator
