"""`plancha chat`."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from plancha.cli.loading import load_generator
from plancha.cli.options import chat_flags
from plancha.errors import RequestError

if TYPE_CHECKING:
    from plancha.engine.params import SamplingParams
    from plancha.text.generator import Generator

# A model's output must not be able to steer the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@click.command()
@click.option("--system-prompt", help="The conversation's first message.")
@click.option("--temperature", type=float, help="By default the model's own. 0 is greedy.")
@click.option("--max-tokens", type=click.IntRange(1), help="The most tokens in an answer.")
@click.argument("model")
@chat_flags
def chat(
    system_prompt: str | None, temperature: float | None, max_tokens: int | None, **options: Any
) -> None:
    """Talk to MODEL (a Hub id, a folder or a GGUF file) in the terminal."""
    from plancha.engine.params import SamplingParams

    generator = load_generator(**options)
    given: dict[str, Any] = {"temperature": temperature, "max_tokens": max_tokens}
    settings: dict[str, Any] = {"max_tokens": None} | generator.defaults
    params = SamplingParams(**settings | {k: v for k, v in given.items() if v is not None})
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    messages = opening
    for line in _lines():
        if line == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*asked, {"role": "assistant", "content": _answer(generator, asked, params)}]
        except RequestError as error:
            click.echo(f"Error: {error}", err=True)


def _lines() -> Iterator[str]:
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` editing and history)
        click.echo("Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves.")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " if is_interactive else "").strip()) != "/exit":
            if line:
                yield line


def _answer(
    generator: "Generator", messages: list[dict[str, str]], params: "SamplingParams"
) -> str:
    prompt = generator.encode(generator.template.render(messages), add_special_tokens=False)
    answer, ending = "", ""
    deltas = generator.run(generator.prepare(prompt, params))
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(deltas):
        for delta in deltas:
            answer += delta.text
            click.echo(_CONTROL_CHARACTERS.sub("", delta.text), nl=False)
            ending = delta.finish_reason or ""
    click.echo()
    if ending == "length":
        click.echo("[the answer was cut off at the token limit]", err=True)
    return answer
