"""Tool calls and reasoning, through the official clients of three APIs, streamed and not."""

import json
import re

import anthropic
import httpx
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from tests.support.agents import (
    ANSWER,
    ARGUMENTS,
    CALLING,
    FUNCTION,
    PARAMETERS,
    QUESTION,
    REPLAYED,
    agent,
)
from tests.support.loading import load_generator
from tests.support.servers import serving

both_ways = pytest.mark.parametrize("stream", [False, True])
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
ANTHROPIC_TOOLS = [
    {"name": "weather", "description": FUNCTION["description"], "input_schema": PARAMETERS}
]


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0)


def chat(url, stream, **request):
    completions = openai_client(url).chat.completions
    if not stream:
        return completions.create(model="tiny", **request).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in completions.create(model="tiny", stream=True, **request):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def respond(url, stream, **request):
    responses = openai_client(url).responses
    if not stream:
        return responses.parse(model="tiny", **request)
    with responses.stream(model="tiny", **request) as events:
        return events.get_final_response()


def message(url, stream, **request):
    messages = anthropic.Anthropic(base_url=url, api_key="k", max_retries=0).messages
    request = {"model": "tiny", "max_tokens": 500} | request
    if not stream:
        return messages.parse(**request)
    with messages.stream(**request) as events:
        return events.get_final_message()


@both_ways
def test_chat_round_trip(stream):
    with agent() as (url, prompts):
        first = chat(url, stream, messages=[QUESTION], tools=CHAT_TOOLS)
        calls = first.message.tool_calls
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": text}
            for call, text in zip(calls, ["21", "22"], strict=True)
        ]
        second = chat(url, stream, messages=[QUESTION, first.message, *results], tools=CHAT_TOOLS)
    assert (first.message.reasoning, first.message.content) == ("I should look.", "One moment.")
    assert first.message.reasoning_content == first.message.reasoning
    assert [json.loads(call.function.arguments) for call in calls] == ARGUMENTS
    assert (first.finish_reason, second.finish_reason) == ("tool_calls", "stop")
    assert calls[0].id != calls[1].id and second.message.content == ANSWER
    assert REPLAYED in prompts() and "Today's weather." in prompts()


@both_ways
@pytest.mark.parametrize("stored", [False, True])
def test_responses_round_trip(stream, stored):
    with agent(enable_responses_store=stored) as (url, prompts):
        first = respond(
            url, stream, input=QUESTION["content"], tools=RESPONSES_TOOLS, instructions="Be brief."
        )
        thought, _, *calls = first.output
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": text}
            for call, text in zip(calls, ["21", "22"], strict=True)
        ]
        if stored:
            assert openai_client(url).responses.retrieve(first.id).output_text == first.output_text
            history = {"previous_response_id": first.id, "input": results}
        else:
            with pytest.raises(openai.NotFoundError, match="--enable-responses-store"):
                openai_client(url).responses.retrieve(first.id)
            history = {"input": [QUESTION, *first.output, *results]}
        second = respond(url, stream, tools=RESPONSES_TOOLS, **history)
    assert (thought.content[0].text, first.output_text) == ("I should look.", "One moment.")
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    assert (second.output_text, second.status) == (ANSWER, "completed")
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    assert REPLAYED in prompts() and prompts().count("Be brief.") == 1


