"""What agents such as Claude Code send to Anthropic's API."""

import re

import anthropic
import pytest

from plancha.server.protocols.toolbox import warn_once
from tests.support.puppet import call, in_order, puppet

CONTEXT = 4096
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "High water.", "input_schema": PORT}
FIND = {"name": "find", "description": "Finds tools.", "input_schema": {"type": "object"}}
DEFERRED = TIDE | {"defer_loading": True}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
BILLING = "x-anthropic-billing-header: cc_version=1.2.{}; cc_entrypoint=cli;"


@pytest.fixture(scope="module")
def server():
    with puppet(CONTEXT) as server:
        yield server


@pytest.fixture
def model(server):
    server.says("Done.")
    return server


def text(words):
    return {"type": "text", "text": words}


def turn(role, *blocks):
    return {"role": role, "content": [text(b) if isinstance(b, str) else b for b in blocks]}


def used(id_, *results, name="find", **arguments):
    use = {"type": "tool_use", "id": id_, "name": name, "input": arguments}
    result = {"type": "tool_result", "tool_use_id": id_, "content": list(results)}
    return [turn("assistant", use), turn("user", result)]


ASKED = turn("user", "Tide?")


def send(model, *messages, **request):
    request = {"model": "tiny", "max_tokens": 500, "messages": messages or [ASKED]} | request
    with model.anthropic.beta.messages.stream(**request) as events:
        return events.get_final_message()


def count(model, *messages, **request):
    messages = messages or [ASKED]
    return model.anthropic.beta.messages.count_tokens(model="tiny", messages=messages, **request)


def test_a_session_shaped_like_claude_code(model):
    def exchange(session, question, *later):
        cached = {"cache_control": {"type": "ephemeral"}}
        return send(
            model,
            turn("user", "<system-reminder>Sign nothing.</system-reminder>", question),
            turn("system", text("The folder is /harbour.") | cached),
            *later,
            system=[text(BILLING.format(session)), text("You keep the books. " * 60) | cached],
            tools=[FIND, DEFERRED],
            metadata={"user_id": session},
            max_tokens=32000,
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
        )

    model.says(call("find"))
    first, before = exchange("a1", "Tide?"), model.prompt
    assert (first.stop_reason, first.content[0].name) == ("tool_use", "find")
    assert "/harbour" in before and "billing" not in before and "High water." not in before
    model.says(call("tide", port="Wick"))
    found = used(first.content[0].id, {"type": "tool_reference", "tool_name": "tide"})
    assert exchange("a1", "Tide?", *found).content[0].input == {"port": "Wick"}
    assert model.prompt.startswith(before) and "High water." in model.prompt
    usage = exchange("b2", "Wind?").usage
    assert usage.input_tokens < 160 and usage.cache_creation_input_tokens == 0
    assert usage.input_tokens + usage.cache_read_input_tokens == model.request.prompt_length


@pytest.mark.parametrize(
    "system",
    [
        [text(BILLING.format(1)), text("Be brief.")],
        f"{BILLING.format(1)}\n\nBe brief.",
        f"{BILLING.format(1)}Be brief.",
        "x-anthropic-billing-header: 7f3a\nBe brief.",
    ],
)
def test_the_billing_header_is_left_out(model, system):
    send(model, system=system)
    assert model.prompt.startswith("<s><turn>system\nBe brief.</s>")
    assert count(model, system=system).input_tokens == model.request.prompt_length


def test_the_output_limit_is_lowered_to_what_is_left(model):
    long = turn("user", "a" * (CONTEXT - 200))
    model.says("b" * 300)
    reply = send(model, long, max_tokens=32000)
    assert reply.stop_reason == "max_tokens"
    assert model.request.prompt_length + reply.usage.output_tokens == CONTEXT


def test_the_thinking_budget_is_lowered_too(model):
    thinking = {"type": "enabled", "budget_tokens": 31999}
    model.says(f"<think>{'b' * 150}</think>")
    send(model, max_tokens=32000, thinking=thinking)
    assert model.was_allowed
    send(model, turn("user", "a" * (CONTEXT - 200)), max_tokens=32000, thinking=thinking)
    assert not model.was_allowed


def test_a_prompt_that_is_too_long_gets_the_words_that_start_compaction(model):
    long = turn("user", "a" * CONTEXT)
    with pytest.raises(anthropic.BadRequestError) as caught:
        send(model, long, max_tokens=32000)
    sizes = re.match(
        r"prompt is too long: (\d+) tokens > (\d+)", caught.value.body["error"]["message"]
    )
    assert (int(sizes[1]), int(sizes[2])) == (count(model, long).input_tokens, CONTEXT - 1)


@pytest.mark.parametrize(
    "block",
    [
        {"type": "search_result", "source": "a", "title": "Almanac", "content": [text("Noon.")]},
        {"type": "document", "title": "Almanac", "source": {"type": "text", "data": "Noon."}},
        {
            "type": "document",
            "context": "Almanac",
            "source": {"type": "content", "content": "Noon."},
        },
    ],
)
def test_documents_in_turns_and_in_results(model, block):
    send(model, turn("user", block, "Tide?"), *used("t", block | {"citations": {"enabled": True}}))
    assert in_order(model.prompt, "Almanac", "Noon.", "Tide?", "find", "Almanac", "Noon.")


