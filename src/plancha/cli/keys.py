"""`plancha keys`."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from pydantic import ValidationError

from plancha.errors import PlanchaError, brief
from plancha.files import user_path
from plancha.server.keys import Key, describe, digest, new_secret, read_keys, write_keys

_file = click.option(
    "--keys-file",
    "path",
    required=True,
    type=user_path,
    metavar="FILE",
    envvar="PLANCHA_KEYS_FILE",
    show_envvar=True,
    help="The one that the server is given.",
)


@click.group()
def keys() -> None:
    """Add, list and revoke named keys. A server takes up the changes on SIGHUP."""


@keys.command()
@click.argument("name")
@_file
@click.option("--model", "models", multiple=True, help="One that it may use. By default, all.")
@click.option("--weight", default=1.0, help="Its share of a busy server.")
@click.option("--concurrency", type=int, help="The most requests at once.")
@click.option("--tokens-per-minute", type=int, help="Of prompts and output together.")
@click.option(
    "--admin", is_flag=True, help="Let it load adapters, pull models and reset the cache."
)
def add(path: Path, models: tuple[str, ...], **fields: Any) -> None:
    """Make a key called NAME, and print its secret, which cannot be shown again."""
    secret = new_secret()
    try:
        key = Key(sha256=[digest(secret.encode())], models=list(models) or None, **fields)
    except ValidationError as error:
        raise PlanchaError(describe(error)) from None
    with _editing(path) as known:
        if known.setdefault(key.name, key) is not key:
            raise PlanchaError(f"{key.name} exists; `plancha keys rotate` gives it a new secret")
    click.echo(secret)


@keys.command()
@click.argument("name")
@_file
def rotate(name: str, path: Path) -> None:
    """Print a new secret for NAME. Its old ones work until `revoke --old`."""
    secret = new_secret()
    with _editing(path) as known:
        _named(known, name).sha256.append(digest(secret.encode()))
    click.echo(secret)


@keys.command()
@click.argument("name")
@_file
@click.option("--old", is_flag=True, help="Keep the key, with only its newest secret.")
def revoke(name: str, path: Path, old: bool) -> None:
    """Delete the key called NAME."""
    with _editing(path) as known:
        del _named(known, name).sha256[:-1]
        if not old:
            del known[name]


@keys.command("list")
@_file
def list_keys(path: Path) -> None:
    """List the keys, with their limits."""
    from plancha.toolkit.display import print_table

    rows = [
        [
            key.name + " (admin)" * key.admin,
            "all" if key.models is None else ", ".join(key.models) or "none",
            f"{key.weight:g}",
            *(str(each or "any") for each in (key.concurrency, key.tokens_per_minute)),
            str(len(key.sha256)),
        ]
        for key in read_keys(path)
    ]
    headings = ["Name", "Models", "Weight", "Concurrency", "Tokens a minute", "Secrets"]
    print_table("", headings, rows, labels=2)


def _named(known: dict[str, Key], name: str) -> Key:
    if name not in known:
        raise PlanchaError(f"there is no key {brief(name)}; `plancha keys list` shows them")
    return known[name]


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Key]]:
    """Commands take turns by a lock on the folder, as the file itself is replaced."""
    try:
        folder = os.open(path.resolve().parent, os.O_RDONLY)
    except OSError as error:
        raise PlanchaError(f"cannot write {path}: {error.strerror}") from error
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        known = {key.name: key for key in read_keys(path)} if path.exists() else {}
        yield known
        write_keys(path, list(known.values()))
    finally:
        os.close(folder)
    click.echo(f"Wrote {path}. Send SIGHUP to a server that is running.", err=True)
