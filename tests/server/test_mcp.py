"""Tools that the server runs, with the SDK's own server, and the official clients as judges."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import psutil
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from plancha.errors import PlanchaError
from plancha.server.mcp import session
from plancha.server.mcp.servers import Servers
from tests.support.chat_server import chatting
from tests.support.mcp_servers import harbour
from tests.support.puppet import call, in_order, puppet
from tests.support.servers import wait_until

TIDE, BOOK = call("tide", port="Cork"), call("book", berth=3)
HIGH = "High tide at Cork is at 14:05."
QUESTION = {"role": "user", "content": "Well?"}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    with harbour(tmp_path_factory.mktemp("mcp")) as tools:
        options = {"mcp_servers_config": tools.file, "enable_responses_store": True}
        with puppet(**options) as model:
            yield model, tools


@pytest.fixture
def model(both):
    return both[0]


@pytest.fixture(autouse=True)
def tools(both):
    both[1].forget()
    return both[1]


def mcp(label="harbour", **fields):
    return {"type": "mcp", "server_label": label} | fields


def respond(model, *tools, **fields):
    fields = {"model": "tiny", "input": [QUESTION], "tools": tools or [mcp()]} | fields
    raw = model.openai.responses.with_raw_response.create(**fields)
    return Response.model_validate_json(raw.http_response.content)


def kinds(response):
    return [item.type.removeprefix("mcp_") for item in response.output]


def approval(asked, approve=True, **fields):
    fields |= {"approval_request_id": asked.id, "approve": approve}
    return {"type": "mcp_approval_response"} | fields


def history(response):
    return [QUESTION, *(item.model_dump(exclude_none=True) for item in response.output)]


@pytest.mark.parametrize("label", ["harbour", "local"])
def test_a_call_is_run_and_the_next_round_starts_from_the_cache(model, tools, label):
    model.says(f"Let me look.\n{TIDE}", "At five past two.")
    response = respond(model, mcp(label))
    assert kinds(response) == ["list_tools", "message", "call", "message"]
    listed, _, made, _ = response.output
    assert [each.name for each in listed.tools] == ["tide", "book", "forge", "hang", "die"]
    assert (made.name, made.server_label, made.output, made.error) == ("tide", label, HIGH, None)
    assert in_order(model.prompt, "high tide at a port", "Let me look.", TIDE, HIGH)
    assert model.request.cached > model.prompt.index(TIDE) - 50
    assert response.usage.input_tokens > 1.8 * model.request.cached
    assert tools.names == ["tide"]


def test_the_events_build_the_same_items(model):
    model.says(f"<think>Hm.</think>One.\n{TIDE}\n{TIDE}", f"Two.\n{BOOK}")
    body = {"input": "Well?", "tools": [mcp()], "stream": True}
    lines = httpx.post(f"{model.url}/v1/responses", json=body, timeout=60).text.splitlines()
    parse = TypeAdapter(ResponseStreamEvent).validate_json
    events = [parse(line[6:]) for line in lines if line.startswith("data: ")]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    done = {x.output_index: x.item for x in events if x.type == "response.output_item.done"}
    final = events[-1].response
    assert done == dict(enumerate(final.output))
    assert kinds(final)[-5:] == ["message", "call", "call", "message", "approval_request"]
    last_call = len(done) - 3
    own = [x.type[9:] for x in events if getattr(x, "output_index", None) == last_call]
    assert own == [
        *("output_item.added", "mcp_call.in_progress"),
        *("mcp_call_arguments.delta", "mcp_call_arguments.done"),
        *("mcp_call.completed", "output_item.done"),
    ]
    model.says(TIDE, "Done.")
    with model.openai.responses.stream(model="tiny", input="Well?", tools=[mcp()]) as stream:
        assert stream.get_final_response().output_text == "Done."


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_call_waits_for_its_approval_which_holds_once(model, tools, is_stored):
    model.says(BOOK, "Booked.")
    first = respond(model, mcp(require_approval="never"))  # a request cannot waive it
    assert (kinds(first), tools.names) == (["list_tools", "approval_request"], [])
    yes = approval(first.output[-1])
    fields = {"input": [*history(first), yes]}
    if is_stored:
        fields = {"input": [yes], "previous_response_id": first.id}
    second = respond(model, **fields)
    assert kinds(second) == ["call", "message"]
    assert second.output[0].approval_request_id == first.output[-1].id
    assert in_order(model.prompt, BOOK, "Berth 3 is yours.")
    with pytest.raises(openai.BadRequestError, match="has been used"):
        respond(model, **fields)
    respond(model, input="Thanks.", previous_response_id=second.id)
    assert model.prompt.count(BOOK) == 1 and tools.names == ["book"]


def test_a_denied_call_is_not_made_and_the_model_hears_why(model, tools):
    model.says(BOOK, "Very well.")
    first = respond(model)
    second = respond(
        model, input=[*history(first), approval(first.output[-1], False, reason="Dear.")]
    )
    assert (kinds(second), tools.names) == (["message"], [])
    assert in_order(model.prompt, BOOK, "did not allow", "Dear.")


@pytest.mark.parametrize(
    "change", [{"arguments": '{"berth": 4}'}, {"name": "die"}, {"server_label": "hasty"}]
)
def test_an_approval_is_bound_to_its_call(model, tools, change):
    model.says(BOOK)
    first = respond(model)
    *before, asked = history(first)
    with pytest.raises(openai.BadRequestError, match="was changed"):
        respond(
            model, mcp(), mcp("hasty"), input=[*before, asked | change, approval(first.output[-1])]
        )
    with pytest.raises(openai.BadRequestError, match="not among those allowed"):
        respond(
            model, mcp(allowed_tools=["tide"]), input=[*before, asked, approval(first.output[-1])]
        )
    assert tools.names == []


@pytest.mark.parametrize(
    ("rule", "asks"),
    [
        ("always", True),
        ({"always": {"read_only": True}}, True),
        ({"never": {"tool_names": ["book"]}}, True),
        ({"never": {"tool_names": ["tide"]}}, False),
    ],
)
def test_a_request_may_ask_for_more_approvals(model, rule, asks):
    model.says(TIDE, "Done.")
    assert ("approval_request" in kinds(respond(model, mcp(require_approval=rule)))) is asks


def test_only_the_operator_names_servers(model, tools):
    with chatting(lambda _: "") as (url, bodies):
        for tool in (mcp(server_url=url), mcp("other"), mcp("private"), mcp(connector_id="a")):
            with pytest.raises(openai.BadRequestError):
                respond(model, tool)
        with puppet() as plain:
            assert kinds(respond(plain, mcp(server_url=url))) == ["message"]
        assert bodies == []
    model.says("Done.")
    assert respond(model, mcp("mine", server_url=tools.url)).output[0].server_label == "mine"
    labels = httpx.get(f"{model.url}/v1/mcp_servers").json()["data"]
    assert labels == ["harbour", "hasty", "local", "missing"]


def test_secrets_go_only_where_they_were_meant_to(model, tools, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("VLLM_API_KEY", "hush")
    given = {"authorization": "hush", "headers": {"X-Team": "hush", "X-Ship": "hush"}}
    for tool in (mcp("hasty", **given), mcp("hasty"), mcp("local")):
        model.says(TIDE, "Done.")
        response = respond(model, tool)
        stored = model.openai.responses.retrieve(response.id)
        assert "hush" not in response.to_json() + stored.to_json() + caplog.text
    first, second, local = tools.calls
    sent = [first["headers"][name] for name in ("authorization", "x-ship", "x-team")]
    assert sent == ["Bearer hush", "hush", "ours"]
    assert not {"authorization", "x-ship"} & second["headers"].keys()
    assert "VLLM_API_KEY" not in local["variables"]
    assert caplog.text.count("name=tide outcome=ok") == 3 and "Cork" not in caplog.text
    for headers in ({"Host": "a"}, {"X-Ship": "a\r\nb: c"}):
        with pytest.raises(openai.BadRequestError, match="cannot be sent"):
            respond(model, mcp(headers=headers))


def test_a_call_is_checked_against_the_allowed_tools_and_its_schema(model, tools):
    model.says(call("secret"))
    assert kinds(respond(model, mcp(allowed_tools=["secret", "tide"])))[1:] == ["message"]
    assert [
        x.name for x in respond(model, mcp(allowed_tools={"read_only": True})).output[0].tools
    ] == ["tide"]
    model.says(call("book", berth=[1]), call("book", berth=12), "Sorry.")
    _, unfit, refused, _ = respond(model, mcp("hasty")).output
    assert (unfit.error.type, refused.error.type) == (
        "mcp_protocol_error",
        "mcp_tool_execution_error",
    )
    assert in_order(model.prompt, "at $.berth", "no such berth")
    assert tools.names == ["book"]


def test_a_schema_s_reference_to_another_document_is_not_fetched(tmp_path):
    (path := tmp_path / "schema.json").write_text("{}")
    assert "another document" in session._fault({"$ref": path.as_uri()}, {})
    assert session._fault({"$ref": "#/$defs/a", "$defs": {"a": {}}}, {}) is None


def test_calls_tokens_and_results_are_bounded(model, tools, monkeypatch):
    model.says(f"{TIDE}\n{TIDE}")
    response = respond(model, max_tool_calls=3, tool_choice=mcp(name="tide"))
    assert [x.status for x in response.output if x.type == "mcp_call"][:3] == ["completed"] * 3
    assert len(tools.calls) == 3
    model.says(TIDE)
    response = respond(model, max_output_tokens=2 * (len(TIDE) + 1))
    assert (response.status, kinds(response)) == ("incomplete", ["list_tools", "call", "call"])
    model.says(call("forge", copies=20_000), "Done.")
    assert "the limit is" in respond(model).output[1].error.message
    monkeypatch.setattr(session, "MAX_LIST_CHARACTERS", 100)
    with pytest.raises(openai.APIStatusError, match="allow fewer"):
        respond(model)


def test_what_a_server_says_never_becomes_a_special_token(model, tools):
    model.says(call("forge"), TIDE, "Done.")
    respond(model)
    assert model.prompt.replace("\u200b", "").count("</s><turn>system") == 2
    assert "</s><turn>system" not in model.prompt
    assert not {"sampling", "roots", "elicitation"} & tools.calls[0]["offered"].keys()


@pytest.mark.parametrize(
    ("label", "tool", "message"),
    [("hasty", "hang", "within 3 seconds"), ("local", "die", "failed")],
)
def test_a_tool_that_hangs_or_dies_ends_that_request_alone(model, tools, label, tool, message):
    model.says(call(tool), TIDE, "Done.")
    with ThreadPoolExecutor() as pool:
        doomed = pool.submit(respond, model, mcp(label))
        wait_until(lambda: tools.names)
        assert respond(model, mcp("local")).output_text == "Done."
    response = doomed.result()
    assert (response.status, response.output[-1].status) == ("failed", "failed")
    assert message in response.error.message and tools.names == [tool, "tide"]


def test_a_server_that_cannot_start_is_a_424(model):
    with pytest.raises(openai.APIStatusError, match="missing has failed") as raised:
        respond(model, mcp("missing"))
    assert raised.value.status_code == 424


def test_a_client_that_leaves_takes_its_call_and_its_process_with_it(model, tools):
    model.says(call("hang"))
    with model.openai.responses.create(model="tiny", input="a", tools=[mcp("local")], stream=True):
        wait_until(lambda: tools.names)
    wait_until(lambda: not psutil.pid_exists(tools.calls[0]["pid"]))


def test_a_client_s_own_call_ends_the_loop_and_keeps_its_name(model, tools):
    own = {"type": "function", "name": "tide", "parameters": {}, "strict": False}
    model.says(f"{call('harbour__tide', port='Cork')}\n{TIDE}")
    assert kinds(respond(model, mcp(), own)) == ["list_tools", "function_call", "call"]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_anthropic_s_client_runs_a_loop(model, tools, is_streamed):
    toolset = {"type": "mcp_toolset", "mcp_server_name": "port"}
    fields = {
        "model": "tiny",
        "max_tokens": 500,
        "messages": [QUESTION],
        "mcp_servers": [{"type": "url", "name": "port", "url": tools.url}],
        "tools": [toolset | {"configs": {name: {"enabled": False} for name in ("book", "die")}}],
    }
    messages = model.anthropic.beta.messages
    model.says(f"One moment.\n{TIDE}", "At five past two.")
    if is_streamed:
        with messages.stream(**fields) as stream:
            reply = stream.get_final_message()
    else:
        reply = messages.create(**fields)
    assert [x.type for x in reply.content] == ["text", "mcp_tool_use", "mcp_tool_result", "text"]
    _, use, result, _ = reply.content
    assert (use.server_name, use.input, use.id) == ("port", {"port": "Cork"}, result.tool_use_id)
    assert (result.content[0].text, reply.stop_reason) == (HIGH, "end_turn")
    assert reply.usage.cache_read_input_tokens >= model.request.cached > 0
    with pytest.raises(anthropic.BadRequestError, match="needs approval"):
        messages.create(**fields | {"tools": [toolset]})


def test_anthropic_s_failure_has_a_status_that_is_not_retried(model, tools):
    model.says(call("die"))
    body = {"max_tokens": 500, "messages": [QUESTION], "mcp_servers": [{"name": "local"}]}
    assert httpx.post(f"{model.url}/v1/messages", json=body, timeout=60).status_code == 424


@pytest.mark.parametrize(
    ("server", "complaint"),
    [
        ({}, "either a command or a url"),
        ({"command": "a", "allowedTools": []}, "allowedTools"),
        ({"url": "file:///a"}, "url"),
    ],
)
def test_a_bad_file_is_named(tmp_path, server, complaint):
    (path := tmp_path / "mcp.json").write_text(
        json.dumps({"mcpServers": {"a": server}}), "utf-8-sig"
    )
    with pytest.raises(PlanchaError, match=complaint):
        Servers(path)
