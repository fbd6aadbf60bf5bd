"""The `plancha` command."""

import io
import logging
import os
import sys
from importlib import import_module

import click

from plancha.cli.first_process import leave_pid_1
from plancha.errors import PlanchaError
from plancha.machine import share_one_heap

# Each with its module, whose function has the same name.
_COMMANDS = {
    **{name: name for name in ("bench", "chat", "claims", "critic", "drift", "kv", "plan", "ps")},
    **{name: name for name in ("keys", "pull", "rm", "serve", "show", "transcribe", "tune")},
    **{name: name for name in ("check", "devices")},
    "list": "list_models",
    "run-batch": "run_batch",
}


class _LazyGroup(click.Group):
    """Each command is imported when it is named, so that `main` starts at once."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        module = _COMMANDS.get(name)
        return getattr(import_module(f"{__name__}.{module}"), module) if module else None


@click.group(
    cls=_LazyGroup,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "show_default": True,
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
)
@click.version_option(package_name="plancha")
def plancha() -> None:
    """Fast LLM inference on CPUs, with the same answer every time."""


def main() -> None:
    leave_pid_1()
    share_one_heap()
    # These libraries would size their own pools by the host's cores, not by the CPU quota.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's text must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("plancha")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        plancha()
    except PlanchaError as error:
        sys.exit(f"Error: {error}")
