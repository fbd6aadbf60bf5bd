"""What agents such as Codex send to the Responses API."""

import json
import re

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from plancha.server.protocols.responses.grammars import as_pattern
from plancha.server.protocols.toolbox import warn_once
from tests.support.puppet import call, in_order, puppet

both_ways = pytest.mark.parametrize("stream", [False, True])
EVENTS = pydantic.TypeAdapter(ResponseStreamEvent)
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"type": "function", "name": "tide", "description": "High water.", "parameters": PORT}
LOG_GRAMMAR = """\
start: "LOG" LF entry+ "END" LF?  // a ship's log
entry: ("+" | "-") /(.*)/ LF -> line
    | "@" "0".."9"{2} [" utc"i] LF
%import common.LF
"""
LOG = {
    "type": "custom",
    "name": "log",
    "description": "Writes in the log.",
    "format": {"type": "grammar", "syntax": "lark", "definition": LOG_GRAMMAR},
}
ENTRY = 'LOG\n+wind "fresh" \\ 5\n@07 UTC\nEND'
NOTE = {"type": "custom", "name": "note"}
TOOLS = [
    {"type": "namespace", "name": "north", "description": "Cold seas.", "tools": [TIDE, NOTE]},
    {"type": "namespace", "name": "south", "description": "Warm seas.", "tools": [TIDE]},
    TIDE | {"name": "north__tide"},
    LOG,
    {"type": "web_search", "external_web_access": False},
]


@pytest.fixture(scope="module")
def server():
    with puppet(enable_responses_store=True) as server:
        yield server


@pytest.fixture
def model(server):
    server.says("Done.")
    return server


@pytest.fixture(scope="module")
def small():
    with puppet(context=1024) as server:
        yield server


