"""One model with speculation and without, in turns, on real text."""

import statistics
import time
from pathlib import Path

import click

from plancha.config import Config
from plancha.engine.params import SamplingParams, StructuredOutputsParams
from plancha.flags import json_object
from plancha.runtime import Runtime
from plancha.text.generator import Generator

_LICENCE = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
_PASSAGE = _LICENCE[_LICENCE.index("You may reproduce and distribute") :][:800]
_CODE = (Path(__file__).parents[1] / "src/plancha/engine/pacer.py").read_text()
_TOPICS = "lighthouses bread lava chess rivers jazz bees glass tea maps sleep ice ink owls salt fog"
_CHATS = [
    f"Tell me something surprising about {topic}, and why it is so." for topic in _TOPICS.split()
]
# Each is some batches of prompts.
TASKS = {
    "copy": [[f"Repeat the following text exactly, word for word:\n\n{_PASSAGE}"]],
    "edit": [
        [f"Rename the class Pacer to Governor, and give the whole file:\n```python\n{_CODE}```"]
    ],
    "chat": [[prompt] for prompt in _CHATS[:3]],
    "chat16": [_CHATS],
    "json": [[f"Describe {city} in JSON."] for city in ("Lisbon", "Osaka", "Nairobi")],
}
# The keys are not in the prompt, so only the grammar can tell them.
_PROPERTIES = {
    "official_name_of_the_city": {"type": "string", "maxLength": 30},
    "country_in_which_it_is_located": {"type": "string", "maxLength": 30},
    "is_the_capital_of_its_country": {"type": "boolean"},
    "most_widely_spoken_language": {"type": "string", "maxLength": 30},
    "has_a_harbour_on_the_open_sea": {"type": "boolean"},
    "best_known_building_or_landmark": {"type": "string", "maxLength": 40},
}
_SCHEMA = {"properties": _PROPERTIES, "required": [*_PROPERTIES], "type": "object"} | {
    "additionalProperties": False
}
# How a reply starts. Left to itself, a small model describes the code and edits nothing.
_OPENINGS = {"edit": "```python\n"}


def decode(
    generator: Generator, prompts: list[str], task: str, temperature: float
) -> tuple[float, list[list[int]]]:
    """The seconds from when every prompt has been read, and the tokens."""
    form = StructuredOutputsParams(json=_SCHEMA) if task == "json" else None
    params = SamplingParams(
        temperature=temperature, seed=1, max_tokens=160, structured_outputs=form
    )
    opening, plainly = _OPENINGS.get(task, ""), {"enable_thinking": False}
    texts = (
        generator.template.render([{"role": "user", "content": each}], chat_template_kwargs=plainly)
        for each in prompts
    )
    choices = [
        generator.prepare(generator.encode(text + opening, add_special_tokens=False), params)[0]
        for text in texts
    ]
    generator.engine.cache.pool.forget()
    unread, started = set(choices), 0.0
    for delta in generator.run(choices):
        if unread:
            unread.discard(delta.choice)
            started = time.perf_counter()
    return time.perf_counter() - started, [choice.request.tokens for choice in choices]


@click.command(help=__doc__)
@click.argument("model")
@click.argument("config", type=json_object, default='{"method": "ngram"}')
@click.option("--task", "names", multiple=True, default=list(TASKS), type=click.Choice(list(TASKS)))
@click.option("--temperature", default=0.0)
@click.option("--quantization", "-q")
@click.option("--rounds", default=3, type=click.IntRange(1))
def main(
    model: str,
    config: dict[str, object],
    names: list[str],
    temperature: float,
    quantization: str | None,
    rounds: int,
) -> None:
    # Else the suffix method would only repeat its own answer from the round before.
    forgetful = (
        {"suffix_decoding_max_cached_requests": 0} if config.get("method") == "suffix" else {}
    )
    generator = Runtime().load(
        model,
        Config.of(backend="cpu", quantization=quantization, speculative_config=config | forgetful),
    )
    engine, speculator = generator.engine, generator.engine.speculator
    for name in names:
        ratios, tally = [], speculator.stats
        drafted, accepted = tally.drafted, sum(tally.accepted_at)
        for turn in range(rounds):
            seconds = {None: 0.0, speculator: 0.0}
            for prompts in TASKS[name]:
                answers = []
                for engine.speculator in list(seconds)[:: 1 if turn % 2 else -1]:
                    spent, tokens = decode(generator, prompts, name, temperature)
                    seconds[engine.speculator] += spent
                    answers.append(tokens)
                if answers[0] != answers[1]:
                    raise click.ClickException("speculation changed an answer")
            ratios.append(seconds[None] / seconds[speculator])
        click.echo(
            f"{name:7} {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); "
            f"{sum(tally.accepted_at) - accepted} of {tally.drafted - drafted} guesses were right"
        )


if __name__ == "__main__":
    main()
