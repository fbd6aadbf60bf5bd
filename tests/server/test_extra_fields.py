"""vLLM's own fields and routes."""

import json

import httpx
import openai
import pytest
import torch

from plancha.text.choice import Choice
from plancha.weights.settings import Settings
from tests.server.test_lifecycle import events
from tests.support.adapters import write_adapter
from tests.support.loading import load_generator
from tests.support.models import TEMPLATE, byte_ids, load_transformers, random_tokens
from tests.support.scripted import scripted_generator
from tests.support.servers import serving

HI = [{"role": "user", "content": "hi"}]
GREEDY = {
    "prompt": "hello",
    "temperature": 0,
    "max_tokens": 12,
    "ignore_eos": True,
    "return_token_ids": True,
}


def complete(url, **fields):
    response = httpx.post(f"{url}/v1/completions", json=GREEDY | fields)
    assert response.is_success, response.text
    return response.json()


def choice(url, **fields):
    return complete(url, **fields)["choices"][0]


def test_allowed_tokens_narrow_the_choice_but_not_the_logprobs(url):
    naming = {"max_tokens": 1, "return_tokens_as_token_ids": True}
    scores = choice(url, logprob_token_ids=[7, 8], **naming)["logprobs"]["top_logprobs"][0]
    best = max((7, 8), key=lambda token: scores[f"token_id:{token}"])
    narrowed = choice(url, allowed_token_ids=[7, 8], logprobs=0, **naming)
    assert narrowed["token_ids"] == [best]
    assert narrowed["logprobs"]["token_logprobs"] == [scores[f"token_id:{best}"]]


def test_a_bad_word_cannot_be_finished(url):
    a, b, c = byte_ids("abc")
    liking = {"logit_bias": {a: 100, b: 70, c: 40}, "max_tokens": 4}
    assert choice(url, **liking)["text"] == "aaaa"
    assert choice(url, bad_words=["aa", "ab"], **liking)["text"] == "acac"


def test_repetition_ends_a_reply():
    with serving(scripted_generator(byte_ids("xaabcabcabcz"))) as url:
        ended = choice(url, repetition_detection={"max_pattern_size": 3, "min_count": 3})
    assert (ended["text"], ended["finish_reason"]) == ("xaabcabcabc", "repetition")


def test_a_prompt_is_cut_only_on_request(url):
    prompt = random_tokens(300)
    assert choice(url, prompt=prompt, truncate_prompt_tokens=9)["prompt_token_ids"] == prompt[-9:]
    fitted = choice(url, prompt=prompt, truncate_prompt_tokens=-1, truncation_side="right")
    assert fitted["prompt_token_ids"] == prompt[: 256 - 12]


def test_the_servers_own_limits_on_input_and_output():
    generator = scripted_generator([50])
    generator.override_defaults(Settings("test", {"max_new_tokens": 3}))
    with serving(generator, max_input_tokens=6) as url:
        assert len(choice(url)["token_ids"]) == 3
        assert (
            "the limit is 6" in httpx.post(f"{url}/v1/completions", json={"prompt": "a" * 6}).text
        )
        assert len(choice(url, prompt="a" * 9, truncate_prompt_tokens=-1)["prompt_token_ids"]) == 6


def test_a_salt_or_a_reset_keeps_the_cache_apart():
    def cached(**fields):
        usage = complete(url, prompt="a" * 40, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    with serving(scripted_generator([50]), enable_dev_routes=True) as url:
        assert [
            cached(),
            cached(cache_salt="x"),
            cached(cache_salt="y"),
            cached(cache_salt="x"),
        ] == [0, 0, 0, 40]
        assert httpx.post(f"{url}/reset_prefix_cache").json() == {"success": True}
        assert [cached(), cached()] == [0, 40]


def test_beam_search_finds_what_transformers_does(url, tiny_model):
    prompt = random_tokens(20)
    theirs = load_transformers(tiny_model).generate(
        torch.tensor([prompt]),
        num_beams=3,
        num_return_sequences=3,
        max_new_tokens=5,
        eos_token_id=None,
        do_sample=False,
    )
    ours = complete(url, prompt=prompt, use_beam_search=True, n=3, max_tokens=5, logprobs=1)
    assert [each["token_ids"] for each in ours["choices"]] == theirs[:, 20:].tolist()
    assert {each["finish_reason"] for each in ours["choices"]} == {"length"}


def test_a_structural_tag_holds_what_follows_its_trigger(url):
    structure = {"begin": "x(", "schema": {"enum": [7]}, "end": ")"}
    form = {"type": "structural_tag", "structures": [structure], "triggers": ["x"]}
    text = choice(url, response_format=form, ignore_eos=False, logit_bias={byte_ids("x")[0]: 100})[
        "text"
    ]
    assert text == "x(7)" * 3


def test_stream_interval_groups_tokens(url):
    chunks = [
        chunk["choices"][0]["token_ids"] for chunk in events(url, GREEDY | {"stream_interval": 5})
    ]
    assert list(map(len, chunks)) == [1, 5, 5, 1]
    assert [token for chunk in chunks for token in chunk] == choice(url)["token_ids"]


def test_server_switches():
    switches = {
        "enable_request_id_headers": True,
        "enable_force_include_usage": True,
        "sse_keep_alive_interval": 0.01,
        "root_path": "/llm",
        "api_key": ["k"],
    }
    with serving(scripted_generator([50], 0.05), **switches) as url:
        body = {"prompt": "a", "max_tokens": 2, "stream": True}
        assert httpx.post(f"{url}/llm/v1/completions", json=body).status_code == 401
        response = httpx.post(
            f"{url}/llm/v1/completions",
            json=body,
            headers={"x-request-id": "mine", "x-api-key": "k"},
        )
        assert httpx.get(f"{url}/llm/health").headers["x-request-id"]
    chunks = [
        json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")
    ]
    assert (response.headers["x-request-id"], chunks[0]["id"]) == ("mine", "cmpl-mine")
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 2]
    assert ": keep-alive\n\n" in response.text


