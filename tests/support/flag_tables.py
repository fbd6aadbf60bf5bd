"""The tables of flags in the manual. `python -m tests.support.flag_tables` rewrites them."""

import re
from collections import defaultdict
from pathlib import Path

import click

from plancha.cli import plancha
from plancha.cli.options import FIELDS, default_of

PAGE = Path(__file__).parents[2] / "docs/serving.md"
COMMANDS = ["serve", "chat", "tune", "bench profile", "kv calibrate"]
SHOWN = {"kv calibrate": "kv"}  # `kv compare` has the same
TABLES = re.compile(r"(?<=<!-- flags: made from the configs -->\n).*(?=<!-- flags end -->)", re.S)


def parameters_of(words):
    command = plancha
    for word in words.split():
        command = command.get_command(click.Context(command), word)
    return {each.name for each in command.params}


def default_text(field):
    default = default_of(field)
    if text := field.metadata["flag"].default_text:
        return text
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, int | float):
        return f"{default:g}"
    return f"`{default}`" if default else "none"


def row(field):
    about, name = field.metadata["flag"], field.name.replace("_", "-")
    flags = [f"--{name}", about.short, default_of(field) is True and f"--no-{name}"]
    meaning = [about.help]
    values = about.choices or (about.metavar or "").split("|")
    if len(values) > 1 and not about.parse:
        meaning.append(f"One of {', '.join(f'`{each}`' for each in values)}.")
    if about.variable:
        meaning.append(f"Or set `{about.variable}`.")
    if about.page:
        meaning.append(f"[More]({about.page.removeprefix(PAGE.name)})")
    shown = ", ".join(f"`{each}`" for each in flags if each)
    return f"| {shown} | {default_text(field)} | {' '.join(meaning)} |\n"


def tables():
    """One for each set of commands that have flags in common, the widest first."""
    parameters, rows = {each: parameters_of(each) for each in COMMANDS}, defaultdict(str)
    for name, field in FIELDS.items():
        rows[tuple(each for each in COMMANDS if name in parameters[each])] += row(field)
    for commands in sorted(rows, key=len, reverse=True):
        *others, last = (f"`{SHOWN.get(each, each)}`" for each in commands)
        heading = f"{', '.join(others)} and {last}" if others else last
        yield f"| Flag of {heading} | Default | Meaning |\n|---|---|---|\n{rows[commands]}"


def fresh_page():
    before, after = TABLES.split(PAGE.read_text())
    return "\n".join([before, *tables(), after])


if __name__ == "__main__":
    PAGE.write_text(fresh_page())
