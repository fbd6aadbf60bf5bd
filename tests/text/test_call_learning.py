"""Calls are read in whatever notation the template writes them."""

import json

import pytest

from plancha.text import dialects
from plancha.text.reply_parser import ReplyParser
from plancha.text.template import ChatTemplate
from plancha.text.tools import ReplyForm, read_functions
from tests.support.templates import NOTATIONS, template

PROPERTIES = {"q": {"type": "string"}, "n": {"type": "integer"}, "l": {"type": "array"}}
TOOLS = [
    {"function": {"name": "find", "parameters": {"properties": PROPERTIES}}},
    {"function": {"name": "find.all"}},
]
CALLS = [("find", {"q": "90210", "n": 3, "l": ["a", 1]}), ("find.all", {}), ("find", {"q": "a\nb"})]


def read(chat, text, **options):
    form = ReplyForm(dialect=chat.dialect, start="answer", functions=read_functions(TOOLS))
    parts = ReplyParser(form).feed(text, final=True, **options)
    names, arguments, content = (
        [text for kind, text in parts if kind == each] for each in ("call", "arguments", "content")
    )
    return "".join(content), list(zip(names, map(json.loads, arguments), strict=True))


@pytest.mark.parametrize("notation", NOTATIONS)
def test_what_the_template_writes_is_read_back(notation):
    chat = ChatTemplate(NOTATIONS[notation], {})
    calls = [{"id": "c7", "function": {"name": name, "arguments": each}} for name, each in CALLS]
    message = {"role": "assistant", "content": "So.", "tool_calls": calls}
    text = chat.render([message], add_generation_prompt=False)
    text = text.removeprefix("<assistant>").removesuffix("</turn>")
    assert read(chat, text) == ("So.", CALLS)
    for end in range(len(text)):
        _, found = read(chat, text[:end], is_cut=True)
        assert found == CALLS[: len(found)], text[:end]

    forced = chat.dialect.calls.write([(name, json.dumps(each)) for name, each in CALLS])
    assert read(chat, forced) == ("", CALLS)


def test_a_known_notation_or_a_named_parser_is_kept():
    assert ChatTemplate(template(), {}).dialect.calls is dialects.HERMES
    named = ChatTemplate(NOTATIONS["sections"], {}).changed(None, "llama3_json")
    assert named.dialect.calls is dialects.LLAMA
