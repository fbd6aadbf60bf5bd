"""Replies in each family's notation, whole, in two pieces and a character at a time."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plancha.text.dialects import Dialect
from plancha.text.reply_parser import ReplyParser
from plancha.text.tools import ReplyForm, read_functions

PROPERTIES = {"q": {"type": "string"}, "n": {"type": "integer"}}
FUNCTIONS = read_functions(
    [
        {"function": {"name": "find", "parameters": {"properties": PROPERTIES}}},
        {"function": {"name": "rooms"}},
    ]
)
SIGNS = {
    "hermes": "<tool_call><think>",
    "llama": "ipython",
    "mistral": "[TOOL_CALLS][THINK]",
    "harmony": "<|channel|>",
}
AWKWARD = {"q": 'a}"b\\</tool_call>🦩', "n": [1, {"m": None}]}
JSON = json.dumps(AWKWARD, ensure_ascii=False)
FIND, ROOMS = ("find", AWKWARD), ("rooms", {})


def parse(family, pieces, start="before", functions=FUNCTIONS, is_cut=False, **form):
    dialect = (
        Dialect.choose("", "phi4_mini_json") if family == "phi" else Dialect.choose(SIGNS[family])
    )
    parser = ReplyParser(ReplyForm(dialect=dialect, start=start, functions=functions, **form))
    blocks = []
    for index, piece in enumerate(pieces):
        for kind, text in parser.feed(piece, final=index == len(pieces) - 1, is_cut=is_cut):
            if kind == "call" or not blocks or blocks[-1][0] != kind:
                blocks.append([kind, ""])
            blocks[-1][1] += text
    return blocks


def summary(family, text, **form):
    blocks = parse(family, [text], **form)
    for cut in range(0, len(text) + 1, len(text) // 12 + 1):
        assert parse(family, [text[:cut], text[cut:]], **form) == blocks
    assert parse(family, [*text, ""], **form) == blocks

    def of(wanted):
        return [text for kind, text in blocks if kind == wanted]

    calls = list(zip(of("call"), map(json.loads, of("arguments")), strict=True))
    return "".join(of("reasoning")), "".join(of("content")), calls


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        (
            "hermes",
            f"<think>\nhm\n</think>\n\nOne moment.\n"
            f'<tool_call>\n{{"name": "find", "arguments": {JSON}}}\n</tool_call>\n'
            '<tool_call>\n{"name": "rooms"}\n</tool_call>\nDone.',
            ("hm", "One moment.\nDone.", [FIND, ROOMS]),
        ),
        (
            "hermes",
            f'<tool_call>{{"arguments": {JSON}, "name": "find"}}</tool_call>\n',
            ("", "", [FIND]),
        ),
        (
            "hermes",
            f'<tool_call>{{"name": "find", "arguments": {json.dumps(JSON)}}}',
            ("", "", [FIND]),
        ),
        (
            "hermes",
            '<tool_call>[{"name": "rooms", "arguments": null}, {"name":"rooms"}]</tool_call>',
            ("", "", [ROOMS] * 2),
        ),
        (
            "hermes",
            "<tool_call>\n<function=find>\n<parameter=q>\n12\n</parameter>\n<parameter=n>\n12\n"
            "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=rooms>\n</function>\n</tool_call>",
            ("", "", [("find", {"q": "12", "n": 12}), ROOMS]),
        ),
        ("hermes", "<think>\n\n</think>\n\n4", ("", "4", [])),
        ("hermes", "<think>cut off </thi", ("cut off </thi", "", [])),
        (
            "llama",
            f'{{"name": "find", "parameters": {JSON}}}; {{"name": "rooms"}}',
            ("", "", [FIND, ROOMS]),
        ),
        (
            "llama",
            '<|python_tag|>{"type": "function", "name": "rooms", "parameters": {}}',
            ("", "", [ROOMS]),
        ),
        (
            "llama",
            "[find(q='a)', n=[true, -1]), rooms()]",
            ("", "", [("find", {"q": "a)", "n": [True, -1]}), ROOMS]),
        ),
        (
            "mistral",
            f'[TOOL_CALLS] [{{"name": "find", "arguments": {JSON}, "id": "a"}},'
            f'{{"name": "rooms"}}]',
            ("", "", [FIND, ROOMS]),
        ),
        (
            "mistral",
            f"[THINK]hm[/THINK]So.[TOOL_CALLS]find[CALL_ID]a[ARGS]{JSON}[TOOL_CALLS]rooms[ARGS]{{}}",
            ("hm", "So.", [FIND, ROOMS]),
        ),
        ("phi", 'functools[{"name": "rooms", "arguments": {}}]', ("", "", [ROOMS])),
        (
            "harmony",
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>4",
            ("hm", "4", []),
        ),
        (
            "harmony",
            f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{JSON}",
            ("", "", [FIND]),
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant to=functions.rooms"
            "<|channel|>commentary json<|message|>{}<|call|>",
            ("", "So.", [ROOMS]),
        ),
    ],
)
def test_each_notation(family, text, expected):
    assert summary(family, text) == expected


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", "  a < b, and <think> is a tag \n"),
        ("hermes", "Write <tool_call> and then JSON."),
        ("hermes", '<tool_call>\n{"name": "fi'),
        ("hermes", '<tool_call>{"name": 3}</tool_call>'),
        ("hermes", '<tool_call>{"name": "attic", "arguments": {}}</tool_call>'),
        ("hermes", "<tool_call><function=attic><parameter=q>1</parameter></function></tool_call>"),
        ("hermes", '<tool_call>{"name": "find", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"q": "a"}, "n": 1}</tool_call>'),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"q": "a</tool_call>'),
        ("hermes", 'I could send {"name": "find", "arguments": {}} or [find(q=1)] later.'),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"q": ' + "[" * 2000),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"q": "echo "} > a"}}</tool_call>'),
        ("llama", '{"log": {"name": "find", "parameters": {}}}'),
        ("llama", 'The tool is {"name": "find"}.'),
        ("llama", '{"name": "Ada", "parameters": {"age": 3}}'),
        ("llama", '{"city": "Lima"}\n'),
        ("llama", "[1, 2]"),
        ("llama", "[find(q=open('x'))]"),
        ("phi", "import functools as f"),
        ("mistral", "[TOOL_CALLS] no such thing"),
    ],
)
def test_what_only_looks_like_markup_is_kept_as_it_is(family, text):
    assert summary(family, text) == ("", text, [])


def test_the_prompt_decides_where_the_reply_starts():
    assert summary("hermes", "hm</think>4", start="thinking") == ("hm", "4", [])
    assert summary("hermes", "<think>4", start="answer") == ("", "<think>4", [])
    assert summary("harmony", "and so", start="answer") == ("", "and so", [])


def test_calls_need_tools_and_may_be_limited_to_one():
    two = '<tool_call>{"name": "rooms"}</tool_call><tool_call>{"name": "find"}</tool_call>'
    assert summary("hermes", two, functions={}) == ("", two, [])
    assert summary("hermes", two, parallel=False) == ("", "", [ROOMS])


def hermes(arguments, name="find"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def tagged(body):
    return f"<tool_call>\n<function=find>\n{body}\n</function>\n</tool_call>"


def tagged_value(value):
    return tagged(f"<parameter=q>\n{value}\n</parameter>")


BARE = '{"name": "find", "arguments": {"q": "x"}}'
OPEN = "<function=find>\n<parameter=q>\nx"


@pytest.mark.parametrize(
    ("family", "text", "content"),
    [
        ("hermes", f"So.\n\n{OPEN}\n</parameter>\n</function>\n</tool_call>", "So."),
        ("hermes", f"<tool_call>\n{OPEN}\n</function>\n</tool_call>\nDone.", "Done."),
        ("hermes", f"<tool_call>\n{OPEN}\n</tool_call>", ""),
        ("hermes", f"<tool_call>\n{OPEN}\n</parameter>", ""),
        ("hermes", f"<tool_call>\n{OPEN}", ""),
        ("hermes", f"```xml\n{OPEN}</parameter></function>\n```", ""),
        ("hermes", f"So.\n{BARE}\n</tool_call>", "So."),
        ("hermes", f"<tool_call>{BARE}", ""),
        ("hermes", f"<tool_call><tool_call>{BARE}", "<tool_call>"),
        ("hermes", f"<tool_call>{BARE[:-1]}</tool_call>", ""),
        ("hermes", f"<tool_call>{BARE}}}</tool_call>", ""),
        ("hermes", f"<tool_call>\n```json\n{BARE}\n```\n</tool_call>", ""),
        ("hermes", f"```json\n{BARE}\n```", ""),
        ("hermes", f"```xml\n<tool_call>{BARE}</tool_call>\n```", ""),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"q": "x",},}</tool_call>', ""),
        ("hermes", "<tool_call>{'name': 'find', 'arguments': {q: 'x'}}</tool_call>", ""),
        ("hermes", f'<tool_call>{{"type": "function", "function": {BARE}}}</tool_call>', ""),
        ("hermes", '<|tool_call_start|>[find(q="x")]<|tool_call_end|>', ""),
        ("llama", f"Here it is: {BARE} Done.", "Here it is: Done."),
        ("llama", f"Sets {{a}} and [b]:\n```json\n[{BARE}]\n```", "Sets {a} and [b]:"),
        ("llama", '<function=find>{"q": "x"}</function>', ""),
        ("llama", "So: [find(q='x')]", "So:"),
        ("mistral", '[TOOL_CALLS]find{"q": "x"}', ""),
        ("harmony", "<|channel|>commentary to=functions.find<|message|>{'q': 'x',}", ""),
    ],
)
def test_a_call_with_a_slip_in_it_is_read(family, text, content):
    assert summary(family, text) == ("", content, [("find", {"q": "x"})])


@pytest.mark.parametrize(
    "value",
    [
        "End with </parameter> always.",
        "a </function> b </tool_call> c",
        "a\n</parameter>\n</function> b",
        "Use <parameter=n> or <function=find> so.",
        f"Such as\n{tagged('<parameter=n>1</parameter>')}\n{tagged_value('y')}\nand so on.",
        "\n  indented\n",
        '"quoted"',
        "",
    ],
)
def test_a_value_may_hold_tags(value):
    text = tagged_value(value)
    assert summary("hermes", f"{text}\nAnd{text}") == ("", "And", [("find", {"q": value})] * 2)


def test_a_parameter_left_open_ends_at_the_next():
    text = tagged("<parameter=q>\nx\n<parameter=n>\n1")
    assert summary("hermes", text) == ("", "", [("find", {"q": "x", "n": 1})])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('"one\ntwo\t\x01"', r'"one\ntwo\t\u0001"'),
        (r'"\d+ \' \u00e9 \ud83e\udda9"', r'''"\\d+ ' é 🦩"'''),
        (r'"\ud83e"', r'"\ud83e"'),
        ('"say "hi" now"', r'"say \"hi\" now"'),
        ('"jq {a:{b:"c"}} f("x", 1)"', r'"jq {a:{b:\"c\"}} f(\"x\", 1)"'),
        ("[True, None, (1, 'a'), NaN, -Infinity]", '[true, null, [1, "a"], "NaN", "-Infinity"]'),
        ("[1e999, 0.12345678901234567890123]", "[1e999, 0.12345678901234567890123]"),
    ],
)
def test_arguments_are_valid_json_and_lose_nothing(written, meant):
    assert parse("hermes", [hermes(f'{{"z": {written}}}')])[1] == ["arguments", f'{{"z": {meant}}}']


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        ({"type": "integer"}, "5", 5),
        ({"type": "integer"}, "5.0", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "number"}, "2.5", 2.5),
        ({"type": "boolean"}, "True", True),
        ({"type": "string"}, "90210", "90210"),
        ({"type": "string"}, "1.10", "1.10"),
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": ["null", "integer"]}, "5", 5),
        ({"type": ["null", "integer"]}, "null", None),
        ({"anyOf": [{"type": "string", "maxLength": 8}, {"type": "null"}]}, "90210", "90210"),
        ({"oneOf": [{"enum": ["auto"]}, {"type": "integer"}]}, "5", 5),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": 1}, "1", 1),
        ({"items": {"type": "integer"}}, '["1", 2]', [1, 2]),
        ({"prefixItems": [{"type": "string"}, {"type": "integer"}]}, '[1, "2"]', ["1", 2]),
        ({"properties": {"a": {"$ref": "#/$defs/code"}}}, "{'a': 1}", {"a": "1"}),
        ({"type": "object", "additionalProperties": {"type": "number"}}, '{"a": "1"}', {"a": 1}),
        (
            {
                "anyOf": [
                    {"properties": {"tag": {"const": "a"}, "v": {"type": "string"}}},
                    {"properties": {"tag": {"const": "b"}, "v": {"type": "integer"}}},
                ]
            },
            '{"tag": "b", "v": "1"}',
            {"tag": "b", "v": 1},
        ),
    ],
)
def test_arguments_have_the_schemas_types_in_every_notation(schema, written, meant):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}, {"$ref": "#/$defs/code"}]}
    parameters = {"properties": {"q": schema}, "$defs": {"code": {"type": "string"}, "loop": loop}}
    functions = read_functions([{"function": {"name": "find", "parameters": parameters}}])
    replies = [("hermes", tagged_value(written))]
    for value in [json.dumps(written), *[written] * (written not in ("five", "007"))]:
        replies += [
            ("hermes", hermes(f'{{"q": {value}}}')),
            ("llama", f"[find(q={value})]"),
            ("harmony", f'<|channel|>commentary to=functions.find<|message|>{{"q": {value}}}'),
        ]
    for family, text in replies:
        assert parse(family, [text], functions=functions)[1][1] == json.dumps({"q": meant}), text


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", hermes('{"q": "rm -r /tmp/a", "n": 12}')),
        (
            "hermes",
            tagged("<parameter=q>\nrm -r /tmp/a\n</parameter>\n<parameter=n>12</parameter>"),
        ),
        ("llama", "[find(q='rm -r /tmp/a', n=12)]"),
        ("mistral", '[TOOL_CALLS]find[ARGS]{"q": "rm -r /tmp/a", "n": 12}'),
    ],
)
def test_a_call_that_is_cut_off_stays_as_text(family, text):
    whole = ("find", '{"q": "rm -r /tmp/a", "n": 12}')
    for end in range(1, len(text) + 1):
        found = parse(family, [text[:end]], is_cut=True)
        if found != [["content", text[:end]]]:
            assert (found[0][1], found[1][1]) == whole
    assert found[0][0] == "call"
    half = text[: text.index("/a")]
    assert summary(family, text + half, is_cut=True)[1:] == (half, [("find", json.loads(whole[1]))])


def test_gpt_oss_calls_that_are_cut_off_or_unknown_stay_as_text():
    for name, arguments, is_cut in [
        ("find", '{"q": "a', True),
        ("find", "", True),
        ("x", "{}", False),
    ]:
        text = f"<|channel|>commentary to=functions.{name}<|message|>{arguments}"
        assert summary("harmony", text, is_cut=is_cut) == (
            "",
            f"to=functions.{name} {arguments}",
            [],
        )


def test_a_call_in_reasoning_counts_only_if_the_model_ends_its_turn_there():
    call = hermes("{}", "rooms")
    assert summary("hermes", f"<think>hm\n{call}") == ("hm", "", [ROOMS])
    assert summary("hermes", f"<think>hm {call}", is_cut=True) == (f"hm {call}", "", [])
    assert summary("hermes", f"<think>{call} no</think>4") == (f"{call} no", "4", [])


def test_an_unknown_tool_among_others_stays_as_text():
    unknown = hermes("{}", "attic")
    _, content, calls = summary("hermes", hermes("{}", "rooms") + unknown + hermes("{}", "rooms"))
    assert (content, calls) == (unknown, [ROOMS] * 2)


def test_a_strict_tool_is_called_only_in_the_form_that_the_grammar_holds():
    functions = read_functions([{"function": {"name": "find", "strict": True}}])
    assert summary("hermes", "<function=find></function>", functions=functions)[2] == []
    assert summary("hermes", hermes("{}"), functions=functions)[2] == [("find", {})]


def test_text_that_is_no_call_is_not_held_to_the_end():
    form = ReplyForm(dialect=Dialect.choose("ipython"), start="answer", functions=FUNCTIONS)
    text = '```json\n{"name": "Ada", "a": [1]}\n```' + " and so on" * 30
    assert "".join(part.text for part in ReplyParser(form).feed(text)) == text


WORDS = [
    *'{}[]",:;\\ \n<>a(',
    '"name"',
    '"find"',
    '"arguments"',
    '{"name": "find", "arguments": ',
    "[find(",
    "<function=find>",
    "<parameter=q>",
    "</parameter>",
    "</function>",
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|channel|>",
    "analysis",
    "to=find",
    "<|message|>",
    "<|end|>",
]


@pytest.mark.parametrize("family", SIGNS)
@given(words=st.lists(st.sampled_from(WORDS), max_size=25))
def test_any_text_parses_alike_however_it_is_cut(family, words):
    text = "".join(words)
    blocks = parse(family, [text])
    assert blocks == parse(family, [*text, ""]) == parse(family, [*words, ""])
    for kind, found in blocks:
        assert kind != "arguments" or isinstance(json.loads(found), dict)
        assert kind != "call" or found in FUNCTIONS
