import json

import httpx
import pytest

JSON = {"content-type": "application/json"}
HI = [{"role": "user", "content": "hi"}]


def refusal(url, route, content, headers=JSON, status=400):
    response = httpx.post(f"{url}{route}", content=content, headers=headers)
    assert response.status_code == status
    assert httpx.post(f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 1}).is_success
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"} and error["code"] == status
    return error


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [
        ("prompt", None, "required"),
        ("prompt", [], "empty"),
        ("prompt", 5, "text, token ids"),
        ("prompt", [5] * 256, "maximum context length is 256 tokens, but the prompt has 256"),
        ("prompt", "a" * 20_000, "maximum context length is 256 tokens"),
        ("prompt", [300], "token id 300, but this model's ids run from 0 to 299"),
        ("prompt", [-1], "token id -1"),
        ("prompt", [1.5], "token id 1.5"),
        ("prompt", [True], "token id True"),
        ("prompt", [[[5]]], "token id [5]"),
        ("prompt", ["a"] * 1025, "over 1024 sequences"),
        ("max_tokens", 257, "maximum context length is 256 tokens"),
        ("max_tokens", 0, "at least 1"),
        ("max_tokens", -1, "at least 0"),
        ("min_tokens", 17, "more than max_tokens"),
        ("temperature", -1, "from 0 to 2"),
        ("temperature", "warm", "valid number"),
        ("top_p", 0, "greater than 0"),
        ("top_k", -2, "at least -1"),
        ("min_p", 2, "from 0 to 1"),
        ("presence_penalty", 3, "from -2 to 2"),
        ("repetition_penalty", 0, "greater than 0"),
        ("n", 129, "from 1 to 128"),
        ("seed", 2**64, "whole number"),
        ("logprobs", 21, "from 0 to 20"),
        ("logit_bias", {"300": 1}, "token id 300"),
        ("logit_bias", {"a": 1}, "valid integer"),
        ("logit_bias", {"5": 101}, "from -100 to 100"),
        ("stop", [""], "1 to 1024 characters"),
        ("stop", 7, "strings"),
        ("stop_token_ids", [2**40], "token id"),
        ("best_of", 2, "not supported"),
        ("suffix", "b", "fill in the middle"),
        ("allowed_token_ids", [], "must not be empty"),
        ("allowed_token_ids", [300], "token id 300"),
        ("logprob_token_ids", [300], "token id 300"),
        ("bad_words", [" "], "1 to 1024 characters"),
        ("repetition_detection", {"size": 1}, "takes min_pattern_size"),
        ("truncate_prompt_tokens", 0, "positive or -1"),
        ("logits_processors", ["mine"], "not supported"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_named(url, field, value, complaint, stream):
    error = refusal(
        url, "/v1/completions", json.dumps({"prompt": "a", "stream": stream, field: value})
    )
    assert error["param"] == field
    assert complaint in error["message"]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"messages": []}, "must not be empty"),
        ({"messages": [{"content": "hi"}]}, "needs a role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "lone surrogate"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"temperature": 0, "n": 2}, "n must be 1"),
        ({"stream_options": {"include_usage": True}}, "needs stream"),
        ({"continue_final_message": True}, "add_generation_prompt"),
        ({"tools": [{"type": "function"}]}, "only function tools"),
        ({"tools": [{"function": {"name": "a b"}}]}, "needs its own name"),
        ({"tools": [{"function": {"name": "a"}}] * 2}, "needs its own name"),
        ({"tool_choice": "required"}, "not in tools"),
        (
            {
                "tools": [{"function": {"name": "a"}}],
                "truncate_prompt_tokens": -1,
                "tool_choice": "required",
                "guided_regex": "(",
            },
            "grammar is refused",
        ),
        ({"tool_choice": 3}, "tool_choice cannot be"),
        ({"documents": [{"text": "a"}]}, "no place for documents"),
        ({"chat_template": "a"}, "--trust-request-chat-template"),
        ({"use_beam_search": True, "guided_regex": "a"}, "beam search cannot"),
        ({"response_format": {"type": "yaml"}}, "response_format must be"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structures and triggers"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "only one kind"),
        ({"guided_choice": []}, "cannot be"),
        ({"guided_regex": "(a"}, "grammar is refused"),
        ({"guided_grammar": "start: nothing"}, "grammar is refused"),
        ({"guided_json": "{"}, "grammar is refused"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"description": "a" * 300_000}}, "the limit is 262144"),
        ({"guided_regex": "a", "min_tokens": 2}, "cannot be used with structured outputs"),
    ],
)
def test_a_bad_chat_is_explained(url, fields, complaint):
    error = refusal(url, "/v1/chat/completions", json.dumps({"messages": HI} | fields))
    assert complaint in error["message"]


@pytest.mark.parametrize(
    ("content", "headers", "status", "complaint"),
    [
        (b"{", JSON, 400, "not valid JSON"),
        (b'"\xff"', JSON, 400, "not valid JSON"),
        (b'{"temperature": NaN}', JSON, 400, "must be finite"),
        (b'{"metadata": [1e999]}', JSON, 400, "must be finite"),
        (b"[]", JSON, 400, "JSON object"),
        (b"[" * 100_000, JSON, 400, "nested too deeply"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, JSON, 400, "nested too deeply: the limit is 64"),
        (b" " * (17 << 20), JSON, 413, "larger than"),
        (b'{"prompt": "a"}', {"content-type": "text/plain"}, 400, "application/json"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_body_is_explained(url, content, headers, status, complaint):
    assert complaint in refusal(url, "/v1/completions", content, headers, status)["message"]


def test_unknown_fields_and_nulls_are_let_through(url):
    body = {"prompt": "a", "no_stop_trim": True, "stream": None, "response_format": None}
    assert httpx.post(f"{url}/v1/completions", json=body).is_success
