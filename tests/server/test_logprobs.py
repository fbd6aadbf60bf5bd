"""Which logprobs a reply has, and how many it may."""

import math

import httpx
import pytest
import torch

from plancha import LLM, RequestError, SamplingParams
from plancha.server.protocols import reply_size
from plancha.text.choice import Choice
from tests.support.loading import load_generator
from tests.support.models import load_transformers, random_tokens
from tests.support.scripted import scripted_generator
from tests.support.servers import serving

HI = [{"role": "user", "content": "hi"}]


def post(url, **body):
    path = "chat/completions" if "messages" in body else "completions"
    return httpx.post(f"{url}/v1/{path}", json={"max_tokens": 1} | body)


@pytest.mark.parametrize(("sampled", "listed"), [(42, [42, 9, 7]), (7, [7, 9])])
def test_named_tokens_follow_the_sampled_one_in_place_of_the_likeliest(url, sampled, listed):
    fields = {
        "logprob_token_ids": [9, 7],
        "allowed_token_ids": [sampled],
        "return_tokens_as_token_ids": True,
    }
    [chat] = post(url, messages=HI, logprobs=True, top_logprobs=5, **fields).json()["choices"]
    [plain] = post(url, prompt="a", logprobs=5, **fields).json()["choices"]
    expected = [f"token_id:{token}" for token in listed]
    assert [each["token"] for each in chat["logprobs"]["content"][0]["top_logprobs"]] == expected
    assert list(plain["logprobs"]["top_logprobs"][0]) == expected


def test_a_server_can_give_the_logprobs_of_every_token(tiny_model):
    prompt = random_tokens(4)
    with torch.no_grad():
        theirs = load_transformers(tiny_model)(torch.tensor([prompt])).logits[0].log_softmax(-1)
    generator = load_generator(tiny_model, max_logprobs=-1)
    with serving(generator, return_tokens_as_token_ids=True) as url:
        [choice] = post(url, prompt=prompt, logprobs=-1, prompt_logprobs=-1).json()["choices"]
        [chat] = post(url, messages=HI, logprobs=True, top_logprobs=50).json()["choices"]
        [spelled] = post(url, prompt=prompt, logprobs=-1, return_tokens_as_token_ids=False).json()[
            "choices"
        ]
        assert len(post(url, prompt="a", use_beam_search=True, n=11).json()["choices"]) == 11
    [top] = choice["logprobs"]["top_logprobs"]
    assert [top[f"token_id:{token}"] for token in range(300)] == pytest.approx(theirs[3], abs=0.02)
    ours = [choice["prompt_logprobs"][1][str(token)]["logprob"] for token in range(300)]
    assert ours == pytest.approx(theirs[0], abs=0.02)
    assert len(chat["logprobs"]["content"][0]["top_logprobs"]) == 50
    parts = [token for token in range(300) if generator.tokenizer.token_text(token) == "\ufffd"]
    assert spelled["logprobs"]["top_logprobs"][0]["\ufffd"] == max(
        top[f"token_id:{token}"] for token in parts
    )


def test_the_library_has_the_same_limit(tiny_model):
    params = SamplingParams(max_tokens=1, logprobs=-1)
    with pytest.raises(RequestError, match="from 0 to 299"):
        LLM(tiny_model, max_logprobs=299).generate("a", params)
    [[scores]] = [
        each.outputs[0].logprobs for each in LLM(tiny_model, max_logprobs=300).generate("a", params)
    ]
    assert sum(math.exp(each.logprob) for each in scores.values()) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prompt": "a", "logprobs": 6}, "logprobs"),
        ({"prompt": "a", "logprobs": -1}, "logprobs"),
        ({"prompt": "a", "prompt_logprobs": 6}, "prompt_logprobs"),
        ({"messages": HI, "logprobs": True, "top_logprobs": 6}, "top_logprobs"),
        ({"prompt": "a", "use_beam_search": True, "n": 3}, "use_beam_search"),
    ],
)
def test_a_lower_limit_holds(body, field):
    with serving(scripted_generator([50], max_logprobs=5)) as url:
        error = post(url, **body).json()["error"]
    assert error["param"] == field and "--max-logprobs" in error["message"]


def test_a_reply_that_would_be_too_large_is_refused_before_any_work():
    generator = scripted_generator([50])
    long = "<turn>" * 12_000  # one token each
    said = [{"role": "assistant", "content": long}]
    one_chunk = {"stream": True, "stream_interval": 10**6}
    with serving(generator) as url:
        for body in (
            {"prompt": "a" * 100, "prompt_logprobs": 20, "n": 128},
            {"prompt": ["a" * 2000] * 8, "echo": True, "logprobs": 20, "stream": True},
            {"messages": said, "prompt_logprobs": 0, "n": 32, "stream": True},
            {"prompt": "a", "logprobs": 20, "n": 128, "max_tokens": 100, "ignore_eos": True},
            {"prompt": "a", "logprobs": 20, "n": 128, "max_tokens": 100, "min_tokens": 100},
            {"prompt": "a", "logprobs": 20, "max_tokens": 20_000} | one_chunk,
            {"prompt": long, "echo": True, "n": 128},
            {"prompt": "a" * 33_000, "n": 128},
            {"messages": said, "echo": True, "n": 128},
        ):
            response = post(url, **body)
            assert response.status_code == 400 and "the limit" in response.text
    assert not generator.engine.backend.tokens_computed


def test_output_that_outgrows_the_limit_must_be_streamed(monkeypatch):
    monkeypatch.setattr(reply_size, "MAX_REPLY_LOGPROBS", 20)
    with serving(scripted_generator([50])) as url:
        assert post(url, prompt="a", logprobs=0, max_tokens=10).is_success
        assert "unless it is streamed" in post(url, prompt="a", logprobs=0, max_tokens=11).text
        assert "error" not in post(url, prompt="a", logprobs=0, max_tokens=11, stream=True).text
        assert post(url, prompt="a", max_tokens=11).is_success
    with serving(scripted_generator([50], max_logprobs=40)) as url:
        assert post(url, prompt="a", logprobs=0, max_tokens=20).is_success


def test_a_prompts_scores_are_written_out_once_for_all_its_choices(url, monkeypatch):
    calls, prompt_logprobs = [], Choice.prompt_logprobs
    monkeypatch.setattr(
        Choice, "prompt_logprobs", lambda self: calls.append(self) or prompt_logprobs(self)
    )
    choices = post(url, prompt=["ab", "cde"], n=4, echo=True, logprobs=1).json()["choices"]
    assert [each["logprobs"]["tokens"][1:-1] for each in choices] == [[*"ab"]] * 4 + [[*"cde"]] * 4
    assert len(calls) == 2