def said(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": "msg_1", "role": role, "content": content}


def respond(model, stream=False, **request):
    """The reply, after checking it and each event against the client's types."""
    request = {"model": "tiny", "input": "Tide?"} | request
    if not stream:
        return Response.model_validate(model.openai.responses.create(**request).to_dict())
    with model.openai.responses.stream(**request) as events:
        return events.get_final_response()


def allows(model, text, **body):
    model.says(text)
    httpx.post(f"{model.url}/v1/responses", json={"input": "Tide?"} | body)
    return model.was_allowed


def events_of(model, **body):
    body = {"input": "Tide?", "stream": True} | body
    lines = httpx.post(f"{model.url}/v1/responses", json=body).text.splitlines()
    return [EVENTS.validate_json(line[6:]) for line in lines if line.startswith("data: ")]


def test_a_session_shaped_like_codex(model, caplog):
    def turn(session, *items):
        opening = [
            said("developer", "You keep a harbour's books. " * 40),
            said("developer", "No skills.", "Files are read-only."),
            said("user", "<cwd>/harbour</cwd>"),
        ]
        return respond(
            model,
            stream=True,
            input=[*opening, *items],
            tools=TOOLS,
            tool_choice="auto",
            parallel_tool_calls=True,
            reasoning={"summary": "auto"},
            store=False,
            include=["reasoning.encrypted_content"],
            prompt_cache_key=session,
            extra_body={"client_metadata": {"session_id": session}},
        )

    warn_once.cache_clear()
    model.says(call("south__tide", port="Wick"))
    [asked] = turn("one", said("user", "Tide?")).output
    model.says("At noon.")
    output = [{"type": "input_text", "text": "12:00"}]
    result = {"type": "function_call_output", "call_id": asked.call_id, "output": output}
    replayed = asked.model_dump(include={"type", "call_id", "name", "namespace", "arguments"})
    assert turn("one", said("user", "Tide?"), replayed, result).output_text == "At noon."
    assert in_order(model.prompt, "read-only", "Tide?", call("south__tide", port="Wick"), "12:00")
    assert "web_search" not in model.prompt and "Cold seas." in model.prompt
    assert caplog.text.count("web_search") == 1
    usage = turn("two", said("user", "Wind?")).usage
    assert usage.input_tokens - usage.input_tokens_details.cached_tokens < 64


@both_ways
def test_calls_come_back_in_the_shape_of_their_tools(model, stream):
    calls = [
        call("north__tide", port="a"),
        call("south__tide", port="b"),
        call("north__tide_", port="c"),
        call("north__note", input="é\n"),
        call("log", input=ENTRY),
    ]
    model.says("\n".join(calls))
    first = respond(model, stream, tools=TOOLS)
    assert [(item.type, item.namespace, item.name) for item in first.output] == [
        ("function_call", "north", "tide"),
        ("function_call", "south", "tide"),
        ("function_call", None, "north__tide"),
        ("custom_tool_call", "north", "note"),
        ("custom_tool_call", None, "log"),
    ]
    assert [json.loads(item.arguments)["port"] for item in first.output[:3]] == ["a", "b", "c"]
    assert [item.input for item in first.output[3:]] == ["é\n", ENTRY]
    results = [
        {"type": f"{item.type}_output", "call_id": item.call_id, "output": f"result {index}"}
        for index, item in enumerate(first.output)
    ]
    model.says("Done.")
    respond(model, stream, tools=TOOLS, previous_response_id=first.id, input=results)
    assert in_order(model.prompt, *calls[:3], "north__note", calls[4], "result 0", "result 4")


def test_the_events_of_a_custom_call(model):
    model.says(call("log", input=ENTRY))
    events = events_of(model, tools=[LOG])
    added, delta, done, item, _ = [e for e in events[1:] if e.type != "response.in_progress"]
    assert delta.type == "response.custom_tool_call_input.delta"
    assert done.type == "response.custom_tool_call_input.done"
    assert (added.item.input, delta.delta, done.input, item.item.input) == ("", *[ENTRY] * 3)
    assert added.item.id == delta.item_id == item.item.id


def test_a_stream_has_events_while_text_is_held_back(model):
    model.says(f"<think>{'a' * 200}</think>Done.")
    events = events_of(model, include_reasoning=False)
    assert sum(event.type == "response.in_progress" for event in events) > 2
    assert [item.type for item in events[-1].response.output] == ["message"]


@pytest.mark.parametrize(
    ("syntax", "definition", "text"),
    [("lark", LOG_GRAMMAR, ENTRY), ("regex", r"\d+\n[a-z]", "12\nb")],
)
def test_a_custom_tools_grammar_is_shown_and_enforced(model, syntax, definition, text):
    tools = [LOG | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}]
    model.says(call("log", input=text))
    assert respond(model, tools=tools).output[0].input == text
    assert json.dumps(definition)[1:-1] in model.prompt and "pattern" not in model.prompt
    assert model.was_allowed and not allows(model, call("log", input=f"{text}?"), tools=tools)


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [("lark", 'start: "(" start? ")"'), ("lark", 'start: "a"\n%ignore " "'), ("regex", "(?=a)a")],
)
def test_another_grammar_is_shown_with_a_warning(model, caplog, syntax, definition):
    warn_once.cache_clear()
    tools = [LOG | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}]
    model.says(call("log", text="b"))
    assert respond(model, tools=tools).output[0].input == "b"
    assert json.dumps(definition)[1:-1] in model.prompt and "cannot be enforced" in caplog.text


def test_lark_becomes_a_pattern_of_the_same_language():
    pattern = as_pattern("lark", LOG_GRAMMAR)
    assert all(re.search(pattern, text) for text in (ENTRY, "LOG\n-\nEND\n", "LOG\n@11\nEND"))
    assert not any(re.search(pattern, t) for t in ("LOG\nEND", "LOG\n@1\nEND", f"x{ENTRY}"))
    doubling = "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(50))
    assert as_pattern("lark", f'start: r0\n{doubling}r50: "a"') is None


@pytest.mark.parametrize(
    ("choice", "name", "arguments"),
    [
        ({"type": "function", "name": "tide", "namespace": "south"}, "south__tide", {"port": ""}),
        ({"type": "custom", "name": "note"}, "north__note", {"input": ""}),
        ({"type": "custom", "name": "log"}, "log", {"input": ENTRY}),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [TOOLS[1], TOOLS[-1]]},
            "south__tide",
            {"port": ""},
        ),
    ],
)
def test_tool_choice_forces_the_tool_that_it_names(model, choice, name, arguments):
    model.says(call(name, **arguments))
    [item] = respond(model, tools=TOOLS, tool_choice=choice).output
    assert name.endswith(item.name)
    assert model.was_allowed
    assert not allows(model, call("north__tide", port=""), tools=TOOLS, tool_choice=choice)


