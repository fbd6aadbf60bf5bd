"""Each field of vLLM 0.36's requests is read or refused, and each key of its replies is there."""

import json

import httpx
import pytest

from plancha.server.posts import LoadBody, UnloadBody
from plancha.server.protocols.embeddings import EmbeddingBody
from plancha.server.protocols.schemas import ChatBody, CompletionBody
from plancha.server.protocols.tokens import DetokenizeBody, TokenizeBody
from tests.support.scripted import scripted_generator
from tests.support.servers import serving

HI = [{"role": "user", "content": "hi"}]
MEDIA = "media_io_kwargs mm_processor_kwargs"
TEMPLATING = (
    f"messages add_generation_prompt continue_final_message chat_template chat_template_kwargs "
    f"add_special_tokens {MEDIA}"
)
PROMPTING = "model user truncate_prompt_tokens truncation_side priority request_id cache_salt"
GENERATING = f"""{PROMPTING} add_special_tokens allowed_token_ids bad_words ec_transfer_params echo
    frequency_penalty ignore_eos include_stop_str_in_output kv_transfer_params length_penalty
    logit_bias logprob_token_ids logprobs max_tokens min_p min_tokens mm_payload n presence_penalty
    prompt_logprobs repetition_detection repetition_penalty response_format return_mm_kwargs
    return_token_ids return_token_offsets return_tokens_as_token_ids return_weight_versions
    routed_experts_prompt_start seed session_id skip_special_tokens spaces_between_special_tokens
    stop stop_token_ids stream stream_interval stream_options structured_outputs temperature
    thinking_token_budget top_k top_p use_beam_search vllm_xargs watermarking"""
# Each route's model, the least that it needs, and vLLM's fields.
ROUTES = {
    "/v1/completions": (
        CompletionBody,
        {"prompt": "a", "max_tokens": 1},
        f"{GENERATING} prompt prompt_embeds suffix",
    ),
    "/v1/chat/completions": (
        ChatBody,
        {"messages": HI, "max_tokens": 1},
        f"""{GENERATING} {TEMPLATING} documents include_reasoning max_completion_tokens
        parallel_tool_calls reasoning_effort return_prompt_text tool_choice tools top_logprobs""",
    ),
    "/v1/embeddings": (
        EmbeddingBody,
        {"input": "a"},
        f"""{PROMPTING} {TEMPLATING} input dimensions embed_dtype encoding_format endianness padding
        use_activation""",
    ),
    "/tokenize": (
        TokenizeBody,
        {"messages": HI},
        f"""{TEMPLATING} model prompt documents reasoning_effort response_format return_token_strs
        tools""",
    ),
    "/detokenize": (DetokenizeBody, {"tokens": [5]}, "model tokens"),
    "/v1/load_lora_adapter": (
        LoadBody,
        {"lora_name": "a", "lora_path": "a"},
        "lora_name lora_path load_inplace is_3d_lora_weight",
    ),
    "/v1/unload_lora_adapter": (UnloadBody, {"lora_name": "a"}, "lora_name lora_int_id"),
}
# A value that asks for something, and vLLM's default.
REFUSED = {
    "ec_transfer_params": ({"a": 1}, None),
    "is_3d_lora_weight": (True, False),
    "media_io_kwargs": ({"video": {}}, {}),
    "mm_processor_kwargs": ({"a": 1}, {}),
    "padding": ("max_length", "do_not_pad"),
    "prompt_embeds": ("AAAA", None),
    "return_token_offsets": (True, False),
    "return_weight_versions": (True, False),
    "routed_experts_prompt_start": (1, 0),
    "vllm_xargs": ({"a": 1}, {}),
    "watermarking": (True, False),
}
# Labels, options for media, and spaces that a tokenizer.json never adds. On /tokenize, the form of
# an answer, which is no part of a prompt.
WITHOUT_EFFECT = {
    "lora_int_id",
    "mm_payload",
    "return_mm_kwargs",
    "session_id",
    "spaces_between_special_tokens",
    "user",
}
ENVELOPE = "id object created model choices"
WHOLE = f"""{ENVELOPE} service_tier system_fingerprint usage kv_transfer_params ec_transfer_params
    metrics"""
