"""Ollama's API, through its own client."""

import json
import shutil

import httpx
import numpy as np
import ollama
import pytest

from plancha import LLM, SamplingParams
from tests.support.agents import ANSWER, ARGUMENTS, FUNCTION, QUESTION, REPLAYED, agent
from tests.support.encoders import TEXTS, vectors
from tests.support.gguf_files import write_gguf
from tests.support.hub import Hub
from tests.support.servers import offering, wait_until
from tests.support.stores import add_to_ollama, files_of

HI = [{"role": "user", "content": "hi"}]
OPTIONS = {
    "temperature": 0.7,
    "seed": 3,
    "top_k": 20,
    "num_predict": 9,
    "repeat_penalty": 1.2,
    "num_ctx": 4096,
}
PARAMS = SamplingParams(temperature=0.7, seed=3, top_k=20, max_tokens=9, repetition_penalty=1.2)


@pytest.fixture(scope="module")
def url(tiny_model, tiny_embedder, tmp_path_factory):
    folder, store = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("store")
    shutil.copytree(tiny_model, folder / "chat")
    shutil.copytree(tiny_embedder, folder / "embed")
    weights = write_gguf(tiny_model, folder / "small-Q8_0.gguf", "Q8_0")
    settings = {"system": "Be brief.", "params": json.dumps({"num_predict": 2, "mirostat": 1})}
    add_to_ollama(store, "example.test/library/brief/latest", weights, **settings)
    add_to_ollama(store, "example.test/library/tuned/1b", weights, adapter="unread")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(store))
        with offering("--models-dir", folder, "--download-dir", store / "none") as (url, _):
            yield url


@pytest.fixture(scope="module")
def client(url):
    return ollama.Client(url)


def test_tags_show_and_version(url, client):
    listed = {each.model: each.details for each in client.list().models}
    assert list(listed) == ["brief:latest", "chat", "embed", "small-Q8_0"]
    assert (listed["small-Q8_0"].format, listed["small-Q8_0"].quantization_level) == (
        "gguf",
        "Q8_0",
    )
    shown = client.show("chat")
    assert (
        shown.capabilities == ["completion", "tools"]
        and shown.modelinfo["llama.context_length"] == 1024
    )
    assert client.show("embed").capabilities == ["embedding"]
    assert httpx.get(f"{url}/api/version").json()["version"]
    with pytest.raises(ollama.ResponseError, match="does not exist") as caught:
        client.chat("absent", HI)
    assert caught.value.status_code == 404


def test_chat_and_generate_give_the_models_answer_whole_or_streamed(client, tiny_model):
    llm = LLM(tiny_model)
    [expected] = llm.chat(HI, PARAMS)
    text = expected.outputs[0].text
    whole = client.chat("chat", HI, options=OPTIONS, logprobs=True, top_logprobs=2)
    assert (whole.message.content, whole.done_reason, whole.eval_count) == (text, "length", 9)
    assert whole.prompt_eval_count == len(expected.prompt_token_ids) and whole.eval_duration > 0
    assert [len(each.top_logprobs) for each in whole.logprobs] == [2] * 9
    *pieces, last = client.chat("chat:latest", HI, options=OPTIONS, stream=True)
    assert "".join(each.message.content for each in pieces) == text and last.done
    assert (
        "".join(x.response for x in client.generate("chat", "hi", options=OPTIONS, stream=True))
        == text
    )
    raw = client.generate("chat", "hi", options=OPTIONS, raw=True)
    assert raw.response == llm.generate("hi", PARAMS)[0].outputs[0].text


def test_a_context_carries_a_conversation_on(client):
    first = client.generate("chat", "hi", options=OPTIONS)
    second = client.generate("chat", "more", context=first.context, options=OPTIONS)
    assert second.context[: len(first.context)] == first.context
    assert second.prompt_eval_count == len(first.context) + first.prompt_eval_count - 1 + 2


