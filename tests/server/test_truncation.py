"""Cutting a prompt on request, as the `tokenizers` library does."""

import httpx
import pytest
import tokenizers

from tests.support.loading import load_generator
from tests.support.models import byte_ids, byte_tokenizer, edited_copy
from tests.support.servers import serving

TEXT = "<s>abcdef"


def framing_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return tokenizer


@pytest.fixture(scope="module")
def complete(tiny_model, tmp_path_factory):
    folder = edited_copy(tiny_model, tmp_path_factory.mktemp("framing"))
    (folder / "tokenizer.json").unlink()
    framing_tokenizer().save(str(folder / "tokenizer.json"))
    one_mark = {"max_tokens": 1, "allowed_token_ids": byte_ids("!")}
    with (
        serving(load_generator(folder)) as url,
        httpx.Client(base_url=url) as http,
    ):
        yield lambda path="", **body: http.post(
            f"/v1/{path}completions", json=one_mark | body
        ).json()


@pytest.mark.parametrize("side", ["left", "right", None])
@pytest.mark.parametrize("adds", [True, False])
@pytest.mark.parametrize("kept", [2, 3, 8, 9, 99])
def test_what_the_tokenizer_added_is_kept(complete, side, adds, kept):
    theirs = framing_tokenizer()
    theirs.enable_truncation(kept, direction=side or "left")
    [choice] = complete(
        prompt=TEXT,
        truncate_prompt_tokens=kept,
        truncation_side=side,
        add_special_tokens=adds,
        return_token_ids=True,
    )["choices"]
    assert choice["prompt_token_ids"] == theirs.encode(TEXT, add_special_tokens=adds).ids


@pytest.mark.parametrize(
    ("prompt", "kept", "side", "echo"),
    [
        (TEXT, 4, "left", "ef"),
        (TEXT, 4, "right", "<s>a"),
        (TEXT, 2, "left", ""),
        (TEXT, 1, "left", "</s>"),
        ([0, *byte_ids("abc")], 2, "left", "bc"),
        ([0, *byte_ids("abc")], 2, "right", "<s>a"),
    ],
)
def test_an_echo_shows_only_what_is_left_of_the_prompt(complete, prompt, kept, side, echo):
    reply = complete(
        prompt=prompt, truncate_prompt_tokens=kept, truncation_side=side, echo=True, logprobs=0
    )
    [choice] = reply["choices"]
    assert (choice["text"], reply["usage"]["prompt_tokens"]) == (f"{echo}!", kept)
    tokens = choice["logprobs"]["tokens"]
    assert len(tokens) == len(byte_ids(f"{echo}!"))
    assert choice["logprobs"]["text_offset"] == [
        len(byte_tokenizer().decode(byte_ids(f"{echo}!")[:at], False)) for at in range(len(tokens))
    ]


def test_an_echo_of_a_prompt_that_fits_is_the_prompt(complete):
    assert (
        complete(prompt="ab", truncate_prompt_tokens=-1, echo=True)["choices"][0]["text"] == "ab!"
    )


@pytest.mark.parametrize(("adds", "ids"), [(False, "ant\n"), (True, "<s>t\n</s>")])
def test_a_templates_tokens_are_text_that_can_be_cut(complete, adds, ids):
    reply = complete(
        "chat/",
        messages=[{"role": "user", "content": "hi"}],
        truncate_prompt_tokens=4,
        add_special_tokens=adds,
        return_token_ids=True,
    )
    assert reply["prompt_token_ids"] == byte_ids(ids)


@pytest.mark.parametrize(("side", "left"), [(None, "ab"), ("left", "ef")])
def test_an_embeddings_input_keeps_its_start_token(client, side, left):
    cut = {"truncate_prompt_tokens": 3, "truncation_side": side}
    ours = client.embeddings.create(model="tiny", input="abcdef", extra_body=cut)
    assert ours.data == client.embeddings.create(model="tiny", input=left).data


@pytest.mark.parametrize(("side", "echo"), [("left", "yz"), ("right", "ab")])
def test_a_text_of_any_length_can_be_cut(complete, side, echo):
    cut = {"truncate_prompt_tokens": 4, "truncation_side": side, "echo": True}
    assert complete(prompt=f"ab{' c' * 10**6}yz", **cut)["choices"][0]["text"] == f"{echo}!"
