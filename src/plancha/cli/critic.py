"""`plancha critic`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from plancha.cli.outputs import output_file
from plancha.cli.trust_options import (
    EXISTING_FILE,
    Gate,
    clients_option,
    helper,
    helper_option,
    report_option,
    server_options,
)
from plancha.errors import PlanchaError
from plancha.files import write_atomically

if TYPE_CHECKING:
    from plancha.evals.prompts import Prompt

_PROMPTS = click.option("--prompts", "path", type=EXISTING_FILE, help="Questions with answers.")
_COUNT = click.option(
    "--count",
    type=click.IntRange(1, 100_000),
    help="The first so many. With no file, 100 word problems.",
)
_BANK = click.option(
    "--bank", required=True, type=EXISTING_FILE, help="From `plancha critic build`."
)
_EXAMPLES = click.option(
    "--examples", default=5, type=click.IntRange(1, 100), help="Mistakes to show."
)


@click.group()
def critic() -> None:
    """Show a model its smaller relatives' mistakes before it answers (CritICL)."""


@critic.command(cls=Gate)
@helper_option("weak", "One or more small models.", multiple=True, required=True)
@helper_option("annotator", "The model that labels and criticises.", required=True)
@_PROMPTS
@_COUNT
@click.option(
    "--samples", default=5, type=click.IntRange(1, 100), help="From each model, for each question."
)
@click.option(
    "--out",
    required=True,
    type=output_file,
    metavar="BANK.json",
    help="Work in progress is kept beside it.",
)
@clients_option(8)
def build(
    weak: tuple[str, ...],
    annotator: str,
    path: Path | None,
    count: int | None,
    samples: int,
    out: Path,
    clients: int,
) -> None:
    """Collect small models' wrong answers, and have a model label and criticise them."""
    from plancha.evals.bank import build_bank

    prompts = _questions(path, count, held_out=False)
    if path and path.resolve() == out.resolve():
        raise PlanchaError("the bank would be written over the questions")
    models, journal = [helper("weak", each) for each in weak], out.with_name(f"{out.name}.work")
    bank, dropped = build_bank(
        models, helper("annotator", annotator), prompts, samples, journal, clients
    )
    bank.write(out)
    kept = len(bank.mistakes)
    click.echo(f"{kept} model-labelled mistakes are in {out}; {dropped} more got no usable label.")
    click.echo(f"The commonest of {len(bank.profile)} kinds: {', '.join(bank.profile[:5])}")


@critic.command(cls=Gate)
@server_options
@click.argument("question")
@_BANK
@_EXAMPLES
@click.option("--selection", default="static", type=click.Choice(["static", "dynamic"]))
@click.option("--max-tokens", default=512, type=click.IntRange(1))
def ask(
    url: str, bank: Path, question: str, selection: str, max_tokens: int, **options: Any
) -> None:
    """Have the server at URL answer QUESTION."""
    from plancha.evals.critic import Critic

    click.echo(Critic(url, bank, **options).ask(question, selection, max_tokens).text)


@critic.command("eval", cls=Gate)
@server_options
@_BANK
@_EXAMPLES
@_PROMPTS
@_COUNT
@click.option(
    "--votes", default=5, type=click.IntRange(1, 100), help="Samples for the majority vote."
)
@click.option(
    "--out",
    required=True,
    type=output_file,
    metavar="FILE",
    help="For the answers. If it exists, it is resumed.",
)
@clients_option(8)
@report_option("json", "Write the figures here.")
def evaluate(
    url: str,
    bank: Path,
    path: Path | None,
    count: int | None,
    votes: int,
    out: Path,
    clients: int,
    json_path: Path | None,
    **options: Any,
) -> None:
    """Compare accuracy and tokens with zero-shot, random examples and voting."""
    from plancha.evals.critic import METHODS, Critic, evaluate
    from plancha.evals.intervals import span
    from plancha.toolkit.display import print_table

    prompts = _questions(path, count, held_out=True)
    results = evaluate(Critic(url, bank, **options), prompts, METHODS, votes, out, clients)
    rows = [
        [
            each["method"],
            f"{each['accuracy']:.1%}",
            span(each["interval"]),
            f"+{each['gained']} -{each['lost']}, p = {each['p']:.2g}" if at else "",
            *(f"{each[key]:.0f}" for key in ("calls", "prompt_tokens", "output_tokens")),
        ]
        for at, each in enumerate(results)
    ]
    headings = [
        "Method",
        "Right",
        "95% interval",
        "Against zero-shot",
        "Calls",
        "Tokens in",
        "Tokens out",
    ]
    print_table(f"{len(prompts)} questions; calls and tokens are for each", headings, rows)
    if json_path:
        write_atomically(json_path, json.dumps(results, indent=2).encode())


def _questions(path: Path | None, count: int | None, *, held_out: bool) -> "list[Prompt]":
    from plancha.evals.generated import word_problems
    from plancha.evals.prompts import read_prompts

    return read_prompts(path)[:count] if path else word_problems(count or 100, held_out=held_out)