CHOICE = "index logprobs finish_reason stop_reason token_ids weight_versions"
USAGE = "prompt_tokens completion_tokens total_tokens completion_tokens_details"


@pytest.fixture(scope="module")
def scripted():
    with serving(scripted_generator([50]), allow_runtime_lora_updating=True) as url:
        yield url


@pytest.mark.parametrize("path", ROUTES)
def test_every_field_is_read_or_refused_by_name(scripted, path):
    model, least, names = ROUTES[path]
    unread = set(names.split()) - model.model_fields.keys() - REFUSED.keys() - WITHOUT_EFFECT
    assert unread == ({"response_format"} if path == "/tokenize" else set())
    for name in REFUSED.keys() & set(names.split()):
        asking, default = REFUSED[name]
        response = httpx.post(scripted + path, json=least | {name: asking})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)
        assert model.parse(least | {name: default})


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("structured_outputs", {"regex": "a", "whitespace_pattern": " *"}, "whitespace_pattern"),
        ("structured_outputs", {"json": {}, "disable_additional_properties": True}, "disable_add"),
        ("response_format", {"type": "structural_tag", "format": {}}, "structures and triggers"),
        ("kv_transfer_params", {"prompt_features": {"a": 1}}, "prompt_features"),
        ("kv_transfer_params", {"prompt_token_ids": []}, "prompt_token_ids"),
        ("kv_transfer_params", {"prompt_token_ids": [True]}, "prompt_token_ids"),
        ("kv_transfer_params", {"prompt_token_ids": [9999]}, "token id 9999"),
        ("repetition_detection", {"min_pattern_size": 2, "max_pattern_size": 1}, "min_pattern"),
        ("thinking_token_budget", -2, "thinking_token_budget"),
    ],
)
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_a_nested_field_that_cannot_be_met_is_named(scripted, path, field, value, named):
    response = httpx.post(scripted + path, json=ROUTES[path][1] | {field: value})
    assert response.status_code == 400 and named in response.json()["error"]["message"]


def test_only_a_chat_can_have_a_thinking_budget(scripted):
    def status(path, budget):
        body = ROUTES[path][1] | {"thinking_token_budget": budget}
        return httpx.post(scripted + path, json=body).status_code

    assert [status("/v1/completions", each) for each in (-1, 5)] == [200, 400]
    assert [status("/v1/chat/completions", each) for each in (-1, 5, True)] == [200, 200, 400]


def assert_keys(found, names):
    assert set(names.split()) <= found.keys()


def test_whole_replies_have_every_key(url, client):
    completion, chat, embedding = (
        httpx.post(url + path, json=ROUTES[path][1]).json() for path in list(ROUTES)[:3]
    )
    assert_keys(completion, WHOLE)
    assert_keys(
        completion["choices"][0], f"{CHOICE} text prompt_logprobs prompt_token_ids routed_experts"
    )
    assert_keys(chat, f"{WHOLE} prompt_logprobs prompt_token_ids prompt_text")
    assert_keys(chat["choices"][0], f"{CHOICE} message routed_experts")
    assert_keys(chat["choices"][0]["message"], "role content refusal audio function_call reasoning")
    assert_keys(chat["usage"]["prompt_tokens_details"], "created_cache_tokens multimodal_tokens")
    assert_keys(embedding, "id object created model data")
    for reply in (completion, chat, embedding):
        assert_keys(reply["usage"], USAGE)
    assert client.completions.create(model="tiny", prompt="a").choices[0].prompt_logprobs is None


def test_chunks_have_every_key(scripted):
    def chunks(path):
        body = ROUTES[path][1] | {"stream": True, "max_tokens": 2}
        lines = httpx.post(scripted + path, json=body).text.split("\n\n")[:-2]
        return [json.loads(line.removeprefix("data: ")) for line in lines]

    opening, *chats = chunks("/v1/chat/completions")
    assert_keys(opening, f"{ENVELOPE} prompt_token_ids prompt_text")
    for own, some in (("delta", chats), ("text prompt_token_ids", chunks("/v1/completions"))):
        assert len(some) == 2
        for chunk in some:
            assert_keys(chunk, f"{ENVELOPE} kv_transfer_params")
            assert_keys(chunk["choices"][0], f"{CHOICE} {own}")