@pytest.mark.filterwarnings("error:.*root_path")
@pytest.mark.parametrize("prefix", ["/llm", ""])
def test_a_proxy_may_keep_or_strip_the_root_path(prefix):
    with serving(scripted_generator([50]), root_path="/llm/", api_key=["k"]) as url:
        assert httpx.get(f"{url}{prefix}/health").status_code == 200
        refused = httpx.post(f"{url}{prefix}/v1/messages", json={}, headers={"x-api-key": "k"})
    assert (refused.status_code, refused.json()["type"]) == (400, "error")


def test_the_template_gets_the_requests_variables():
    template = "{{ tone }} {{ enable_thinking }} {{ documents[0].text }} {{ messages[0].content }}"
    options = {"default_chat_template_kwargs": {"tone": "dry"}, "trust_request_chat_template": True}
    body = {
        "messages": [{"role": "assistant", "content": "So"}],
        "documents": [{"text": "D"}],
        "reasoning_effort": "none",
        "chat_template": template,
        "echo": True,
        "max_tokens": 1,
        "return_token_ids": True,
    }
    with serving(scripted_generator(byte_ids("!")), **options) as url:
        reply = httpx.post(f"{url}/invocations", json=body).json()
    assert reply["prompt_token_ids"] == byte_ids("dry False D So")
    assert reply["choices"][0]["message"]["content"] == "So!"


def test_small_routes(url):
    assert httpx.get(f"{url}/health_generate").status_code == 200
    assert httpx.get(f"{url}/load").json() == {"server_load": 0}
    assert "/v1/responses" in httpx.get(f"{url}/openapi.json").json()["paths"]
    for switched_off in ("/reset_prefix_cache", "/v1/load_lora_adapter"):
        assert httpx.post(url + switched_off, json={}).status_code == 404


def test_a_fault_in_one_requests_text_ends_only_that_request(monkeypatch):
    advance = Choice.advance
    monkeypatch.setattr(
        Choice, "advance", lambda self, event: 1 / 0 if self.params.seed else advance(self, event)
    )
    with serving(scripted_generator([50])) as url:
        assert httpx.post(f"{url}/v1/completions", json=GREEDY | {"seed": 1}).status_code == 500
        assert choice(url)["finish_reason"] == "length"


@pytest.mark.parametrize("quantization", [None, "q4"])
def test_adapters_come_and_go_while_serving(tiny_model, tmp_path, quantization):
    def post(action, **body):
        return httpx.post(f"{url}/v1/{action}_lora_adapter", json=body)

    write_adapter(tiny_model, first := tmp_path / "first", seed=1, size=0.2)
    write_adapter(tiny_model, second := tmp_path / "second", seed=2, size=0.2)
    generator = load_generator(tiny_model, quantization=quantization, max_loras=1)
    with serving(
        generator, lora_modules=[("a", str(first))], allow_runtime_lora_updating=True
    ) as url:
        assert post("load", lora_name="b", lora_path=str(second)).text.startswith("Success:")
        base, a, b, again = (
            choice(url, model=name)["token_ids"] for name in ("tiny", "a", "b", "a")
        )
        assert base != a != b != base and again == a
        cards = httpx.get(f"{url}/v1/models").json()["data"]
        assert [(card["id"], card["parent"]) for card in cards] == [
            ("tiny", None),
            ("a", "tiny"),
            ("b", "tiny"),
        ]
        assert 'vllm:lora_requests_info{engine="0",max_lora="1"' in httpx.get(f"{url}/metrics").text

        for path in ("~nobody-at-all/x", "~\0", "/" + "x" * 5000):
            assert post("load", lora_name="c", lora_path=path).is_client_error
        for name in ("a", "tiny"):
            assert post("load", lora_name=name, lora_path=str(second)).status_code == 400
        assert (
            post("load", lora_name="a", lora_path=str(tmp_path), load_inplace=True).status_code
            == 404
        )
        assert choice(url, model="a")["token_ids"] == a
        write_adapter(tiny_model, first, seed=2, size=0.2)
        assert post("load", lora_name="a", lora_path=str(first), load_inplace=True).is_success
        assert choice(url, model="a")["token_ids"] == b

        assert [post("unload", lora_name="a").status_code for _ in range(2)] == [200, 404]
        assert httpx.post(f"{url}/v1/completions", json=GREEDY | {"model": "a"}).status_code == 404


