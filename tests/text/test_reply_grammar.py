"""A model with random weights calls tools, and stops thinking, only when it is made to."""

import json
from functools import partial
from itertools import groupby
from operator import itemgetter

import jsonschema
import pytest

from plancha import RequestError, SamplingParams, StructuredOutputsParams
from plancha.text import dialects
from plancha.text.dialects import MARKER, Dialect
from plancha.text.reply_parser import ReplyParser
from plancha.text.template import ChatTemplate
from plancha.text.tokenizer import Tokenizer
from plancha.text.tools import Function, ReplyForm
from tests.support.loading import load_generator
from tests.support.models import byte_tokenizer
from tests.support.templates import NOTATIONS

SCHEMA = {
    "type": "object",
    "properties": {"floor": {"$ref": "#/$defs/floor"}},
    "$defs": {"floor": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["floor"],
    "additionalProperties": False,
}
FUNCTIONS = {"room": Function("room", SCHEMA, True), "rooms": Function("rooms", {}, False)}
DIALECTS = {
    "hermes": Dialect(dialects.THINK_TAGS, dialects.HERMES),
    "llama": Dialect(None, dialects.LLAMA),
    "mistral_list": Dialect(None, dialects.MISTRAL_LIST),
    "mistral_args": Dialect(dialects.MISTRAL_THINKING, dialects.MISTRAL_ARGS),
    "phi": Dialect(None, dialects.PHI),
    "harmony": Dialect(dialects.HARMONY_THINKING, dialects.HARMONY),
    "qwen": Dialect(dialects.THINK_TAGS, dialects.QWEN_TAGS),
    "gemma": Dialect(dialects.GEMMA_THINKING, dialects.GEMMA),
    "lfm": Dialect(None, dialects.LFM),
    "keys": ChatTemplate(NOTATIONS["keys and values"], {}).dialect,
    "tags": ChatTemplate(NOTATIONS["attributes"], {}).dialect,
}


@pytest.fixture(scope="module", params=["markers as text", "markers as special tokens"])
def generator(request, tiny_model):
    generator = load_generator(tiny_model)
    if "special" in request.param:
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens(sorted(set(MARKER.findall(repr(DIALECTS)))))
        generator.tokenizer = Tokenizer(tokenizer)
    return generator


def replies(generator, structured=None, liked="", **form):
    bias = dict.fromkeys(generator.encode(liked, add_special_tokens=False), 100) | {1: 3}
    params = SamplingParams(
        n=6, seed=0, max_tokens=900, structured_outputs=structured, logit_bias=bias
    )
    found = {choice: [] for choice in generator.prepare([5], params, form=ReplyForm(**form))}
    for delta in generator.run(list(found)):
        assert delta.finish_reason in (None, "stop")
        for kind, text in delta.parts:
            blocks = found[delta.choice]
            if kind == "call" or not blocks or blocks[-1][0] != kind:
                blocks.append([kind, ""])
            blocks[-1][1] += text
    return list(found.values())


def is_allowed(generator, params, form, text):
    constraint = generator.prepare([5], params, form=form)[0].request.constraint
    for token in [*generator.encode(text, add_special_tokens=False), 1]:
        if not constraint.allowed()[token // 8] >> token % 8 & 1:
            return False
        constraint.accept(token)
    return True


def checked_calls(blocks):
    rest = [block for block in blocks if block[0] != "reasoning"]
    assert [kind for kind, _ in rest] == ["call", "arguments"] * (len(rest) // 2)
    for (_, name), (_, arguments) in zip(rest[::2], rest[1::2], strict=True):
        jsonschema.validate(json.loads(arguments), SCHEMA if name == "room" else {"const": {}})
    return [name for _, name in rest[::2]]


@pytest.mark.parametrize(
    ("family", "parallel"),
    [*((each, True) for each in DIALECTS), ("hermes", False), ("phi", False)],
)
def test_a_required_call_is_made_in_the_familys_notation(generator, family, parallel):
    form = {"functions": FUNCTIONS, "must_call": True, "parallel": parallel, "thinking_budget": 8}
    calls = [
        checked_calls(each)
        for each in replies(generator, dialect=DIALECTS[family], start="before", **form)
    ]
    assert all(calls) and (parallel or max(map(len, calls)) == 1)


BOOKING = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 9},
        "size": {"type": "string", "enum": ["single", "double"]},
        "note": {"type": ["string", "null"]},
        "late": {"type": "boolean"},
        "beds": {"type": "array", "items": {"$ref": "#/$defs/bed"}},
    },
    "$defs": {"bed": {"type": "object", "properties": {"side": {"type": "string"}}}},
    "required": ["name", "late"],
    "additionalProperties": False,
}
BOOKED = {"name": 'a"\nb', "size": "double", "late": True, "beds": [{"side": "left"}]}
WRITTEN = {
    "qwen": '<tool_call>\n<function=book>\n<parameter=name>\na"\nb\n</parameter>'
    "\n<parameter=size>\ndouble\n</parameter>\n<parameter=late>\ntrue\n</parameter>"
    '\n<parameter=beds>\n[{"side": "left"}]\n</parameter>\n</function>\n</tool_call>',
    "keys": '<tool_call>book<key>name</key><value>a"\nb</value><key>size</key><value>double</value>'
    '<key>late</key><value>true</value><key>beds</key><value>[{"side": "left"}]</value>'
    "</tool_call>",
    "gemma": '<|tool_call>call:book{beds:[{side:<|"|>left<|"|>}],late:true,name:<|"|>a"\nb<|"|>,'
    'size:<|"|>double<|"|>}<tool_call|>',
    "lfm": '<|tool_call_start|>[book(name="a\\"\\nb", size="double", late=True, '
    'beds=[{"side": "left"}])]<|tool_call_end|>',
}


