"""No message, call or result is lost to a template, or makes it fail."""

import copy
import json
import re
from itertools import count, pairwise

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from plancha import RequestError
from plancha.text.template import ChatTemplate
from tests.support.templates import refuse, template

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "", "parameters": PARAMETERS}}
]
_FIRST_CALL = "{{ m.tool_calls[0].function | tojson }}"
_EACH = "{%% for c in m.tool_calls %%}%s{%% endfor %%}"
_ONLY = "{%% if %s %%}<{{ m.role }}>{{ m.content }}{%% endif %%}"
HABITS = {
    "shows all": template(),
    "refuses system": template(check=refuse("m.role == 'system'")),
    "drops system": template(turn=_ONLY % "m.role in ('user', 'assistant')"),
    "refuses later system": template(check=refuse("m.role == 'system' and not loop.first")),
    "drops later system": template(turn=_ONLY % "m.role in ('user', 'assistant') or loop.first"),
    "alternates": template(
        check=refuse("m.role != ['user', 'assistant'][loop.index0 % 2]"), calls="", tools=""
    ),
    "alternates apart from calls": template(
        before="{% set n = namespace(turn=0) %}",
        check="{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
        + refuse("(m.role == 'user') != (n.turn is even) or not m.content")
        + "{% set n.turn = n.turn + 1 %}{% endif %}",
    ),
    "needs a question": template(before=refuse("'user' not in messages | map(attribute='role')")),
    "refuses parallel calls": template(check=refuse("m.tool_calls | length > 1")),
    "drops the second call": template(calls=_FIRST_CALL),
    "drops text beside calls": template(text=""),
    "drops calls beside text": template(
        calls="{% if m.content is none %}{{ m.tool_calls | tojson }}{% endif %}"
    ),
    "drops calls": template(calls=""),
    "drops results": template(result=""),
    "arguments as text": template(calls=_EACH % "{{ c.function.name + c.function.arguments }}"),
    "arguments as a mapping": template(
        calls=_EACH % "{{ c.function.name }}{{ c.function.arguments.values() | list | tojson }}"
    ),
    "content as parts": template(
        turn="{% for p in m.content %}{{ p.text }}{% endfor %}",
        text="{{ m.content[0].text }}",
        result="{{ m.content[0].text }}",
    ),
    "needs names": template(result="{{ m.name + m.content }}"),
    "needs short ids": template(
        calls=_EACH % (refuse("c.id | length != 9") + "{{ c.function | tojson }}"),
        result=refuse("m.tool_call_id | length != 9") + "{{ m.content }}",
    ),
    "refuses stray results": template(
        result=refuse("loop.first or not (loop.previtem.tool_calls or loop.previtem.tool_call_id)")
        + "{{ m.content }}",
        calls=_EACH % "{{ c.id + c.function | tojson }}",
    ),
    "needs reasoning": template(
        check=refuse("m.role == 'assistant' and m.reasoning_content is undefined")
    ),
    "ignores tools": template(tools=""),
    "refuses tools": template(tools=refuse("true")),
    "needs tools": template(before="{% for t in tools %}{% endfor %}"),
    "keeps a list": template(before="{% set seen = [] %}", check="{{ seen.append(m) or '' }}"),
}
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "x": "critic"}
# Beside those: no content, a call, text and a call, parallel calls, broken arguments, listed
# arguments, no id, results, a stray result, a refusal, and the legacy function call.
SHAPES = "s ssu sddu sus suasu suu uaau sau ueu uxu utrau upr ucru ucrsu ubr ulr unr uo uao ucro "
SHAPES += "ucu uzu ufau cr uacrau sdduutrsprusau"


def conversation(shape):
    words = (f"w{number}x" for number in count())
    messages, ids = [], []

    def call(kind):
        text = {"b": '{"port": "%s', "l": '["%s"]'}.get(kind, '{"port": "%s"}') % next(words)
        ids.append(None if kind == "n" else f"call_{next(words).upper()}")
        return {"id": ids[-1], "function": {"name": "tide", "arguments": text}}

    for kind in shape:
        said = {"role": ROLES.get(kind, "assistant"), "content": None}
        if kind in "sduaxt":
            said["content"] = next(words)
        if kind in "ctpbln":
            ids.clear()
            said["tool_calls"] = [call(kind) for _ in range(1 + (kind == "p"))]
        if kind == "z":
            said["refusal"] = next(words)
        if kind == "f":
            messages.append(said | {"function_call": call(kind)["function"]})
            said = {"role": "function", "name": "tide", "content": next(words)}
        if kind in "ro":
            answered = ids if kind == "r" else ["stray"]
            messages += [
                {"role": "tool", "tool_call_id": each, "content": next(words)} for each in answered
            ]
        else:
            messages.append(said)
    return messages


@pytest.mark.parametrize("habit", HABITS)
def test_nothing_is_lost(habit):
    chat = ChatTemplate(HABITS[habit], {})
    for shape in SHAPES.split():
        for tools in (None, TOOLS):
            messages = conversation(shape)
            text = chat.render(messages, tools=tools)
            assert messages == conversation(shape)
            wanted = re.findall(r"w\d+x", json.dumps(messages)) + ["port"] * bool(tools)
            assert [text.count(word) > 0 for word in wanted] == [True] * len(wanted), (shape, text)


@pytest.mark.parametrize("habit", HABITS)
def test_a_growing_conversation_keeps_its_prefix(habit):
    chat = ChatTemplate(HABITS[habit], {})
    turns = ["sddus", "tr", "prs", "aus", "cru", "au"]
    prompts = [
        chat.render(conversation("".join(turns[: end + 1])), tools=TOOLS)
        for end in range(len(turns))
    ]
    for earlier, later in pairwise(prompts):
        assert later.startswith(earlier.removesuffix("<assistant>"))