def test_hosted_tools_are_left_out_and_their_history_is_kept(model, caplog):
    def hosted(name, content):
        use = {"type": "server_tool_use", "id": name, "name": name, "input": {"q": f"{name}?"}}
        return [use, {"type": f"{name}_tool_result", "tool_use_id": name, "content": content}]

    warn_once.cache_clear()
    page = {"type": "document", "source": {"type": "text", "data": "Noon."}}
    hit = {
        "type": "web_search_result",
        "title": "Wick",
        "url": "u",
        "encrypted_content": "c2VjcmV0",
    }
    history = turn(
        "assistant",
        {"type": "redacted_thinking", "data": "c2VjcmV0"},
        "Searching.",
        *hosted("web_search", [hit]),
        *hosted("web_fetch", {"type": "web_fetch_result", "url": "u", "content": page}),
        "It is at noon.",
    )
    for _ in range(2):
        send(model, ASKED, history, turn("user", "Thanks."), tools=[SEARCH, FIND])
    pieces = ["Searching.", "web_search?", "Wick", "web_fetch?", "Noon.", "at noon.", "Thanks."]
    assert in_order(model.prompt, *pieces) and "c2VjcmV0" not in model.prompt
    assert "web_search" not in model.prompt.partition("Tide?")[0]
    assert caplog.text.count("web_search") == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "tool_search_tool_bm25_20251119", "name": "s"}, FIND, DEFERRED]},
        {"tools": [DEFERRED]},
        {"tools": [FIND, DEFERRED], "tool_choice": {"type": "tool", "name": "tide"}},
    ],
)
def test_a_deferred_tool_is_listed_if_it_is_forced_or_nothing_could_load_it(model, fields):
    model.says(call("tide", port="Wick"))
    assert send(model, **fields).stop_reason == "tool_use" and "High water." in model.prompt


def test_system_turns_add_and_remove_tools_and_may_lapse(model):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TIDE}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tide"}}
    lapsing = turn("system", "Hurry.") | {"clear_at": "next_user_message"}
    model.says(call("tide", port="Wick"))
    history = [ASKED, turn("system", added), lapsing]
    assert send(model, *history, tools=[FIND]).stop_reason == "tool_use"
    assert in_order(model.prompt, "Tide?", "High water.", "Hurry.")
    history += [turn("assistant", "Soon."), ASKED, turn("system", removed)]
    assert send(model, *history, tools=[FIND]).stop_reason == "end_turn"
    assert "Hurry." not in model.prompt
    again = turn("system", removed | {"type": "tool_addition"})
    assert send(model, *history, again, tools=[FIND]).stop_reason == "tool_use"
    assert model.prompt.count("High water.") == 1


def test_a_built_in_tool_gets_its_schema(model):
    model.says(call("bash", command="ls"))
    tools = [{"type": "bash_20250124", "name": "bash", "input_examples": [{"command": "pwd"}]}]
    assert send(model, tools=tools).content[0].input == {"command": "ls"}
    assert in_order(model.prompt, "pwd", "restart")


def test_old_thinking_is_cleared_when_asked(model):
    history = []
    for thought in ("Oldest.", "Newest."):
        thinking = {"type": "thinking", "thinking": thought, "signature": "s"}
        history += [ASKED, turn("assistant", thinking, "Soon.")]
    edits = {"edits": [{"type": "clear_thinking_20251015"}]}
    [edit] = send(model, *history, ASKED, context_management=edits).context_management.applied_edits
    assert "Oldest." not in model.prompt and "Newest." in model.prompt
    assert (edit.cleared_thinking_turns, edit.cleared_input_tokens) == (
        1,
        len("<think>Oldest.</think>"),
    )


def test_old_results_are_cleared_when_asked(model):
    history = [ASKED]
    for n, name in enumerate(["find", "tide", "find"]):
        history += used(f"t{n}", text(f"result {n}" * 20), name=name, port=f"port {n}")
    edit = {
        "type": "clear_tool_uses_20250919",
        "trigger": {"type": "input_tokens", "value": 100},
        "keep": {"type": "tool_uses", "value": 1},
        "exclude_tools": ["tide"],
        "clear_tool_inputs": True,
    }
    reply = send(model, *history, context_management={"edits": [edit]})
    assert set(re.findall(r"(?:result|port) (\d)", model.prompt)) == {"1", "2"}
    [applied] = reply.context_management.applied_edits
    counted = count(model, *history, context_management={"edits": [edit]})
    saved = counted.context_management.original_input_tokens - model.request.prompt_length
    assert (applied.cleared_tool_uses, applied.cleared_input_tokens) == (1, saved)
    for unmet in (
        {"trigger": {"type": "tool_uses", "value": 3}},
        {"clear_at_least": {"type": "input_tokens", "value": saved + 1}},
    ):
        send(model, *history, context_management={"edits": [edit | unmet]})
        assert "result 0" in model.prompt


def test_vllms_fields_reach_the_engine(model):
    send(model, extra_body={"min_tokens": 3, "repetition_penalty": 1.5})
    assert (model.request.params.min_tokens, model.request.params.repetition_penalty) == (3, 1.5)


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
COMPACT = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 1}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "hosted tool"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": [{"type": "telepathy_20990101", "name": "t"}]}, "telepathy"),
        ({"messages": [ASKED, *used("t", {"type": "image", "source": {}})]}, "image"),
        ({"messages": [turn("user", PDF)]}, "PDFs"),
        ({"context_management": {"edits": [COMPACT]}}, "compact_20260112"),
        ({"context_management": {"edits": [{"type": "forget"}]}}, "forget"),
        ({"thinking": {"type": "deep"}}, "thinking.type"),
        ({"thread": {"type": "create"}}, "thread"),
        ({"container": "c"}, "container"),
        ({"n": 2}, "n: "),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(model, fields, named):
    with pytest.raises(anthropic.BadRequestError, match=named):
        send(model, extra_body=fields)
