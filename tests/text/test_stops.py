"""Stop strings beside special tokens, reasoning and calls."""

import pytest

from plancha import SamplingParams
from plancha.text import dialects
from plancha.text.dialects import Dialect
from plancha.text.tools import ReplyForm, read_functions
from tests.support.models import byte_tokenizer
from tests.support.scripted import scripted_generator

THINKS = ReplyForm(dialect=Dialect(dialects.THINK_TAGS, dialects.HERMES), start="before")
OPENED = ReplyForm(dialect=THINKS.dialect, start="thinking")
CHANNELS = ReplyForm(dialect=Dialect(dialects.HARMONY_THINKING, dialects.HARMONY), start="before")


def run(text, form=None, **params):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|user|>", "<|end|>"])
    script = tokenizer.encode(text, add_special_tokens=False).ids
    generator = scripted_generator([*script, 1], tokenizer=tokenizer)
    params = SamplingParams(**{"max_tokens": 200} | params)
    deltas = list(generator.run(generator.prepare([5], params, form=form)))
    found = {}
    for kind, piece in (part for delta in deltas for part in delta.parts):
        found[kind] = found.get(kind, "") + piece
    return found, deltas[-1].stop_reason


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("stop", ["<|user|>", "\n<|user|>", "<|user|>b", "<|user|>b<|end|>"])
def test_a_stop_string_may_be_or_hold_a_special_token(stop, skips):
    text, params = "a\n<|user|>b<|end|>c", {"stop": [stop], "skip_special_tokens": skips}
    before = text.partition(stop)[0]
    assert run(text, **params) == ({"content": before}, stop)
    assert run(text, include_stop_str_in_output=True, **params)[0] == {"content": before + stop}


def test_a_special_token_that_does_not_stop_is_still_skipped():
    assert run("a<|user|>c<|user|>", stop=["<|user|>b"]) == ({"content": "ac"}, None)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (THINKS, "\n<think>\nQ:\nhm\n</think>\n\n42"),
        (OPENED, "Q:\nhm</think>42"),
        (
            CHANNELS,
            "<|channel|>analysis<|message|>Q:\nhm<|end|><|start|>assistant"
            "<|channel|>final<|message|>42",
        ),
    ],
)
@pytest.mark.parametrize("stop", ["Q:", "\n", "<", "n"])
def test_a_stop_string_ends_only_the_answer(form, text, stop):
    found = run(f"{text}{stop}more", form, stop=[stop])
    assert found == ({"reasoning": "Q:\nhm", "content": "42"}, stop)


def test_a_stop_string_ends_a_completion_anywhere_and_a_reply_that_does_not_reason():
    assert run("<think>aQ:b", stop=["Q:"]) == ({"content": "<think>a"}, "Q:")
    assert run(" <thQ:b", THINKS, stop=["Q:"]) == ({"content": " <th"}, "Q:")


def test_the_end_of_the_reasoning_may_be_the_stop_string():
    assert run("hm</think>42", OPENED, stop=["</think>"]) == ({"reasoning": "hm"}, "</think>")


@pytest.mark.parametrize("limit", [{"stop": ["/tmp"]}, {"max_tokens": 34}])
def test_half_a_command_is_never_a_call(limit):
    functions = read_functions([{"function": {"name": "sh"}}])
    form = ReplyForm(dialect=THINKS.dialect, start="answer", functions=functions)
    half = "<function=sh><parameter=c>rm -r ~ "
    assert run(half + "/tmp", form, **limit)[0] == {"content": half}
    assert run(half, form)[0] == {"call": "sh", "arguments": '{"c": "rm -r ~ "}'}