def test_continuous_usage_counts_each_choices_own_tokens():
    options = {"include_usage": True, "continuous_usage_stats": True}
    with serving(scripted_generator([50])) as url:
        *chunks, last = openai.OpenAI(base_url=f"{url}/v1", api_key="-").chat.completions.create(
            model="tiny", messages=HI, n=2, max_tokens=2, stream=True, stream_options=options
        )
    for index in range(2):
        own = [chunk for chunk in chunks if chunk.choices[0].index == index]
        assert [chunk.usage.completion_tokens for chunk in own] == [0, 1, 2]
    assert last.usage.completion_tokens == 4


def test_forwarded_token_ids_take_the_place_of_the_prompt(url):
    ids, fields = byte_ids("other"), {"max_tokens": 3, "temperature": 0, "return_token_ids": True}
    fields["kv_transfer_params"] = {"prompt_token_ids": ids}
    chat = httpx.post(
        f"{url}/v1/chat/completions", json=fields | {"messages": HI, "return_prompt_text": True}
    ).json()
    assert (chat["prompt_token_ids"], chat["prompt_text"]) == (ids, "other")
    expected = choice(url, prompt=ids, max_tokens=3)["token_ids"]
    assert chat["choices"][0]["token_ids"] == choice(url, **fields)["token_ids"] == expected
    several = httpx.post(f"{url}/v1/completions", json=fields | {"prompt": ["a", "b"]})
    assert several.status_code == 400


def test_a_message_is_continued_and_echoed_in_its_own_role():
    body = {"messages": HI, "add_generation_prompt": False, "continue_final_message": True}
    with serving(scripted_generator(byte_ids("!"))) as url:
        reply = httpx.post(f"{url}/invocations", json=body | {"echo": True, "max_tokens": 1}).json()
    assert reply["choices"][0]["message"].items() >= {"role": "user", "content": "hi!"}.items()


@pytest.mark.parametrize(
    ("effort", "told"), [("xhigh", "max True"), ("minimal", "none False"), ("low", "low True")]
)
def test_reasoning_efforts_can_be_renamed_for_the_template(effort, told):
    template = "{{ reasoning_effort }} {{ enable_thinking }} {{ messages[0].content }}"
    generator = scripted_generator([50], template=template)
    with serving(generator, reasoning_effort_map={"xhigh": "max", "minimal": "none"}) as url:
        reply = httpx.post(f"{url}/tokenize", json={"messages": HI, "reasoning_effort": effort})
    assert reply.json()["tokens"] == byte_ids(f"{told} hi")


def test_the_tokenizer_is_described_only_on_request(url):
    assert httpx.get(f"{url}/tokenizer_info").status_code == 404
    with serving(scripted_generator([50]), enable_tokenizer_info_endpoint=True) as url:
        info = httpx.get(f"{url}/tokenizer_info").json()
    expected = {"bos_token": "<s>", "add_bos_token": True, "add_eos_token": False}
    assert info.items() >= (expected | {"chat_template": TEMPLATE}).items()


def test_each_listed_model_can_be_retrieved_and_chosen_by_a_header(tiny_model, tmp_path):
    write_adapter(tiny_model, tmp_path, seed=1, size=0.2)
    generator = load_generator(tiny_model)
    with serving(generator, lora_modules=[("org/a b", str(tmp_path))]) as url:
        models = openai.OpenAI(base_url=f"{url}/v1", api_key="-").models
        assert [models.retrieve(name) for name in ("tiny", "org/a b")] == list(models.list())
        assert httpx.get(f"{url}/v1/models/org/a b").json()["parent"] == "tiny"
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            models.retrieve("org")
        header = {"X-Amzn-SageMaker-Adapter-Identifier": "org/a b"}
        invoked = httpx.post(f"{url}/invocations", json=GREEDY, headers=header).json()
        assert invoked["choices"] == [choice(url, model="org/a b")] != [choice(url)]


def test_a_priority_in_a_header_is_read(url):
    response = httpx.post(f"{url}/v1/completions", json=GREEDY, headers={"X-Vllm-Priority": "2"})
    assert "priority needs --scheduling-policy" in response.text


@pytest.mark.parametrize("path", ["/", "/health", "/ping", "/health_generate", "/metrics", "/load"])
def test_probes_answer_head(url, path):
    response = httpx.head(url + path)
    assert (response.status_code, response.content) == (200, b"")
