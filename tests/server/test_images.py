"""Images through each API's own client."""

import base64

import anthropic
import httpx
import ollama
import openai
import pytest
from click.testing import CliRunner

from plancha import LLM, SamplingParams, media
from plancha.cli.chat import chat
from plancha.errors import RequestError
from tests.support.loading import load_generator
from tests.support.servers import serving
from tests.support.vision import asking, data_url, encoded, picture

IMAGE, OTHER = picture(seed=1), picture(seed=2)
GREEDY = {"model": "tiny", "temperature": 0}


@pytest.fixture(scope="module")
def url(tiny_seer):
    generator = load_generator(tiny_seer, limit_mm_per_prompt={"image": 3}, max_image_pixels=10_000)
    with serving(generator) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def answer(client, messages, **options):
    return (
        client.chat.completions.create(messages=messages, max_tokens=20, **GREEDY, **options)
        .choices[0]
        .message.content
    )


def block(image):
    data = base64.b64encode(encoded(image)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def test_every_api_and_command_gives_the_same_answer(url, client, tiny_seer, tmp_path):
    expected = answer(client, asking(IMAGE, "Well?"))
    assert expected != answer(client, asking(OTHER, "Well?"))
    content = [
        {"type": "input_image", "image_url": data_url(IMAGE)},
        {"type": "input_text", "text": "Well?"},
    ]
    turn = {"role": "user", "content": content}
    assert (
        client.responses.create(
            input=[turn], max_output_tokens=20, truncation="auto", **GREEDY
        ).output_text
        == expected
    )

    turn = {"role": "user", "content": [block(IMAGE), {"type": "text", "text": "Well?"}]}
    claude = anthropic.Anthropic(base_url=url, api_key="none").messages
    reply = claude.create(
        model="tiny", messages=[turn], max_tokens=20, extra_body={"temperature": 0}
    )
    tokens = httpx.post(f"{url}/tokenize", json={"messages": asking(IMAGE, "Well?")}).json()[
        "count"
    ]
    assert reply.content[0].text == expected
    assert claude.count_tokens(model="tiny", messages=[turn]).input_tokens == tokens > 112

    options = {"temperature": 0, "num_predict": 20}
    turn = {"role": "user", "content": "Well?", "images": [encoded(IMAGE)]}
    assert ollama.Client(url).chat("tiny", [turn], options=options).message.content == expected
    assert (
        ollama.Client(url)
        .generate("tiny", "Well?", images=[encoded(IMAGE)], options=options)
        .response
        == expected
    )

    turn = {
        "role": "user",
        "content": [{"type": "image_pil", "image_pil": IMAGE}, {"type": "text", "text": "Well?"}],
    }
    [result] = LLM(tiny_seer).chat([turn], SamplingParams(temperature=0, max_tokens=20))
    assert result.outputs[0].text == expected

    IMAGE.save(path := tmp_path / "a b.png")
    flags = ["--temperature", "0", "--max-tokens", "20"]
    asked = CliRunner().invoke(chat, [str(tiny_seer), "Well?", "--image", str(path), *flags])
    typed = CliRunner().invoke(
        chat, ["--url", url, *flags], input=f"/image none\n/image '{path}'\nWell?\n"
    )
    assert asked.stdout == typed.stdout and "cannot read the image 'none'" in typed.stderr
    assert [x for x in asked.stdout if x.isalnum()] == [x for x in expected if x.isalnum()] != []


def test_a_tools_result_may_be_an_image(url, client):
    def chats(image):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "1", "content": asking(image)[0]["content"]}
        yield answer(
            client, [*asking("Look."), {"role": "assistant", "tool_calls": [call]}, result]
        )
        items = [
            {"role": "user", "content": "Look."},
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
            {
                "type": "function_call_output",
                "call_id": "1",
                "output": [{"type": "input_image", "image_url": data_url(image)}],
            },
        ]
        yield client.responses.create(input=items, max_output_tokens=20, **GREEDY).output_text
        turns = [
            {"role": "user", "content": "Look."},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": [block(image)]}],
            },
        ]
        yield httpx.post(
            f"{url}/v1/messages", json=GREEDY | {"messages": turns, "max_tokens": 20}
        ).json()["content"][0]["text"]

    [first], [second] = set(chats(IMAGE)), set(chats(OTHER))
    assert first != second


def test_a_proxys_tokens_do_not_take_the_images_place(url, client):
    tokens = httpx.post(f"{url}/tokenize", json={"messages": asking(IMAGE)}).json()["tokens"]
    forwarded = {"kv_transfer_params": {"prompt_token_ids": tokens}}
    assert answer(client, asking(IMAGE), extra_body=forwarded) == answer(client, asking(IMAGE))


@pytest.mark.parametrize(
    ("messages", "options", "complaint"),
    [
        (asking(*[IMAGE] * 4), {}, "there are 4 images"),
        (asking(picture(101, 100)), {}, "101 by 100 pixels"),
        (asking(encoded(IMAGE)[:300]), {"stream": True}, "cannot be read"),
        (asking(IMAGE, "x" * 950), {}, "maximum context length"),
        (asking(IMAGE), {"truncate_prompt_tokens": 50}, "cannot be truncated"),
        *(
            (
                [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}],
                {},
                complaint,
            )
            for url, complaint in [
                ({"url": "http://127.0.0.1:9/a.png"}, "allowed-media-domains"),
                ({"url": "file:///a.png"}, "allowed-local-media-path"),
                ({"url": "a.png"}, "must begin with data:"),
                ({"url": "data:image/png;base64,a"}, "malformed"),
                ({"url": 5}, "must have a URL"),
            ]
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_image_is_refused(url, messages, options, complaint):
    reply = httpx.post(f"{url}/v1/chat/completions", json={"messages": messages} | options)
    assert reply.status_code == 400 and complaint in reply.json()["error"]["message"]


def test_an_image_is_not_embedded_as_if_it_were_text(url):
    reply = httpx.post(f"{url}/v1/embeddings", json={"messages": asking(IMAGE)})
    assert reply.status_code == 400 and "only text" in reply.text


def test_without_the_extra_the_error_says_how_to_install_it(tiny_seer, monkeypatch):
    monkeypatch.setattr(media, "find_spec", lambda module: None)
    llm = LLM(tiny_seer)
    assert llm.chat(asking("words"))
    with pytest.raises(
        RequestError, match=r"^seeing images needs an extra: pip install 'plancha\[media\]'$"
    ):
        llm.chat(asking(IMAGE))