def test_formats(client):
    schema = {
        "type": "object",
        "properties": {"a": {"enum": [1, 2]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    assert json.loads(client.chat("chat", HI, format=schema).message.content) in (
        {"a": 1},
        {"a": 2},
    )
    assert client.generate("chat", "hi", format="json", options=OPTIONS).response.lstrip()[0] == "{"


def test_a_modelfiles_system_prompt_and_parameters_apply(client):
    own = client.chat("brief", HI, options={"temperature": 0})
    spelled = [{"role": "system", "content": "Be brief."}, *HI]
    plain = client.chat("small-Q8_0", spelled, options={"temperature": 0, "num_predict": 2})
    assert (own.message, own.prompt_eval_count, own.eval_count) == (
        plain.message,
        plain.prompt_eval_count,
        2,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"mirostat": 2},
        {"typical_p": 0.5},
        {"temprature": 1},
        {"repeat_penalty": 1.1, "repeat_last_n": 8},
    ],
)
def test_an_option_that_would_be_ignored_is_refused(client, options):
    with pytest.raises(ollama.ResponseError, match=f"'{[*options][-1]}' is not supported"):
        client.chat("chat", HI, options=options)


def test_embeddings(client, tiny_embedder):
    expected = vectors(LLM(tiny_embedder))
    assert client.embed("embed", TEXTS).embeddings == expected
    unscaled = client.embeddings("embed", TEXTS[0]).embedding
    np.testing.assert_allclose(unscaled / np.linalg.norm(unscaled), expected[0], atol=1e-6)


def test_keep_alive_loads_and_unloads(client):
    def expiries():
        return {each.model: each.expires_at for each in client.ps().models}

    assert client.generate("small-Q8_0", keep_alive="1h30m").done_reason == "load"
    soon = expiries()["small-Q8_0"]
    client.chat("small-Q8_0", HI, options=OPTIONS, keep_alive=-1)
    assert (expiries()["small-Q8_0"] - soon).days > 365
    assert client.chat("small-Q8_0", keep_alive=0).done_reason == "unload"
    wait_until(lambda: "small-Q8_0" not in expiries())


@pytest.mark.parametrize("stream", [False, True])
def test_an_agents_loop_with_thinking(stream):
    with agent() as (url, prompts):
        client, tools = ollama.Client(url), [{"type": "function", "function": FUNCTION}]
        reply = client.chat("tiny", [QUESTION], tools=tools, think=True, stream=stream)
        messages = [each.message for each in (reply if stream else [reply])]
        calls = [call for each in messages for call in each.tool_calls or ()]
        assert "".join(each.thinking or "" for each in messages).strip() == "I should look."
        assert [call.function.arguments for call in calls] == ARGUMENTS
        said = {
            "role": "assistant",
            "content": "".join(x.content for x in messages),
            "tool_calls": calls,
        }
        results = [
            {"role": "tool", "tool_name": "weather", "content": each} for each in ("21", "22")
        ]
        assert (
            client.chat("tiny", [QUESTION, said, *results], tools=tools).message.content == ANSWER
        )
        assert REPLAYED in prompts()


def test_downloads_need_the_operators_leave_and_a_hub_id(client, tiny_model, tmp_path, monkeypatch):
    assert client.pull("chat").status == "success"
    with Hub({"org/new": files_of(tiny_model)}) as hub:
        hub.attach(monkeypatch, tmp_path / "unused")
        with pytest.raises(ollama.ResponseError, match="--allow-downloads"):
            client.pull("org/new")
        assert not hub.requests
        with offering("--allow-downloads", "--download-dir", tmp_path) as (url, _):
            allowed = ollama.Client(url)
            for name in (str(tiny_model), "../x", "llama3:8b", f"{hub.url}/org/new"):
                with pytest.raises(ollama.ResponseError, match="no Hub id"):
                    allowed.pull(name)
            with pytest.raises(ollama.ResponseError, match="not a file, a folder or a model"):
                list(allowed.pull("org/absent", stream=True))
            *_, progress, last = allowed.pull("hf.co/org/new", stream=True)
            assert progress.completed == progress.total > 0 and last.status == "success"
            hub.requests.clear()
            assert (
                allowed.chat("hf.co/org/new", HI, options=OPTIONS).message
                == client.chat("chat", HI, options=OPTIONS).message
            )
            assert not hub.requests
