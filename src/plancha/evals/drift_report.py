"""Drift reports for the terminal, JSON, JUnit and HTML. The last drift is that of all workloads."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from jinja2 import Environment

from plancha.evals.drift import Change, Drift
from plancha.evals.intervals import span, wilson
from plancha.toolkit.display import print_table
from plancha.toolkit.tables import Json

_HEADINGS = [
    "Workload",
    "Compared",
    "Changed",
    "To wrong",
    "To right",
    "Reworded",
    "Flip rate",
    "95% interval",
    "Verdict",
]
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Drift</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.4 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; width: 100% }
th, td { border-bottom: 1px solid #ccc; padding: .4em; text-align: left; vertical-align: top }
.pairs { table-layout: fixed }
.pairs td { white-space: pre-wrap; overflow-wrap: anywhere }
.pairs div { max-height: 12em; overflow: auto }
small { color: #555; white-space: normal }
</style>
<h1>Drift</h1>
<table><tr>{% for each in headings %}<th>{{ each }}{% endfor %}
{% for row in rows %}<tr>{% for each in row %}<td>{{ each }}{% endfor %}{% endfor %}</table>
{% for title, group in groups if group %}
<h2>{{ title }}</h2>
<table class="pairs"><tr><th>Prompt<th>{{ names[0] }}<th>{{ names[1] }}
{% for each in group %}{% set fork = each.fork %}
<tr><td><div>{{ each.prompt }}</div><small>{{ each.workload }} {{ each.flip or "" }}
{%- if fork %}; token {{ fork.position }}: “{{ fork.before }}” became “{{ fork.after }}”
{%- if fork.gap is not none %}, {{ "%.3f"|format(fork.gap) }} nats behind{% endif %}{% endif -%}
</small><td>{{ each.before }}<td>{{ each.after }}</td>{% endfor %}</table>
{% endfor %}
"""


def print_drifts(drifts: Sequence[Drift], limit: float) -> None:
    print_table(f"The limit is a flip rate of {100 * limit:g}%.", _HEADINGS, _rows(drifts, limit))


def as_json(drifts: Sequence[Drift], limit: float) -> Json:
    def direction(drift: Drift, count: int) -> Json:
        return {"count": count, "interval": wilson(count, drift.compared)}

    summaries = [
        {
            "workload": each.workload,
            "compared": each.compared,
            "unanswered": each.unanswered,
            "changed": len(each.changes),
            "to_wrong": direction(each, each.count("to wrong")),
            "to_right": direction(each, each.count("to right")),
            "reworded": direction(each, each.count("reworded")),
            "net_change": (each.count("to right") - each.count("to wrong")) / (each.compared or 1),
            "flip_rate": each.rate,
            "interval": each.interval,
            "verdict": each.verdict(limit),
        }
        for each in drifts
    ]
    changes = list(map(_change, drifts[-1].changes))
    return {
        "max_flip_rate": limit,
        "workloads": summaries[:-1],
        "all": summaries[-1],
        "changes": changes,
    }


def as_junit(drifts: Sequence[Drift], limit: float) -> bytes:
    suite = ElementTree.Element("testsuite", name="drift", tests=str(len(drifts) - 1))
    for drift in drifts[:-1]:
        case = ElementTree.SubElement(
            suite, "testcase", classname="drift", name=_for_xml(drift.workload)
        )
        message = f"{drift.flips} of {drift.compared} flipped ({span(drift.interval)}): "
        message += drift.verdict(limit)
        if drift.rate > limit:
            flipped = (_change(each) for each in drift.changes if each.flip)
            lines = (
                f"{each['prompt']!r}: {each['before']!r} -> {each['after']!r}" for each in flipped
            )
            ElementTree.SubElement(case, "failure", message=message).text = _for_xml(
                "\n".join(lines)
            )
        elif drift.unanswered:
            ElementTree.SubElement(
                case, "error", message=f"{drift.unanswered} prompts have no answer"
            )
        ElementTree.SubElement(case, "system-out").text = message
    for kind in ("failure", "error"):
        suite.set(f"{kind}s", str(len(suite.findall(f"*/{kind}"))))
    return bytes(ElementTree.tostring(suite, "utf-8", xml_declaration=True))


def as_html(drifts: Sequence[Drift], limit: float, names: Sequence[str]) -> bytes:
    changes = list(map(_change, drifts[-1].changes))
    groups = [
        ("Flipped", [each for each in changes if each["flip"]]),
        ("Changed, with the same label", [each for each in changes if not each["flip"]]),
    ]
    page = Environment(autoescape=True).from_string(_PAGE)
    text = page.render(headings=_HEADINGS, rows=_rows(drifts, limit), groups=groups, names=names)
    return text.encode(errors="replace")


def _rows(drifts: Sequence[Drift], limit: float) -> list[list[str]]:
    return [
        [
            each.workload,
            *map(str, (each.compared, len(each.changes))),
            *map(str, (each.count("to wrong"), each.count("to right"), each.count("reworded"))),
            f"{each.rate:.1%}",
            span(each.interval),
            each.verdict(limit),
        ]
        for each in drifts
    ]


def _change(change: Change) -> Json:
    return {
        "index": change.index,
        "workload": change.before.prompt.workload,
        "prompt": change.before.prompt.prompt,
        "before": change.before.reply.text,
        "after": change.after.reply.text,
        "flip": change.flip,
        "fork": change.fork and change.fork._asdict(),
        "shift": change.shift,
    }


def _for_xml(text: str) -> str:
    """The text, rid of characters that XML cannot hold even when escaped."""
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