def test_every_responses_event_fits_the_clients_types():
    with agent() as (url, _):
        body = {"input": "hi", "tools": RESPONSES_TOOLS, "stream": True, "max_output_tokens": 150}
        lines = httpx.post(f"{url}/v1/responses", json=body).text.splitlines()
    types = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [types.validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [f"event: {event.type}" for event in events] == lines[::3]
    assert events[-1].type == "response.incomplete"
    assert [(item.type, item.status) for item in events[-1].response.output] == [
        ("reasoning", "completed"),
        ("message", "completed"),
        ("function_call", "completed"),
        ("message", "incomplete"),  # the second call, which was cut off
    ]


@both_ways
def test_anthropic_round_trip(stream):
    with agent(api_key=["k"]) as (url, prompts):
        first = message(url, stream, messages=[QUESTION], tools=ANTHROPIC_TOOLS, system="Be brief.")
        thought, text, *calls = first.content
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": result}
            for call, result in zip(calls, ["21", [{"type": "text", "text": "22"}]], strict=True)
        ]
        history = [
            QUESTION,
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": results},
        ]
        second = message(url, stream, messages=history, tools=ANTHROPIC_TOOLS)
        counted = anthropic.Anthropic(base_url=url, api_key="k").messages.count_tokens(
            model="tiny", messages=history, tools=ANTHROPIC_TOOLS
        )
    assert (thought.thinking, text.text) == ("I should look.", "One moment.")
    assert [call.input for call in calls] == ARGUMENTS
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    assert (second.content[0].text, second.usage.output_tokens) == (
        ANSWER,
        len(ANSWER.encode()) + 1,
    )
    assert counted.input_tokens == second.usage.input_tokens and REPLAYED in prompts()


@both_ways
def test_anthropic_stops_prefills_and_errors(stream):
    with agent("one two three", "four") as (url, prompts):
        begun = [QUESTION, {"role": "assistant", "content": "Well,"}]
        stopped = message(url, stream, messages=begun, stop_sequences=["two"])
        assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
            "one ",
            "stop_sequence",
            "two",
        )
        assert prompts().endswith("assistant\nWell,")
        assert message(url, stream, messages=[QUESTION], max_tokens=2).stop_reason == "max_tokens"
        with pytest.raises(anthropic.NotFoundError) as caught:
            message(url, stream, messages=[QUESTION], model="other")
        assert caught.value.body["error"]["type"] == "not_found_error"


@both_ways
def test_a_call_that_is_cut_off_or_unwanted(stream):
    with agent(CALLING) as (url, _):
        cut = chat(url, stream, messages=[QUESTION], tools=CHAT_TOOLS, max_tokens=100)
        assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
        assert "<tool_call>" in cut.message.content
    with agent(CALLING) as (url, _):
        plain = chat(
            url,
            stream,
            messages=[QUESTION],
            tools=CHAT_TOOLS,
            tool_choice="none",
            extra_body={"include_reasoning": False},
        )
        assert "<tool_call>" in plain.message.content and not plain.message.tool_calls
        assert getattr(plain.message, "reasoning", None) is None


class City(pydantic.BaseModel):
    city: str
    is_capital: bool


@pytest.fixture(scope="module")
def real_url(small_model):
    generator = load_generator(small_model)
    generator.defaults["temperature"] = 0
    with serving(generator) as url:
        yield url


@both_ways
def test_a_real_model_gives_a_structured_reply(real_url, stream):
    asked = [{"role": "user", "content": "Name the capital of France, in JSON."}]
    assert respond(real_url, stream, input=asked, text_format=City).output_parsed.city == "Paris"
    assert (
        message(real_url, stream, messages=asked, output_format=City).parsed_output.city == "Paris"
    )


def test_a_real_model_follows_a_custom_tools_grammar(real_url):
    grammar = 'start: "say" LF "\\"" /[A-Z]{3}/ "\\""\n%import common.LF'
    form = {"type": "grammar", "syntax": "lark", "definition": grammar}
    tool = {"type": "custom", "name": "radio"}
    reply = respond(
        real_url, True, input="Call.", tools=[tool | {"format": form}], tool_choice=tool
    )
    assert re.fullmatch('say\n"[A-Z]{3}"', reply.output[0].input)


@both_ways
def test_a_real_model_calls_the_tool_that_is_named(real_url, stream):
    named = {"type": "function", "function": {"name": "weather"}}
    choice = chat(real_url, stream, messages=[QUESTION], tools=CHAT_TOOLS, tool_choice=named)
    reply = message(
        real_url,
        stream,
        messages=[QUESTION],
        tools=ANTHROPIC_TOOLS,
        tool_choice={"type": "tool", "name": "weather"},
    )
    assert (choice.finish_reason, reply.stop_reason) == ("stop", "tool_use")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == reply.content[0].input
    assert isinstance(reply.content[0].input["city"], str)
