"""Every name that the manual shows exists. Programs that follow the manual depend on them."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import click
import httpx
import pytest

import plancha
from plancha.cli import plancha as command_line
from plancha.cli.other_servers import translate
from tests.support.servers import launched, scrape

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
MANUAL = "\n".join(PAGES.values()).replace("\\\n", " ")
# Those of the other programs that the manual runs.
OTHERS_FLAGS = """
    --build-arg --cb-failure-threshold --cb-timeout-duration-secs --decode --fp8-as-q8
    --forbid-skips --from-file --fuse-gate-up-exps --fuse-qkv --gpus --group-add
    --health-check-interval-secs --health-failure-threshold --init --mistral-format --now --peer
    --policy --prefill --retry-max-retries --reuse-values --tests --tiny --vllm-pd-disaggregation
    --worker-urls
"""


def commands(command=command_line, path=()):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), (*path, name))


def flags_of(command):
    return {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}


def flags_in(text):
    return set(re.findall(r"(?<![\w#-])--[a-z][a-z0-9-]*", text))


def table(page, heading):
    """The cells of each row of the table whose first column has this heading."""
    [rows] = re.findall(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", PAGES[page], re.MULTILINE)
    return [row.strip("| ").split(" | ") for row in rows.splitlines()]


def names_in(cell):
    return re.findall(r"`(\w+)", cell)


COMMANDS = dict(commands())


def is_another_server_s(flag):
    serve = COMMANDS["serve",]
    options = [each for each in serve.params if isinstance(each, click.Option)]
    try:
        return flag not in translate(["--model-id", "model", flag, "1"], options)
    except plancha.PlanchaError:  # it is known, but not with that value
        return True


def test_commands_and_the_flags_that_they_are_shown_with():
    lines = re.findall(r"(?:^|`|bin/)plancha ((?:[a-z][a-z-]* ?)+)([^`#\n]*)", MANUAL, re.MULTILINE)
    assert len(lines) > 30
    for words, rest in lines:
        path = tuple(words.split())
        path = path[: 1 + isinstance(COMMANDS.get(path[:1]), click.Group)]
        assert path in COMMANDS
        unknown = flags_in(rest) - flags_of(COMMANDS[path])
        assert unknown <= ({"--config"} if path == ("serve",) else set()), words + rest


def test_flags():
    own = set().union(*map(flags_of, COMMANDS.values()), {"--help"})
    unknown = {flag for flag in flags_in(MANUAL) - own if not is_another_server_s(flag)}
    assert unknown <= flags_in(OTHERS_FLAGS)
    assert not is_another_server_s("--no-such-flag")


def test_python_names():
    imported = re.findall(r"^from plancha import (.*)", MANUAL, re.MULTILINE)
    for name in {name for line in imported for name in line.split(", ")} | {*plancha.__all__}:
        assert getattr(plancha, name)
    for call, _ in table("python-api.md", "Method"):
        name, arguments = re.fullmatch(r"`(\w+)\((.*)\)`", call).groups()
        shown = set(re.findall(r"(?:^|, )(\w+)", arguments))
        assert shown <= inspect.signature(getattr(plancha.LLM, name)).parameters.keys()
    fields = {names_in(name)[0]: cell for name, cell in table("python-api.md", "Class")}
    fields["SamplingParams"] = " ".join(row[0] for row in table("python-api.md", "Field"))
    for name, cell in fields.items():
        assert {*names_in(cell)} <= {
            each.name for each in dataclasses.fields(getattr(plancha, name))
        }


@pytest.fixture(scope="module")
def url(tiny_model):
    switches = ["--enable-dev-routes", "--enable-tokenizer-info-endpoint"]
    switches += ["--allow-runtime-lora-updating", "--speculative-config.method", "ngram"]
    with launched(tiny_model, *switches, "--memory-budget", "2G") as (url, _, _):
        httpx.post(f"{url}/v1/completions", json={"prompt": "a"})  # for the metrics by key
        yield url


def test_routes(url):
    routes = set()
    for cell in re.findall(r"`(?:GET|POST) /[^`]*`(?:, `/[^`]*`)*", MANUAL):
        routes |= {(cell[1:].split()[0], path) for path in re.findall(r"[ `](/[^` ?]*)", cell)}
    assert len(routes) > 25

    def is_served(method, path):
        reply = httpx.request(method, url + path.replace("{id}", "x"), json={})
        return reply.status_code != 405 and "Not Found" not in reply.text

    assert [route for route in routes if not is_served(*route)] == []
    assert not is_served("GET", "/v1/nothing")


def test_metrics(url):
    shown = set(re.findall(r"\b(?:vllm|plancha):(\w+)", MANUAL))
    for _, cell in table("operations.md", "Kind"):
        cell = re.sub(r"\(.*?\)|and the like.*|`plancha:.*", "", cell)
        shown |= set(names_in(cell))
    served = {re.sub(r"^plancha:|_(count|sum|bucket)$", "", name) for name in scrape(url)}
    served |= {re.sub(r"_(total|seconds)\w*$", "", name) for name in served}
    assert len(shown) > 30
    assert shown - served == set()


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(path):
    """Those that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\((?!http)(.*?)\)", prose(page))
    ]
    assert len(links) > 100
    assert [(page.name, link) for page, link in links if not resolves(page, link)] == []
    assert not resolves(ROOT / "README.md", "docs/serving.md#no-such-heading")


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES["README.md"], re.MULTILINE)
    assert {*listed, "README.md"} == PAGES.keys()


def test_source_files():
    pages = "".join(PAGES[name] for name in ("architecture.md", "determinism.md", "developing.md"))
    paths = set(re.findall(r"`(\w+/[\w/]+\.(?:py|h|cpp))`", pages))
    homes = [ROOT / home for home in ("", "src/plancha", "csrc", "tests")]
    assert len(paths) > 30
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []


def test_error_messages():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("src/plancha/**/*.py")]
    constants = (node for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant)
    said = "\n".join(str(node.value) for node in constants)
    messages = re.findall(r"^\| `(.*?)` \|", PAGES["troubleshooting.md"], re.MULTILINE)
    assert len(messages) > 25
    parts = [part.strip() for message in messages for part in message.split("...")]
    assert [part for part in parts if part not in said] == []
