"""What vLLM's example scripts use around a model: its arguments, and two small helpers."""

import argparse
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, fields
from types import SimpleNamespace
from typing import Any, Self

from plancha.backends.choice import release_memory
from plancha.config import PARTS

_FIELDS = [each for part in PARTS.values() for each in fields(part) if each.metadata]

cleanup_dist_env_and_memory = release_memory


class EngineArgs(SimpleNamespace):
    """`LLM`'s arguments, kept for later."""

    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(model=model, **options)

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser.add_argument("--model", help="A Hub id, a folder or a GGUF file.")
        for each in _FIELDS:
            about, default = each.metadata["flag"], {} if each.default is MISSING else each.default
            details: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            if not isinstance(default, bool):
                usual = type(default) if isinstance(default, int | float) else str
                details = {"type": about.parse or usual, "choices": about.choices or None}
                details["nargs"] = "+" if isinstance(default, tuple) else None
            names = filter(None, [f"--{each.name.replace('_', '-')}", about.short])
            parser.add_argument(
                *names, default=default, help=about.help.replace("%", "%%"), **details
            )
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(args.model, **{each.name: getattr(args, each.name) for each in _FIELDS})


AsyncEngineArgs = EngineArgs


class FlexibleArgumentParser(argparse.ArgumentParser):
    """It takes underscores in a flag's name for dashes."""

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        dashed = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), x) for x in words]
        return super().parse_args(dashed, namespace)


def print_embeddings(embedding: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = ", ".join([*map(str, embedding[:4]), *["..."] * (len(embedding) > 4)])
    print(f"{prefix}: [{shown}] (size={len(embedding)})")