@pytest.mark.parametrize(
    ("tool", "arguments", "field", "output"),
    [
        ("shell", {"commands": ["ls"]}, "action", [{"stdout": "found", "stderr": ""}]),
        ("local_shell", {"command": ["ls"]}, "action", "found"),
        ("apply_patch", {"path": "a", "type": "delete_file"}, "operation", "found"),
    ],
)
def test_built_in_tools_that_the_client_runs(model, tool, arguments, field, output):
    model.says(call(tool, **arguments))
    item = events_of(model, tools=[{"type": tool}])[-1].response.output[0].to_dict()
    assert item["type"] == f"{tool}_call" and arguments.items() <= item[field].items()
    result = {"type": f"{tool}_call_output", "call_id": item["call_id"], "output": output}
    respond(model, input=[said("user", "Go."), item, result])
    assert in_order(model.prompt, "Go.", tool, json.dumps(arguments)[1:-1], "found")


def test_a_search_loads_deferred_tools_where_it_happens(model):
    later = {"type": "namespace", "name": "sea", "description": "", "tools": [TIDE]}
    later["tools"] = [TIDE | {"defer_loading": True}]
    tools = [{"type": "tool_search", "execution": "client"}, later]
    model.says(call("tool_search", query="tide"))
    first = respond(model, tools=tools)
    [search], before = first.output, model.prompt
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "tide"})
    assert "High water." not in before
    model.says(call("sea__tide", port="Wick"))
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [later]}
    [item] = respond(model, tools=tools, previous_response_id=first.id, input=[found]).output
    assert (item.namespace, item.name) == ("sea", "tide")
    assert model.prompt.startswith(before) and "High water." in model.prompt
    respond(model, tools=[{"type": "tool_search"}, later])  # hosted, so nothing could load it
    assert "High water." in model.prompt


def test_other_items_of_a_history(model):
    def thought(text):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}

    items = [
        {"type": "additional_tools", "role": "developer", "tools": [TIDE]},
        said("user", "Look it up."),
        {"type": "reasoning", "summary": [], "encrypted_content": "c2VjcmV0"},
        thought("First."),
        thought("Second."),
        {"role": "assistant", "phase": "commentary", "content": "Looking."},
        {"type": "web_search_call", "status": "completed", "action": {"query": "Wick tides"}},
        {"type": "mcp_call", "id": "m", "name": "chart", "arguments": "{}", "output": "Reefs."},
        {"type": "function_call", "call_id": "c", "name": "tide", "arguments": '{"port": "Lowes'},
        {"type": "function_call_output", "call_id": "c", "output": "Cut off."},
        {"type": "current_time_reminder", "id": "t", "current_time": "dawn"},
        said("user", "And?"),
        {"role": "assistant", "status": "incomplete", "content": "Well,"},
    ]
    respond(model, input=items)
    pieces = ["High water.", "First.\nSecond.", "Looking.", "Wick tides", "Reefs.", "Lowes", "dawn"]
    assert in_order(model.prompt, *pieces) and model.prompt.endswith("Well,")
    assert "c2VjcmV0" not in model.prompt
    respond(model, input=items, reasoning={"context": "current_turn"})
    assert "First." not in model.prompt


def test_references_to_stored_items(model):
    model.says("At noon.")
    reference = {"type": "item_reference", "id": respond(model).output[0].id}
    respond(model, input=[said("user", "Tide?"), reference, said("user", "Sure?")])
    assert in_order(model.prompt, "Tide?", "At noon.", "Sure?")
    with pytest.raises(openai.BadRequestError, match="twice"):
        respond(model, input=[reference, reference])
    with pytest.raises(openai.NotFoundError, match="msg_gone"):
        respond(model, input=[{"id": "msg_gone"}])