def booking_form(family, schema=BOOKING):
    functions = {"book": Function("book", schema, True)}
    return {
        "dialect": DIALECTS[family],
        "start": "answer",
        "functions": functions,
        "must_call": True,
    }


@pytest.mark.parametrize("family", WRITTEN)
def test_a_forced_calls_arguments_are_in_the_models_own_notation(generator, family):
    form, text = ReplyForm(**booking_form(family)), WRITTEN[family]
    assert is_allowed(generator, SamplingParams(), form, text)
    assert json.loads(ReplyParser(form).feed(text, final=True)[1].text) == BOOKED
    for right, wrong in (
        ("double", "triple"),
        ("nb" if family == "lfm" else "\nb", "b" * 9),
        ("late", "soon"),
    ):
        assert not is_allowed(generator, SamplingParams(), form, text.replace(right, wrong))


@pytest.mark.parametrize("family", WRITTEN)
@pytest.mark.parametrize("name", [{"maxLength": 9}, {"pattern": "^[a-c]{3}$"}])
def test_whatever_a_notation_lets_a_model_write_fits_the_schema(generator, family, name):
    own = {"name": {"type": "string"} | name, "floor": SCHEMA["$defs"]["floor"]}
    schema = BOOKING | {
        "properties": own | {key: BOOKING["properties"][key] for key in ("size", "late")}
    }
    for (_, called), (_, arguments) in replies(
        generator, **booking_form(family, schema), parallel=False
    ):
        assert called == "book"
        jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize("family", ["hermes", "mistral_args"])
def test_a_schema_applies_only_after_the_reasoning(generator, family):
    structured = StructuredOutputsParams(json=SCHEMA)
    form = {"dialect": DIALECTS[family], "start": "thinking", "thinking_budget": 12}
    for reasoning, answer in replies(generator, structured, liked="x", **form):
        assert reasoning == ["reasoning", "x" * 12]
        jsonschema.validate(json.loads(answer[1]), SCHEMA)


def test_harmony_wraps_a_constrained_answer_in_its_final_channel(generator):
    structured = StructuredOutputsParams(choice=["yes"])
    found = replies(
        generator, structured, dialect=DIALECTS["harmony"], start="before", thinking_budget=4
    )
    assert all(blocks[-1] == ["content", "yes"] for blocks in found)


@pytest.mark.parametrize("family", DIALECTS)
def test_a_strict_tool_leaves_talk_free_but_holds_a_call_to_its_schema(generator, family):
    dialect = DIALECTS[family]

    form = ReplyForm(dialect=dialect, start="before", functions=FUNCTIONS)
    accepts = partial(is_allowed, generator, SamplingParams(), form)
    assert accepts(dialects.HARMONY_ANSWER * (family == "harmony") + "Hello there.")
    assert accepts(dialect.calls.write([("room", '{"floor": 3}')]))
    assert not accepts(dialect.calls.write([("room", '{"floor": 30}')]))
    assert not accepts(dialect.calls.write([("attic", "{}")]))


@pytest.mark.parametrize(
    ("family", "schema", "answer"),
    [
        *((family, {"type": "object"}, '{"name": "room"}') for family in DIALECTS),
        ("llama", {"type": "object"}, '{"nap": {"name": "rooms", "parameters": {}}}'),
        ("llama", {"properties": {"name": {"enum": ["roomy"]}}}, '{"name": "roomy"}'),
        ("llama", {"properties": {"n": {"type": "integer"}}, "required": ["n"]}, '{"n": 1}'),
        ("mistral_list", {"type": "array"}, "[true]"),
        ("phi", {"type": "boolean"}, "false"),
        ("phi", {"type": "string"}, '"functools[rooms()]"'),
    ],
)
def test_with_tools_and_a_format_the_model_can_do_either(generator, family, schema, answer):
    dialect = DIALECTS[family]
    form = ReplyForm(dialect=dialect, start="before", functions=FUNCTIONS)
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=schema))
    lead = dialects.HARMONY_ANSWER * (family == "harmony")
    replies = {
        lead + answer: [("content", answer)],
        dialect.calls.write([("room", '{"floor": 3}')]): [
            ("call", "room"),
            ("arguments", '{"floor": 3}'),
        ],
    }
    for text, parts in replies.items():
        assert is_allowed(generator, params, form, text)
        found = ReplyParser(form, expects_json=True).feed(text, final=True)
        assert [(k, "".join(p.text for p in g)) for k, g in groupby(found, itemgetter(0))] == parts
    assert not is_allowed(generator, params, form, lead + "Hello.")


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(generator):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}

    def prepare(strict):
        functions = {"f": Function("f", schema, strict)}
        form = ReplyForm(
            dialect=DIALECTS["llama"], start="answer", functions=functions, must_call=True
        )
        return generator.prepare([5], SamplingParams(), form=form)

    assert prepare(strict=False)
    with pytest.raises(RequestError, match="uniqueItems"):
        prepare(strict=True)
