"""`plancha chat`."""

import base64
import contextlib
import mimetypes
import re
import sys
from collections import abc
from collections.abc import Callable, Iterator
from typing import Any

import click
from click.core import ParameterSource

from plancha.cli.loading import load_generator
from plancha.cli.options import chat_flags
from plancha.cli.ps import DEFAULT_URL
from plancha.errors import PlanchaError
from plancha.files import user_path

Messages = list[dict[str, Any]]
# It gives an answer in pieces, each with the reason that it ended, if it has.
Speaker = Callable[[Messages], abc.Generator[tuple[str, str | None], None, None]]

# A model's output must not be able to steer the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HELP = """/clear       start afresh
/image FILE  send a picture with the next message
/bye         leave, as /exit and Ctrl-D do
/help        show this
Ctrl-C stops an answer."""


@click.command()
@click.option("--system-prompt", help="The conversation's first message.")
@click.option("--temperature", type=float, help="By default the model's own. 0 is greedy.")
@click.option("--max-tokens", type=click.IntRange(1), help="The most tokens in an answer.")
@click.option(
    "--image", "images", multiple=True, metavar="FILE", help="Goes with the first message."
)
@click.option("--url", help="Of a running server to use, in place of loading MODEL.")
@click.option(
    "--api-key", envvar="VLLM_API_KEY", show_envvar=True, help="If that server needs one."
)
@click.argument("model", default="")
@click.argument("prompt", required=False)
@chat_flags
def chat(
    system_prompt: str | None,
    temperature: float | None,
    max_tokens: int | None,
    images: tuple[str, ...],
    url: str | None,
    api_key: str | None,
    model: str,
    prompt: str | None,
    **options: Any,
) -> None:
    """Talk to MODEL (a Hub id, a folder or a GGUF file) in the terminal, or just ask it PROMPT.

    With no MODEL, it talks to the server on this machine's port 8000.
    """
    attached = list(map(_image_part, images))
    given = {"temperature": temperature, "max_tokens": max_tokens}
    sampling = {name: value for name, value in given.items() if value is not None}
    if url or not model:
        speak = _server(url or DEFAULT_URL, api_key, model, sampling, options)
    else:
        speak = _own_model(model, sampling, options)
    messages = opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    if prompt is not None:
        _answer(speak, [*opening, _question(attached, prompt)])
        return
    for line in _lines():
        if line == "/clear":
            messages, attached = opening, []
        elif line in ("/help", "/?"):
            click.echo(_HELP)
        elif re.fullmatch(r"/[a-z]+", line) and line != "/image":
            click.echo(f"There is no command {line}; /help lists them.", err=True)
        else:
            try:
                if line.partition(" ")[0] == "/image":
                    # A file that is dropped on a terminal arrives in quotes.
                    attached.append(_image_part(line.partition(" ")[2].strip(" '\"")))
                    continue
                asked, attached = [*messages, _question(attached, line)], []
                messages = [*asked, {"role": "assistant", "content": _answer(speak, asked)}]
            except PlanchaError as error:
                click.echo(f"Error: {error}", err=True)


def _image_part(name: str) -> dict[str, Any]:
    try:
        content = base64.b64encode(user_path(name).read_bytes()).decode()
    except OSError as error:
        raise PlanchaError(f"cannot read the image {name!r}: {error.strerror}") from error
    kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{content}"}}


def _question(images: list[dict[str, Any]], text: str) -> dict[str, Any]:
    return {
        "role": "user",
        "content": [*images, {"type": "text", "text": text}] if images else text,
    }


def _own_model(model: str, sampling: dict[str, Any], options: dict[str, Any]) -> Speaker:
    from plancha.engine.params import SamplingParams

    generator = load_generator(model, **options)
    generator.check_generates()
    settings: dict[str, Any] = {"max_tokens": None} | generator.defaults
    params = SamplingParams(**settings | sampling)

    def speak(messages: Messages) -> abc.Generator[tuple[str, str | None], None, None]:
        prompt = generator.encode(generator.render(messages), add_special_tokens=False)
        with contextlib.closing(generator.run(generator.prepare(prompt, params))) as deltas:
            for delta in deltas:
                yield delta.text, delta.finish_reason

    return speak


def _server(
    url: str, api_key: str | None, model: str, sampling: dict[str, Any], options: dict[str, Any]
) -> Speaker:
    from plancha.toolkit.endpoint import Endpoint

    for name in options:
        if click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise PlanchaError(f"--{name.replace('_', '-')} cannot be set on a running server")
    endpoint = Endpoint(url, api_key, model or None)

    def speak(messages: Messages) -> abc.Generator[tuple[str, str | None], None, None]:
        for event in endpoint.stream("/chat/completions", sampling | {"messages": messages}):
            match event:
                case {"choices": [{"delta": dict(delta)} as choice]}:
                    if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                        click.secho(_harmless(str(thought)), nl=False, err=True, dim=True)
                    yield str(delta.get("content") or ""), choice.get("finish_reason")

    return speak


def _lines() -> Iterator[str]:
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` editing and history)
        click.echo("/help lists the commands, and /bye leaves.")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " if is_interactive else "").strip()) not in ("/bye", "/exit"):
            if line:
                yield line


def _answer(speak: Speaker, messages: Messages) -> str:
    answer, ending = "", None
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(speak(messages)) as pieces:
        for text, reason in pieces:
            answer, ending = answer + text, reason
            click.echo(_harmless(text), nl=False)
    click.echo()
    if ending == "length":
        click.echo("[the answer was cut off at the token limit]", err=True)
    return answer


def _harmless(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)