def test_vllms_fields_reach_the_engine(model):
    respond(model, extra_body={"min_tokens": 3, "min_p": 0.5})
    assert (model.request.params.min_tokens, model.request.params.min_p) == (3, 0.5)
    assert not allows(model, "<think>" + "a" * 12, thinking_token_budget=9)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tool_choice": {"type": "web_search_preview"}}, "hosted tool"),
        ({"tools": TOOLS[-1:], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "name": "tide"}}, "several namespaces"),
        ({"tool_choice": {"type": "custom", "name": "other"}}, "not in tools"),
        ({"tools": [NOTE | {"name": f"n{n}"} for n in range(4097)]}, "more than 4096"),
        ({"tools": [TIDE, TIDE]}, "its own name"),
        ({"tools": [{"type": "fucntion", "name": "f"}]}, "fucntion"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "compaction"),
        ({"input": []}, "input"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"moderation": {"model": "a"}}, "moderation"),
        ({"previous_input_messages": [{}]}, "previous_input_messages"),
        ({"background": True}, "background"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(model, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        respond(model, tools=TOOLS, extra_body=fields)


def test_the_count_is_that_of_the_prompt(model):
    request = {"input": "Tide?", "instructions": "Be brief.", "tools": TOOLS}
    counted = model.openai.responses.input_tokens.count(**request)
    assert counted.input_tokens == respond(model, **request).usage.input_tokens
    assert counted.object == "response.input_tokens"


def long_chat(turns):
    pairs = ([("user", f"Question {n}?"), ("assistant", f"Answer {n}.")] for n in range(turns))
    return [{"role": role, "content": text} for pair in pairs for role, text in pair][:-1]


@pytest.mark.parametrize(("turns", "limit", "room"), [(600, None, 256), (50, 400, 400)])
def test_truncation_drops_the_oldest_turns(small, turns, limit, room):
    request = {"input": long_chat(turns), "instructions": "Be brief.", "truncation": "auto"}
    small.says("a" * (room - 1))
    reply = respond(small, max_output_tokens=limit, **request)
    assert (reply.status, reply.usage.output_tokens) == ("completed", room)
    assert small.prompt.startswith("<s><turn>system\nBe brief.</s><turn>user\nQuestion ")
    assert small.prompt.endswith(f"Question {turns - 1}?</s><turn>assistant\n")
    assert 1024 - room - 64 < reply.usage.input_tokens <= 1024 - room


def test_truncation_keeps_tools_the_task_and_whole_calls(small):
    items = [said("developer", "Never guess."), said("user", "Chart every port.")]
    for n in range(40):
        ids = [f"{n}a", f"{n}b"]
        made = {"type": "function_call", "name": "tide"}
        items += [made | {"call_id": i, "arguments": f'{{"port": "p{i}"}}'} for i in ids]
        items += [{"type": "function_call_output", "call_id": i, "output": f"r{i}"} for i in ids]
    small.says("Done.")
    respond(small, input=items, tools=[TIDE], truncation="auto", max_output_tokens=8)
    assert in_order(small.prompt, "Never guess.", "High water.", "Chart every port.", "r39b")
    ports = re.findall(r"\bp(\d+[ab])", small.prompt)
    assert ports == re.findall(r"\br(\d+[ab])", small.prompt) and 2 <= len(ports) < 80


def test_truncation_cuts_a_lone_message_only_if_it_must(small):
    small.says("Done.")
    respond(small, input="Short.", truncation="auto")
    assert small.prompt == "<s><turn>user\nShort.</s><turn>assistant\n"
    usage = respond(small, input="a" * 100_000 + "End.", truncation="auto").usage
    assert re.fullmatch("<s><turn>user\na+End.</s><turn>assistant\n", small.prompt)
    assert 700 < usage.input_tokens <= 768
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        respond(small, instructions="a" * 2000, truncation="auto")


@both_ways
def test_a_prompt_that_is_too_long_gets_the_code_that_codex_trims_by(small, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        respond(small, stream, input="a" * 2000)
    assert caught.value.code == "context_length_exceeded"