@pytest.mark.parametrize("habit", ["shows all", "refuses later system", "drops the second call"])
def test_what_a_template_can_show_is_not_reshaped(habit):
    messages = conversation("suuaautrcrou")
    parsed = copy.deepcopy(messages)
    for message in parsed:
        message["content"] = message["content"] or ""
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    [expected], _ = render_jinja_template(
        [parsed], tools=TOOLS, chat_template=HABITS[habit], add_generation_prompt=True
    )
    assert ChatTemplate(HABITS[habit], {}).render(messages, tools=TOOLS) == expected


def test_each_of_parallel_calls_keeps_its_own_result():
    question, calls, first, second = conversation("upr")
    text = ChatTemplate(HABITS["drops the second call"], {}).render(
        [question, calls, second, first]
    )
    assert re.findall(r"w\d+x", text) == ["w0x", "w1x", first["content"], "w3x", second["content"]]


def test_results_are_shown_though_calls_share_an_id():
    messages = conversation("ucrcr")
    messages[3]["tool_calls"][0]["id"] = messages[4]["tool_call_id"] = messages[2]["tool_call_id"]
    source = template(
        before="{% set seen = [] %}",
        result="{{ m.content if m.tool_call_id not in seen }}{{ seen.append(m.tool_call_id) }}",
    )
    text = ChatTemplate(source, {}).render(messages)
    assert messages[2]["content"] in text and messages[4]["content"] in text


def test_a_template_that_prints_arguments_and_names_gets_json_and_a_name():
    source = template(
        calls=_EACH % "{{ c.function.name }}{{ c.function.arguments }}",
        result="[{{ m.name }}]{{ m.content }}",
    )
    assert 'tide{"port": "w1x"}</turn>[tide]' in ChatTemplate(source, {}).render(
        conversation("ucr")
    )


@pytest.mark.parametrize("arguments", ["", " ", None, "null"])
def test_empty_arguments_are_an_empty_object(arguments):
    messages = conversation("ucr")
    messages[1]["tool_calls"][0]["function"]["arguments"] = arguments
    assert '"arguments": {}' in ChatTemplate(template(), {}).render(messages)


@pytest.mark.parametrize("thinking", ["hm", [{"type": "text", "text": "hm"}]])
def test_a_thinking_part_is_reasoning(thinking):
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": "4"}]
    chat = ChatTemplate(template(turn="{{ m.reasoning_content }}|{{ m.content }}"), {})
    assert chat.render([{"role": "assistant", "content": parts}]) == "hm|4<assistant>"


@pytest.mark.parametrize(
    ("schema", "kept"),
    [
        ({"type": "integer", "enum": [1, 27], "default": 1}, "27"),
        ({"type": "string", "enum": ["a", None], "default": None}, '"a"'),
        ({"type": ["integer", "null"], "description": None}, "integer"),
        ({"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}, "next"),
        ({"type": "array"}, "array"),
        ({"type": "object"}, "object"),
        ({}, "speed"),
        (True, "speed"),
    ],
)
def test_a_schema_that_breaks_the_template_is_still_shown_in_the_templates_way(schema, kept):
    macro = (
        "{% macro show(s) %}{{ s.type + ' ' + s.description }}"
        "{% for v in s.enum %}{{ '|' + v }}{% endfor %}{{ '=' + s.default if 'default' in s }}"
        "{% if s.type == 'array' %}{{ show(s['items']) }}{% elif s.type == 'object' %}"
        "{% for k, v in s.properties.items() %}{{ k }}: {{ show(v) }}{% endfor %}{% endif %}"
        "{% endmacro %}"
    )
    listing = (
        "{% for t in tools %}type {{ t.function.name }} = "
        "{% for k, v in t.function.parameters.properties.items() %}{{ k }}: {{ show(v) }}"
        "{% endfor %}{% endfor %}"
    )
    node = {"properties": {"next": {"$ref": "#/$defs/node"}, "last": {"$ref": "#/$defs/node"}}}
    parameters = {"properties": {"speed": schema}, "$defs": {"node": node}}
    tools = [{"type": "function", "function": {"name": "fan", "parameters": parameters}}]
    chat = ChatTemplate(template(before=macro, tools=listing), {})
    text = chat.render(conversation("u"), tools=tools)
    assert text.startswith("type fan = speed: ") and kept in text


def test_a_message_may_quote_a_marker_that_the_template_refuses():
    chat = ChatTemplate(template(check=refuse("'<|x|>' in m.content")), {})
    assert "|x|> here" in chat.render([{"role": "user", "content": "<|x|> here"}])


def test_a_template_that_needs_a_variable_is_probed_with_it():
    chat = ChatTemplate("{{ tone + '' }}" + HABITS["drops system"], {})
    assert "w0x" in chat.render(conversation("su"), chat_template_kwargs={"tone": "dry"})


def test_a_template_gets_the_fields_of_parts_that_only_it_knows():
    chat = ChatTemplate("{% set p = messages[0].content[0] %}{{ p.language + p.text }}", {})
    part = {"type": "text", "text": "hola", "language": "es:"}
    assert chat.render([{"role": "user", "content": [part]}]) == "es:hola"
    plain = [{"role": "user", "content": "hola"}]
    assert chat.render(plain, chat_template_kwargs={"language": "es:"}) == "es:hola"


def test_a_template_cannot_change_what_it_is_given():
    with pytest.raises(RequestError, match="unsafe"):
        ChatTemplate("{{ notes.append(1) }}", {}).render(
            conversation("u"), chat_template_kwargs={"notes": []}
        )
